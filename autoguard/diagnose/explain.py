"""Puts a fault into words: what was seen, what is suspected, and what to do. No torch."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from autoguard.diagnose import guide
from autoguard.diagnose.diagnosis import Diagnosis, Fault
from autoguard.record.text import capital, plain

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


# What is suspected and what to do, by the way in which an operation went wrong.
PROBLEMS = {
    "nothing": (
        "A mean over nothing: the selection is empty in this batch, or every label is ignored.",
        "Leave the term out when it is empty, or divide its sum by max(count, 1).",
    ),
    "one_sample": (
        "The spread of one sample is 0/0. The last batch of an epoch may hold only one.",
        "Pass correction=0, leave out groups of one, or give the loader drop_last=True.",
    ),
    "ctc": (
        "CTC has no alignment when an input is shorter than its target plus the target's repeats.",
        "Give input_lengths as they are after subsampling, and drop samples that are too short, "
        "or pass zero_infinity=True.",
    ),
    "mask": (
        "The -inf of a mask became NaN or infinity: a row is wholly masked, a masked entry is a "
        "target, or it is multiplied by zero.",
        "Keep one entry of each row unmasked, or mask with torch.finfo(dtype).min.",
    ),
    "attention": (
        "A query has every key masked, as with left padding under a causal mask or a sequence "
        "that is all padding. Or the scores overflow.",
        "Let each position attend at least to itself, and drop empty sequences.",
    ),
    "log": (
        "A log of zero, or of a negative number. A clamp to 1 - 1e-8 does not prevent it: that "
        "rounds to 1, even in fp32.",
        f"{FROM_LOGITS} Otherwise clamp the argument to a small positive minimum.",
    ),
    "division": (
        "A division by zero: an empty mask, a constant feature, or a sum that underflowed.",
        "Clamp the divisor, or add an epsilon that the dtype can hold (1e-8 is zero in fp16).",
    ),
    "root": ("The root of a negative number.", "Clamp its argument to a small positive minimum."),
    "power": (
        "A negative number to a fractional power, or zero to a negative one.",
        "Clamp the base to a small positive minimum, or take its abs() first.",
    ),
    "arc": (
        "Its argument left the range from -1 to 1. Rounding can take a cosine past 1.",
        "Clamp the argument to (-1 + 1e-6, 1 - 1e-6), in fp32.",
    ),
    "divergence": (
        "The targets are not probabilities, or a predicted probability is zero.",
        "Pass log_softmax() as the input, and probabilities (or log_target=True) as the target.",
    ),
    "determinant": (
        "The matrix is singular, or its determinant is negative.",
        "Add a small multiple of the identity, or use torch.linalg.slogdet.",
    ),
}
OPERATIONS = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "xlogy", "logit"), "log"),
    **dict.fromkeys(("div", "divide", "true_divide", "reciprocal", "rsqrt"), "division"),
    **dict.fromkeys(("normalize", "cosine_similarity", "corrcoef"), "division"),
    **dict.fromkeys(("acos", "arccos", "asin", "arcsin", "atanh", "arctanh", "erfinv"), "arc"),
    **dict.fromkeys(("pow", "float_power"), "power"),
    "sqrt": "root",
    "ctc_loss": "ctc",
    "kl_div": "divergence",
    "logdet": "determinant",
}
SPREADS = ("std", "var", "std_mean", "var_mean", "cov", "corrcoef")
# Where the derivative of an operation is not finite.
EDGES = {
    **dict.fromkeys(("sqrt", "rsqrt", "pow", "log", "div", "reciprocal"), "at or near zero"),
    **dict.fromkeys(("acos", "asin", "atanh"), "at -1 and 1"),
    **dict.fromkeys(("std", "std_mean"), "where all the values are equal"),
    **dict.fromkeys(("atan2", "angle"), "at the origin"),
    **dict.fromkeys(("linalg_svd", "linalg_eigh"), "where two values of the spectrum are equal"),
}
IDLE = {
    "no_gradient": (
        "No gradient, or a zero one",
        "They are unused, or cut off by detach(), no_grad() or re-entrant checkpointing.",
    ),
    "unmoved": ("Not moved by their gradient", "Their learning rate is too small to change them."),
    "no_optimizer": ("In no optimizer", "They were made or unfrozen after the optimizer was."),
}
HELD = {
    "NaN": "held NaN",
    "infinity": "held an infinity",
    "singular": "was singular or not positive definite",
    "edge": "was exactly {edge:g}, which its range leaves out",
}


def explain(fault: Fault, situation: str, tried: list[str]) -> Diagnosis:
    """`situation` is the policy's account of why it gave up."""
    words = _words(fault)
    rank = f"This was on rank {fault.details['rank']}." if "rank" in fault.details else ""
    return Diagnosis(
        cause=fault.cause,
        seen=" ".join(filter(None, (f"{capital(situation)}.", words.seen.strip(), rank))),
        suspected=words.suspected,
        tried=tried,
        advice=words.advice,
        docs=guide.anchor(fault.cause),
        module=fault.module,
        details=dict(fault.details),
    )


