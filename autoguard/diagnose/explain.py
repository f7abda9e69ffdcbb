"""Puts a fault into words: what was seen, what is suspected, and what to do. No torch."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autoguard.diagnose import guide
from autoguard.diagnose.diagnosis import Diagnosis, Fault

NO_RATE = "A lower learning rate will not help."
SHIFT = "Use torch.softmax, log_softmax or logsumexp, or subtract the maximum before exp()."
FROM_LOGITS = (
    "Work in fp32 and from logits (binary_cross_entropy_with_logits, cross_entropy, log_softmax)."
)
TO_WATCH = {
    "no_model": "Pass the model to GuardedOptimizer, so that its modules can be watched.",
    "stopped_at_once": "Run again with mode='protect', which watches the steps after a bad one.",
    "no_hooks": "Run again without torch.compile or TorchScript, which hide the modules.",
}
# The largest argument whose exp() is finite.
EXP_LIMIT = {"float16": 11.09, "bfloat16": 88.7, "float32": 88.7, "float64": 709.8}

Details = Mapping[str, Any]


class Words(NamedTuple):
    seen: str
    suspected: str
    advice: str


def explain(fault: Fault, situation: str, tried: list[str]) -> Diagnosis:
    """`situation` is the policy's account of why it gave up."""
    words = WORDS[fault.cause](fault.module, fault.details)
    opening = f"{situation[0].upper()}{situation[1:]}."
    rank = f"This was on rank {fault.details['rank']}." if "rank" in fault.details else ""
    return Diagnosis(
        cause=fault.cause,
        seen=" ".join(filter(None, (opening, words.seen.strip(), rank))),
        suspected=words.suspected,
        tried=tried,
        advice=words.advice,
        docs=guide.anchor(fault.cause),
        module=fault.module,
        details=dict(fault.details),
    )


def section(cause: str) -> str:
    """How a warning points to the guide."""
    return f"see {guide.command(cause)}"


def _initial_state(name: str | None, d: Details) -> Words:
    return Words(
        f"At start-up, the {d['kind']} {name!r} {d.get('problem', 'held non-finite values')}.",
        "The initialisation, or the checkpoint that was loaded, is bad.",
        f"Check how {name!r} is initialised or loaded, or resume from an earlier checkpoint.",
    )


def _stored_state(name: str | None, d: Details) -> Words:
    return Words(
        f"The {d['kind']} {name!r} became non-finite between two steps.",
        "Code outside the optimizer writes to it, or the hardware is faulty.",
        f"Look for code that changes {name!r} in place: a constraint, an average, a hook.",
    )


def _optimizer_update(name: str | None, d: Details) -> Words:
    seen = (
        f"Finite gradients went into the optimizer, and its update made the {d['kind']} {name!r} "
        f"({d['dtype']}) non-finite."
    )
    if "eps" not in d:
        return Words(
            seen,
            "The optimizer's own arithmetic overflows or divides by zero.",
            "Check its settings (epsilon, betas, weight decay), and keep the weights in fp32.",
        )
    return Words(
        f"{seen} Its epsilon, eps={d['eps']:g}, rounds to zero in {d['dtype']}.",
        "With fp16 weights the optimizer divides by zero wherever a gradient is small.",
        f"Keep the weights in fp32 and use autocast, use bf16, or set eps=1e-4. {NO_RATE}",
    )


def _ids_out_of_range(name: str | None, d: Details) -> Words:
    ids = f"id {d['largest_id']}" if d["largest_id"] >= d["rows"] else f"id {d['smallest_id']}"
    return Words(
        f"Module {name!r} was given {ids}, but its table has {d['rows']} rows.",
        "The vocabulary (or the sequence length) is larger than the embedding table, or a label "
        "such as -100 is among the inputs.",
        f"Size the table for the largest id, for example from len(tokenizer). {NO_RATE}",
    )


def _bad_input(name: str | None, d: Details) -> Words:
    where = f" given to module {name!r}" if name else ""
    return Words(
        f"The input{where} already held non-finite values. {_dropped(d)}",
        "The data, or its preprocessing, holds NaN or infinity.",
        "Inspect those batches, and clean or filter them. To go on dropping that many, raise "
        f"max_skip_share. {NO_RATE}",
    )


