"""Puts a fault into words: what was seen, what is suspected, and what to do. No torch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autoguard.diagnose.diagnosis import Diagnosis, Fault

PAGE = "docs/my-loss-is-nan.md"
NO_RATE = "A lower learning rate will not help."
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
    rank = f" This was on rank {fault.details['rank']}." if "rank" in fault.details else ""
    return Diagnosis(
        cause=fault.cause,
        seen=f"{situation[0].upper()}{situation[1:]}. {words.seen}{rank}".strip(),
        suspected=words.suspected,
        tried=tried,
        advice=words.advice,
        docs=f"{PAGE}#{fault.cause.replace('_', '-')}",
        module=fault.module,
        details=dict(fault.details),
    )


def _initial_state(name: str | None, d: Details) -> Words:
    return Words(
        f"The {d['kind']} {name!r} {d.get('problem', 'holds non-finite values')} at start-up.",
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
    if _exp_would_overflow(d):
        return Words(
            _born_in_forward(name, d),
            f"An overflow, such as exp() of more than {EXP_LIMIT[d['dtype']]:g} in a softmax that "
            "does not subtract the maximum.",
            "Use torch.softmax, log_softmax or logsumexp, or subtract the maximum first.",
        )
    return Words(
        _born_in_forward(name, d),
        "A division by zero, a log or root out of range, an overflow, a row that is wholly "
        "masked, or an unchecked lookup.",
        f"Run the offending batch through that code and check each operation. {NO_RATE}",
    )


def _fp16_overflow(name: str | None, d: Details) -> Words:
    suspected = "A value passed 65,504, the largest that fp16 holds."
    advice = "Use bf16, or run that module in fp32. Loss scaling cannot help a forward overflow."
    if _exp_would_overflow(d):
        suspected += " exp() of more than 11 does, as in a softmax that skips the max shift."
        advice += " For a softmax, use torch.softmax or subtract the maximum first."
    return Words(_born_in_forward(name, d), suspected, advice)


def _loss_function(name: str | None, d: Details) -> Words:
    seen = "The model's inputs, weights and outputs were finite, but the loss was not."
    if "largest_output" in d:
        seen += f" The outputs ({d['dtype']}) reached {d['largest_output']:.4g} in size."
    if d.get("scale_fell"):
        seen += " The loss scale was collapsing as a result, and has been restored."
    return Words(
        seen,
        f"The loss function{f' (in {name!r})' if name else ''} is at fault: a log of zero, an "
        "exp() that overflows, a division by zero, or non-finite targets. Note that 1 - 1e-8 "
        "rounds to 1, even in fp32.",
        "Compute the loss in fp32 and from logits (binary_cross_entropy_with_logits, "
        f"cross_entropy, log_softmax), and check the targets. {NO_RATE}",
    )


def _backward(_: str | None, d: Details) -> Words:
    start = "The loss was finite" if d["loss_known"] else "The forward pass was finite"
    which = ", ".join(map(repr, d["parameters"]))
    more = d["count"] - len(d["parameters"])
    return Words(
        f"{start}, so the bad value was born in backward. Non-finite gradients: {which}"
        f"{f' and {more} more' if more else ''}.",
        "An operation with no finite derivative there: sqrt, pow, norm or acos at the edge of its "
        "range, or a NaN that is masked only after it was computed.",
        "Add an epsilon inside such operations, and mask NaN before the loss. "
        f"torch.autograd.detect_anomaly() names the operation. {NO_RATE}",
    )


def _no_targets(_: str | None, d: Details) -> Words:
    return Words(
        "The loss is a mean over nothing.",
        "There are no usable targets: every label is masked or ignored.",
        f"Check the labels against ignore_index, and that truncation leaves some. {NO_RATE}",
    )


def _learning_rate(_: str | None, d: Details) -> Words:
    return Words(
        f"The learning rate was {d['lr']:.3g}.",
        "The learning rate is too high.",
        "Check the rate and its schedule, or let mode='protect' lower it.",
    )


def _unknown(_: str | None, d: Details) -> Words:
    return Words(
        "",
        "The cause is unknown.",
        "Look for state that a rollback does not restore (a counter, a cache, the data pipeline), "
        "and pass what you find to register_state. `autoguard report` shows when it began.",
    )


def _born_in_forward(name: str | None, d: Details) -> str:
    where = f"module {name!r}" if name else "the model's own code"
    after = f", after {d['after']!r}" if d.get("after") else ""
    return (
        f"The first non-finite value appeared in the forward pass of {where} ({d['type']}){after}, "
        f"in {d['dtype']}. Its input was finite, and reached {d['largest_input']:.5g} in size."
    )


def _exp_would_overflow(d: Details) -> bool:
    return not d["built_in"] and d["largest_input"] > 0.9 * EXP_LIMIT.get(d["dtype"], float("inf"))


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