def warning(fault: Fault) -> str:
    """The same as one line, for a fault that the run outlives."""
    return " ".join(filter(None, map(str.strip, _words(fault)))) + f" ({section(fault.cause)})"


def names_a_bug(fault: Fault) -> bool:
    """Whether an operation was seen to fail as it is known to, and not by mere overflow."""
    d = fault.details
    if fault.cause == "backward":
        return d.get("operation") in EDGES
    return "operation" in d and (_is_exp(d) or _problem(d) is not None)


def section(cause: str) -> str:
    """How a warning points to the guide."""
    return f"see {guide.command(cause)}"


def _rows(d: Details) -> str:
    more = d["row_count"] - len(d["rows"])
    rows = plain(d["rows"]) + (f" and {more} more" if more else "")
    return f"{'row' if d['row_count'] == 1 else 'rows'} {rows}"


def _words(fault: Fault) -> Words:
    d = fault.details
    words = WORDS[fault.cause](fault.module, d)
    if "error" not in d:
        return words
    raised = (
        f"{d['error']} was raised at {d['line']} ({d['message']!r}), where {d['value']} "
        f"{HELD[d['held']].format_map(d)}."
    )
    return words._replace(seen=f"{raised} {words.seen}")


def _initial_state(name: str | None, d: Details) -> Words:
    if "largest" in d:
        return Words(
            f"At start-up, the parameter {name!r} held a value of size {d['largest']:.3g}.",
            "It was never initialised (torch.empty leaves whatever was in memory), or the "
            "checkpoint lacks it.",
            f"Initialise {name!r}, and check the keys that loading reports missing. {NO_RATE}",
        )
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
    what = f"The input {d['input']}" if "input" in d else "The input"
    what += f" given to module {name!r}" if name and "input" not in d else ""
    rows = f", in {_rows(d)}" if "rows" in d else ""
    return Words(
        f"{what} already held non-finite values{rows}. {_dropped(d)}",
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
    if "type" not in d:
        return _raised(name, d)
    seen = _born_in_forward(name, d)
    if _is_exp(d):
        return Words(seen, _exp_overflow(d), SHIFT)
    suspected, advice = PROBLEMS.get(_problem(d) or "") or (
        "A division by zero, a log or root out of range, an overflow, a row that is wholly "
        "masked, or an unchecked lookup.",
        "Run the offending batch through that code and check each operation.",
    )
    if d.get("finite_loss"):
        suspected += " The loss leaves those positions out, but 0 times NaN spoils the gradients."
    return Words(seen, suspected, f"{advice} {NO_RATE}")


def _raised(name: str | None, d: Details) -> Words:
    """Only the failed check is known, and not where its value came from."""
    seen = f"That was in module {name!r}." if name else ""
    if d.get("held") == "edge":
        return Words(
            seen,
            "An unbounded output went through exp(), softplus() or sigmoid(), and was rounded to "
            "the end of its range.",
            "Clamp that output (a log-variance to -20 to 20, say), or add a small floor.",
        )
    if d.get("held") == "singular":
        return Words(
            seen,
            "Rows are repeated or nearly so, a noise term has shrunk, or rounding has left the "
            "matrix indefinite.",
            "Add a small multiple of the identity, bound the noise from below, or use float64.",
        )
    return Words(
        seen,
        "The value was already bad when it reached that check.",
        "Run the offending batch through the code before that line, and check each operation.",
    )


def _fp16_overflow(name: str | None, d: Details) -> Words:
    suspected = "A value passed 65,504, the largest that fp16 holds."
    advice = "Use bf16, or run that code in fp32. Loss scaling cannot help a forward overflow."
    if _is_exp(d):
        suspected, advice = f"{suspected} {_exp_overflow(d)}", f"{SHIFT} {advice}"
    return Words(_born_in_forward(name, d), suspected, advice)


def _loss_function(name: str | None, d: Details) -> Words:
    seen = "The model's inputs, weights and outputs were finite, but the loss was not."
    if "error" in d:
        seen = "The model's inputs and weights were finite."
    if "operation" in d:
        seen += f" The first non-finite value came from {_operation(d)}"
    elif "largest_output" in d:
        source = f"output of {d['after']!r}" if d["after"] else "outputs"
        seen += f" The {source} ({d['dtype']}) reached {d['largest_output']:.4g} in size."
    if d.get("masked"):
        seen += " A mask had put -inf among the values."
    if d.get("finite_gradients"):
        seen += " The gradients were finite."
    if d.get("scale_fell"):
        seen += " The loss scale was collapsing, and has been restored."
    if "operation" in d:
        otherwise = (
            f"{d['operation']}() overflows {d['dtype']}, or is given a value outside its range.",
            "Compute the loss in fp32, and check the scale of the outputs and of the targets.",
        )
    else:
        otherwise = (
            "Look for a log of zero, a division by zero, a mean over nothing, the spread of one "
            "sample, or non-finite targets.",
            f"Check each term of the loss on the offending batch. {FROM_LOGITS}",
        )
    suspected, advice = PROBLEMS.get(_problem(d) or "", otherwise)
    if _is_exp({"largest_input": d.get("largest_output"), **d}):
        # Unless exp() was seen, it is only one more suspect: large logits saturate a sigmoid too.
        rest = ("", "") if "operation" in d else (f"{suspected} Also, ", f"{advice} ")
        suspected, advice = rest[0] + _exp_overflow(d), rest[1] + SHIFT
    where = f" (in {name!r})" if name else ""
    return Words(seen, f"The loss function{where} is at fault. {suspected}", f"{advice} {NO_RATE}")


def _backward(_: str | None, d: Details) -> Words:
    which = ", ".join(map(repr, d["parameters"]))
    more = d["count"] - len(d["parameters"])
    seen = ["The loss was finite." if d["loss_known"] else "No loss was given."]
    seen += ["The modules' outputs were finite." if d["watched"] else "The modules went unwatched."]
    seen += [f"Non-finite gradients: {which}{f' and {more} more' if more else ''}."]
    name = d.get("call") or d.get("operation")
    if "masked_after" in d:
        seen += [f"Outside the modules, {d['masked_after']}() returned a non-finite value."]
    if name:
        where = f" at {d['line']}" if d.get("line") else ""
        seen += [f"The first bad gradient came from the derivative of {name}(){where}."]
    spoilt = "argument" in d and not math.isfinite(d["low"] + d["high"])
    if "argument" in d:
        held = "was not finite" if spoilt else f"ran from {d['low']:.4g} to {d['high']:.4g}"
        source = "" if d["trained"] else ", which is data,"
        seen += [f"Its tensor argument {d['argument']}{source} {held}."]
    if "input" in d:
        seen += [f"The input {d['input']} held non-finite values, in {_rows(d)}."]
    advice = "Keep its argument away from there, with a clamp or an epsilon inside the call."
    if spoilt or ("masked_after" in d and d["loss_known"]):
        suspected = (
            "A NaN or an infinity is masked only after use. The gradient is spoilt in backward, "
            "where 0 times either is NaN."
        )
        advice = "Select or replace the bad entries before the operation, not after it."
    elif name:
        edge = EDGES.get(d["operation"], "at some of those values")
        suspected = f"In backward, {name}() has no finite derivative {edge}."
    else:
        suspected = "The bad value is born in backward, in an operation after those parameters."
        advice = "torch.autograd.detect_anomaly() names the operation."
    if not d["watched"]:
        suspected += " Or a module makes NaN in a position that the loss ignores."
    if not d["loss_known"] and not name:
        suspected += " Or the loss itself is not finite: step(loss=loss) would tell."
    return Words(" ".join(seen), suspected, f"{advice} {NO_RATE}")


def _non_finite_buffer(name: str | None, d: Details) -> Words:
    again = f" That has happened {d['count']} times." if d["count"] > 1 else ""
    return Words(
        f"The buffer {name!r} became non-finite, in a step whose gradients were finite.{again}",
        "A running statistic was fed the spread of one sample, a mean over nothing or an "
        "overflow. Training does not show it, but evaluation would be NaN.",
        "Update it only from finite values, or give the loader drop_last=True.",
    )


def _uncleared_gradients(name: str | None, _: Details) -> Words:
    return Words(
        f"Gradients are not cleared: step after step, backward added to the gradient of {name!r} "
        "that the last update had already used.",
        "zero_grad() is missing, or is not called for every step, so gradients pile up.",
        f"Call optimizer.zero_grad() after each optimizer.step(). {NO_RATE}",
    )


def _unbounded_loss(_: str | None, d: Details) -> Words:
    if "operation" not in d:
        return Words(
            f"The loss fell from {d['from']:.3g} to {d['to']:.3g}, and was not levelling off.",
            "The loss falls without bound: a term has the wrong sign or no floor, or the targets "
            "are outside its range.",
            f"Check the sign of each term, and the range of the targets. {NO_RATE}",
        )
    advice = "Pass it log_softmax() of the logits, or use cross_entropy."
    if d["argument"] == "targets":
        advice = "Bring the targets into 0 to 1: divide a mask of 0 and 255 by 255."
    return Words(
        f"{d['operation']}() returned a negative loss. Its {d['argument']} ran from "
        f"{d['low']:.4g} to {d['high']:.4g}.",
        f"With such {d['argument']} the loss has no floor, and falls without bound.",
        f"{advice} {NO_RATE}",
    )


def _lost_updates(_: str | None, d: Details) -> Words:
    return Words(
        f"{d['share']:.0%} of the sampled {d['dtype']} weights that had a gradient were "
        f"unchanged after {d['steps']} updates, at a learning rate of {d['lr']:.3g}.",
        f"Their updates are lost: they are too small for {d['dtype']}, and round to nothing.",
        "Keep the weights in fp32 and use autocast, or use an optimizer with stochastic rounding "
        "or Kahan summation.",
    )


def _idle_parameters(_: str | None, d: Details) -> Words:
    kinds = [kind for kind in IDLE if d[kind]]
    if not kinds:
        return Words(f"After {d['steps']} steps, the idle parameters have begun to train.", "", "")
    named = [f"{IDLE[kind][0]}: {', '.join(map(repr, d[kind]))}." for kind in kinds]
    return Words(
        f"{d['count']} trainable tensors did not train in {d['steps']} steps. {' '.join(named)}",
        " ".join(IDLE[kind][1] for kind in kinds),
        "If that is meant, freeze them.",
    )


def _zero_lr(_: str | None, d: Details) -> Words:
    return Words(
        f"The learning rate has been zero since step {d['since']}, and the run goes on.",
        "The schedule has run out: it is stepped too often, or was told too few steps."
        if d["peak"]
        else "The scheduler is not being stepped, so its warm-up has not begun.",
        "Step the scheduler once for each update, and give it the true number of them.",
    )


def _too_fast(_: str | None, d: Details) -> Words:
    name = f" ({d['name']!r})" if d["name"] else ""
    return Words(
        f"In optimizer {d['optimizer']}, group {d['group']}{name}, the weights keep moving by "
        f"{d['move']:.3g} times their first size in {d['steps']} steps.",
        f"That is far too fast: its learning rate of {d['lr']:.3g} is too high.",
        "Try a fifth of that, or less.",
    )


def _fresh_optimizer(_: str | None, d: Details) -> Words:
    if not d:
        return Words(
            "The run resumed with no optimizer state.",
            "The checkpoint lacks Adam's moments, so the first updates are far larger than usual.",
            "Save and load the optimizer's state, or warm the learning rate up again.",
        )
    return Words(
        f"The optimizer began with no state, and its first updates took the loss from "
        f"{d['from']:.3g} to {d['to']:.3g}.",
        "With no moments yet, Adam moves every weight by the full learning rate.",
        "On a resume, load the optimizer's state too. Otherwise warm the learning rate up.",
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
        "Check the learning rate and its schedule, or let mode='protect' lower it.",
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
        text += f". It came from {_operation(d)}"
    elif d["largest_input"] is None:
        text += f", in {d['dtype']}."
    else:
        text += f", in {d['dtype']}. Its input reached {d['largest_input']:.5g} in size."
    return f"{text} The loss was finite all the same." if d.get("finite_loss") else text


def _operation(d: Details) -> str:
    text, problem = f"{d['operation']}() in {d['dtype']}", _problem(d)
    if problem == "nothing":
        return f"{text}, which had no values to average."
    if problem == "one_sample":
        return f"{text}, taken over one value."
    if d["largest_input"] is None or problem in ("ctc", "division"):
        return f"{text}."
    if problem in ("log", "root", "power"):
        return f"{text}, whose input fell to {d['smallest_input']:.5g}."
    return f"{text}, whose input reached {d['largest_input']:.{9 if problem == 'arc' else 5}g}."


def is_empty_mean(fault: Fault) -> bool:
    return _problem(fault.details) == "nothing"


def _problem(d: Details) -> str | None:
    """The key in `PROBLEMS` that fits what was measured."""
    operation = d.get("operation", "")
    problem = OPERATIONS.get(operation)
    if operation in SPREADS and d["terms"] == 1:
        return "one_sample"
    # An elementwise operation whose first input is broadcast has no terms either.
    if d.get("terms") == 0 and re.search("mean|median|loss|entropy|kl_div|std|var", operation):
        return "nothing"
    if d.get("masked") and problem != "ctc":
        return "mask"
    if problem == "power" and not (d["made_nan"] or d["smallest_input"] == 0):
        return None  # an overflow
    if not operation and "attention" in (d.get("type") or "").lower() and d["built_in"]:
        return "attention"
    return problem


def _is_exp(d: Details) -> bool:
    """Seen to be, or else likely: hand-written code was given values that exp() cannot take."""
    if "operation" in d:
        return d["operation"] == "exp" and d["dtype"] in EXP_LIMIT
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
    steps, batches = (plain(d.get(key, [])[-10:]) for key in ("steps", "batches"))
    text = f"{d['share']:.0%} of recent batches were dropped, last at steps {steps}"
    return f"{text} (batches {batches})." if batches else f"{text}."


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
    "non_finite_buffer": _non_finite_buffer,
    "uncleared_gradients": _uncleared_gradients,
    "unbounded_loss": _unbounded_loss,
    "lost_updates": _lost_updates,
    "idle_parameters": _idle_parameters,
    "zero_lr": _zero_lr,
    "too_fast": _too_fast,
    "fresh_optimizer": _fresh_optimizer,
    "no_targets": _no_targets,
    "outlying_batches": _outlying_batches,
    "learning_rate": _learning_rate,
    "unknown": _unknown,
}