def _outlying_batches(_: str | None, d: Details) -> Words:
    return Words(
        f"The values were finite, but far beyond those of the other batches. {_dropped(d)}",
        "Some of the data is on another scale: unscaled inputs, or placeholder targets.",
        f"Inspect those batches. To go on dropping that many, raise max_skip_share. {NO_RATE}",
    )


def _forward(name: str | None, d: Details) -> Words:
    seen = _born_in_forward(name, d)
    if _is_exp(d):
        return Words(seen, _exp_overflow(d), SHIFT)
    suspected, advice = _by_operation(d) or (
        "A division by zero, a log or root out of range, an overflow, a row that is wholly "
        "masked, or an unchecked lookup.",
        "Run the offending batch through that code and check each operation.",
    )
    return Words(seen, suspected, f"{advice} {NO_RATE}")


def _fp16_overflow(name: str | None, d: Details) -> Words:
    suspected = "A value passed 65,504, the largest that fp16 holds."
    advice = "Use bf16, or run that code in fp32. Loss scaling cannot help a forward overflow."
    if _is_exp(d):
        suspected, advice = f"{suspected} {_exp_overflow(d)}", f"{SHIFT} {advice}"
    return Words(_born_in_forward(name, d), suspected, advice)


def _loss_function(name: str | None, d: Details) -> Words:
    seen = "The model's inputs, weights and outputs were finite, but the loss was not."
    if "operation" in d:
        seen += f" The first non-finite value came from {_operation(d)}"
    elif "largest_output" in d:
        source = f"output of {d['after']!r}" if d["after"] else "outputs"
        seen += f" The {source} ({d['dtype']}) reached {d['largest_output']:.4g} in size."
    if d.get("masked"):
        seen += " A mask had put -inf among the values."
    if d.get("scale_fell"):
        seen += " The loss scale was collapsing as a result, and has been restored."
    suspected, advice = _by_operation(d) or (
        "Look for a log of zero, a division by zero, or non-finite targets. A clamp to 1 - 1e-8 "
        "does not prevent log(0): it rounds to 1, even in fp32.",
        f"{FROM_LOGITS} Check the targets too.",
    )
    if _is_exp({"largest_input": d.get("largest_output"), **d}):
        # Unless exp() was seen, it is only one more suspect: large logits saturate a sigmoid too.
        rest = ("", "") if "operation" in d else (f"{suspected} Also, ", f"{advice} ")
        suspected, advice = rest[0] + _exp_overflow(d), rest[1] + SHIFT
    where = f" (in {name!r})" if name else ""
    return Words(seen, f"The loss function{where} is at fault. {suspected}", f"{advice} {NO_RATE}")


def _backward(_: str | None, d: Details) -> Words:
    start = "The loss was finite, so the bad value was born in backward."
    if not d["loss_known"]:
        start = (
            "The model's outputs were finite, so the bad value was born in backward or in the "
            "loss; step(loss=loss) would tell which."
        )
    which = ", ".join(map(repr, d["parameters"]))
    more = d["count"] - len(d["parameters"])
    return Words(
        f"{start} Non-finite gradients: {which}{f' and {more} more' if more else ''}.",
        "An operation after those parameters has no finite derivative: sqrt, pow, norm or acos at "
        "the edge of its range, or a NaN (a missing target, say) that is masked only after use.",
        "Add an epsilon inside such operations, and mask NaN before the loss. "
        f"torch.autograd.detect_anomaly() names the operation. {NO_RATE}",
    )


def _no_targets(_: str | None, d: Details) -> Words:
    return Words(
        "",
        "There are no usable targets: every label is masked or ignored, so the loss is a mean "
        "over nothing.",
        f"Check the labels against ignore_index, and that truncation leaves some. {NO_RATE}",
    )


def _learning_rate(_: str | None, d: Details) -> Words:
    return Words(
        f"The learning rate was {d['lr']:.3g}.",
        "The learning rate is too high.",
        "Check the rate and its schedule, or let mode='protect' lower it.",
    )


def _unknown(_: str | None, d: Details) -> Words:
    if "unwatched" in d:
        return Words(
            "The stored state was finite, and the forward pass that went wrong was not watched.",
            "The cause is unknown: it may be in the input, a module or the loss function.",
            TO_WATCH[d["unwatched"]],
        )
    seen = ""
    if "grew" in d:
        what = "loss" if d["grew"] == "loss" else "gradient norm"
        seen = f"The {what} had kept growing, from {d['from']:.3g} to {d['to']:.3g}."
    return Words(
        seen,
        "The cause is unknown.",
        "Look for state that a rollback does not restore (a counter, a cache, the data pipeline), "
        "and pass what you find to register_state. `autoguard report` shows when it began.",
    )


def _born_in_forward(name: str | None, d: Details) -> str:
    where = "code outside the model's modules"
    if d["type"]:
        where = f"the forward pass of {f'module {name!r}' if name else 'the model'} ({d['type']})"
    text = f"The first non-finite value appeared in {where}"
    text += f", after {d['after']!r}" if d["after"] else ""
    if "operation" in d:
        return f"{text}. It came from {_operation(d)}"
    if d["largest_input"] is None:
        return f"{text}, in {d['dtype']}."
    return f"{text}, in {d['dtype']}. Its input reached {d['largest_input']:.5g} in size."


def _operation(d: Details) -> str:
    text = f"{d['operation']}() in {d['dtype']}"
    if d["operation"].startswith(("log", "sqrt", "rsqrt")) and not d["masked"]:
        return f"{text}, whose input fell to {d['smallest_input']:.5g}."
    if d["largest_input"] is None:
        return f"{text}."
    return f"{text}, whose input reached {d['largest_input']:.5g}."


def _by_operation(d: Details) -> tuple[str, str] | None:
    """What is suspected and what to do, for the operations that most often go wrong."""
    operation = d.get("operation", "")
    if d.get("masked"):
        return (
            "The -inf of a mask became NaN or infinity: a row is wholly masked, a masked entry is "
            "a target, or it is multiplied by zero.",
            "Keep one entry of each row unmasked, or mask with torch.finfo(dtype).min.",
        )
    if operation.startswith("log"):
        return (
            "A log of zero, or of a negative number. A clamp to 1 - 1e-8 does not prevent it: "
            "that rounds to 1, even in fp32.",
            FROM_LOGITS,
        )
    if operation in ("div", "reciprocal", "rsqrt"):
        return (
            "A division by zero: an empty mask, a constant feature, or a sum that underflowed.",
            "Clamp the divisor, or add an epsilon that the dtype can hold (1e-8 is zero in fp16).",
        )
    if operation == "sqrt":
        return "The root of a negative number.", "Clamp its argument to a small positive minimum."
    return None


def _is_exp(d: Details) -> bool:
    """Seen to be, or else likely: hand-written code was given values that exp() cannot take."""
    if "operation" in d:
        return d["operation"] == "exp"
    limit = EXP_LIMIT.get(d.get("dtype", ""), math.inf)
    return not d.get("built_in") and 0.9 * limit < (d["largest_input"] or 0.0) < 20 * limit


def _exp_overflow(d: Details) -> str:
    return (
        f"exp() overflows {d['dtype']} above {EXP_LIMIT[d['dtype']]:g}, as in a softmax that does "
        "not subtract the maximum."
    )


def _dropped(d: Details) -> str:
    if not d.get("steps"):
        return ""
    text = f"{d['share']:.0%} of recent batches were dropped, last at steps {_list(d['steps'])}"
    return f"{text} (batches {_list(d['batches'])})." if d.get("batches") else f"{text}."


def _list(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers[-10:]))


WORDS: dict[str, Callable[[str | None, Details], Words]] = {
    "initial_state": _initial_state,
    "stored_state": _stored_state,
    "optimizer_update": _optimizer_update,
    "ids_out_of_range": _ids_out_of_range,
    "bad_input": _bad_input,
    "forward": _forward,
    "fp16_overflow": _fp16_overflow,
    "loss_function": _loss_function,
    "backward": _backward,
    "no_targets": _no_targets,
    "outlying_batches": _outlying_batches,
    "learning_rate": _learning_rate,
    "unknown": _unknown,
}
