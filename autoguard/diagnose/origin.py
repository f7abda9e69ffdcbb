"""Reads a probe's trace: where was the first bad value born, and in which operation?"""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from autoguard.diagnose.batch import bad_rows
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import WORDS
from autoguard.diagnose.probe import Event, Operation, Trace, is_built_in
from autoguard.diagnose.ranges import Range, dtype_name, largest
from autoguard.measure.ranks import Ranks
from autoguard.record.text import describe_error

# Under DDP one rank's bad input is every other rank's bad gradient, so the earliest stage wins.
STAGES = list(WORDS)
# These go non-finite at the edge of their domain, in any precision. The others overflow.
PARTIAL = ("log", "div", "true_divide", "reciprocal", "rsqrt", "sqrt", "atanh", "ctc_loss")
FP16_SAFE_INPUT = 10.0  # a NaN from smaller inputs is no overflow, even of exp()
# Layers that mix their inputs, so that minus infinity among them cannot be meant as a mask.
MIXING = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase),
    *(nn.LayerNorm, nn.GroupNorm, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d),
)
# For a loss: an argument, its place, and its range. A log-probability may round to above zero.
VALID_RANGES = {
    "binary_cross_entropy_with_logits": ("targets", 1, 0.0, 1.0),
    "nll_loss": ("log-probabilities", 0, -math.inf, 1.0),
    "kl_div": ("log-probabilities", 0, -math.inf, 1.0),
}


def agree(own: Fault | None, ranks: Ranks) -> Fault | None:
    """Collective. The same fault on every rank, with the rank's number if not all have it."""
    found = {rank: fault for rank, fault in enumerate(ranks.gather(own)) if fault is not None}
    if not found:
        return None
    rank = min(found, key=lambda r: STAGES.index(found[r].cause))
    fault = found[rank]
    if sum(other.cause == fault.cause for other in found.values()) == ranks.size:
        return fault
    return fault.adding(rank=rank)


def agree_on(find: Callable[[], Fault | None], ranks: Ranks) -> Fault | None:
    """Collective. The same for what `find` gives. If it raises on one rank, all raise."""
    try:
        own = find()
    except Exception as error:
        ranks.gather(describe_error(error))
        raise
    if failure := next(filter(None, ranks.gather(None)), None):
        raise RuntimeError(f"on another rank, {failure}")
    return agree(own, ranks)


def suspects(events: list[Event]) -> set[nn.Module]:
    """The modules whose operations are worth tracing next time: hand-written ones, and losses."""
    entries = [events[index].caller for index in _candidates(events)]
    # An exception leaves each open module without an output; the first of them raised it.
    cut_short = list(takewhile(lambda e: not e.entering and not e.ranges, reversed(events)))
    entries += [event.caller for event in cut_short[-1:]]
    modules = (entry.module for entry in entries if entry)
    return {module for module in modules if _is_loss(module) or not is_built_in(module)}


def may_hold_loss(models: list[nn.Module]) -> set[nn.Module]:
    """Loss modules, and the outer two levels, where a model that returns its loss computes it."""
    outer = {module for model in models for module in (model, *model.children())}
    losses = {module for model in models for module in model.modules() if _is_loss(module)}
    return losses | {module for module in outer if not is_built_in(module)}


def spoils_output(trace: Trace) -> bool:
    """Whether a module returned a bad activation, which a finite loss may have left out."""
    exits = (event for event in trace.events if not event.entering)
    return any(r.bad and r.trained and not r.scalar for event in exits for r in event.ranges)


def in_forward(trace: Trace) -> Fault:
    """The fault is the loss's if it is no module's."""
    events = trace.events
    index = _birth(events)
    if index is None:
        return _in_loss(trace)
    event, before = events[index], events[index - 1] if index else None
    # A loss that is returned beside spoilt activations is only their victim.
    spoilt = [r for r in event.ranges if r.bad] or [r for r in event.ranges if not r.finite]
    value, entry = min(spoilt, key=lambda r: r.scalar), event.caller
    if _is_data(event, before, value):
        return Fault("bad_input", event.name or None)
    name, module = (entry.name or None, entry.module) if entry else (None, None)
    if entry and isinstance(module, MIXING) and _given_minus_infinity(entry, events):
        return Fault("bad_input", name)
    operation = culprit(event.operations or ())
    details = _describe(entry, before, value, operation)
    overflow = _is_overflow(value, operation, details["largest_input"])
    if entry and not operation and (lookup := _lookup_out_of_range(entry)):
        return Fault("ids_out_of_range", name, lookup)
    returns_loss = value.scalar and not event.entering and not (operation and overflow)
    if returns_loss or (module is not None and _is_loss(module)):
        return Fault("loss_function", name, {**_outputs(before), **details})
    half = details["dtype"] == "float16"
    return Fault("fp16_overflow" if half and overflow else "forward", name, details)


def before_error(trace: Trace) -> Fault | None:
    """For a pass that an exception cut short, where sound outputs prove nothing."""
    if any(event.bad for event in trace.events):
        return in_forward(trace)
    for event in trace.events:
        operation = culprit(event.operations or ())
        if event.caller and operation and any(r.bad for r in operation.outputs):
            details = _describe(event.caller, None, operation.outputs[0], operation)
            return Fault("forward", event.caller.name or None, details)
    fault = _in_loss(trace)
    return fault if "operation" in fault.details or fault.cause == "bad_input" else None


def in_backward(trace: Trace) -> dict[str, Any]:
    """What the trace adds to a bad gradient, where every module's output was sound."""
    details: dict[str, Any] = {}
    for operation in trace.outside:
        if any(r.bad and r.trained for r in operation.outputs):
            details["masked_after"] = operation.name
            break
    for derivative in trace.derivatives:
        if not all(r.finite for r in derivative.inputs):
            break
        if not all(r.finite for r in derivative.outputs):
            return {**details, "operation": derivative.name, **_at_fault(derivative.call)}
    return details


def _at_fault(call: Operation | None) -> dict[str, Any]:
    """The argument that was not finite, or else the trained one that came nearest to zero."""
    if call is None or not call.inputs:
        return {}
    ranked = ((r.finite, not r.trained, max(r.low, -r.high, 0.0)) for r in call.inputs)
    index = min(enumerate(ranked), key=lambda each: each[1])[0]
    given = call.inputs[index]
    found = {"call": call.name, "line": call.line, "argument": index + 1}
    return {**found, "low": given.low, "high": given.high, "trained": given.trained}


def floorless_loss(trace: Trace) -> Fault | None:
    """One of torch's losses that has a floor only for valid arguments, and was given others."""
    inside = [op for event in trace.events if event.caller for op in event.operations or ()]
    for op in (*trace.outside, *inside):
        argument, index, low, high = VALID_RANGES.get(op.name, (None, 0, 0.0, 0.0))
        if argument and len(op.inputs) > 1 and any(r.trained and r.low < 0 for r in op.outputs):
            given = op.inputs[index]
            if given.low < low or given.high > high:
                found = {"argument": argument, "low": given.low, "high": given.high}
                return Fault("unbounded_loss", None, {"operation": op.name, **found})
    return None


def culprit(operations: Sequence[Operation]) -> Operation | None:
    """The first operation that spoilt good values. Call it once their ranges have been read."""
    sunk = None  # made minus infinity by arithmetic, as log(0) does
    for operation in operations:
        if any(r.bad for r in operation.inputs):
            continue
        clean = all(r.finite for r in operation.inputs)
        if any(r.bad for r in operation.outputs):
            # exp() turns minus infinity into a harmless zero.
            return operation if clean or operation.name == "exp" else sunk or operation
        if clean and any(r.minus_infinity for r in operation.outputs):
            sunk = operation
    return sunk


def _is_loss(module: nn.Module) -> bool:
    """By convention, as torch's own have no public base class. A "ModelWithLoss" has weights."""
    named = any(kind.__name__.endswith(("Loss", "Criterion")) for kind in type(module).__mro__)
    return named and not any(param.ndim > 1 for param in module.parameters())


def _in_loss(trace: Trace) -> Fault:
    """Every module returned sound values, so the fault lies in the code around them."""
    details = _outputs(trace.events[-1])
    # What needs no gradient may be only a metric, which has no part in the loss.
    trained = [op for op in trace.outside if any(r.trained for r in op.outputs)]
    if operation := culprit(trained) or culprit(trace.outside):
        return Fault("loss_function", None, details | _about(operation))
    given = ((op, r) for op in trained for r in op.inputs if r.bad)
    operation, value = next(given, (None, None))
    if operation and value and not (value.trained or value.scalar):
        name, tensor = f"an argument of {operation.name}()", value.tensor()
        rows = {} if tensor is None else bad_rows(name, tensor)
        return Fault("bad_input", None, {"input": name, **rows})
    return Fault("loss_function", None, details)


def _candidates(events: list[Event]) -> list[int]:
    """The indices of the first bad event, and before it, of a minus infinity that led to it."""
    bad = [index for index, event in enumerate(events) if event.bad]
    # NaN that a model is given may be a missing value, so NaN made from clean inputs comes first.
    made = [index for index in bad if (entry := events[index].caller) and not entry.bad]
    first = (made or bad)[:1]
    source = end = first[0] if first else len(events)
    while source and any(r.minus_infinity for r in events[source - 1].ranges[:1]):
        source -= 1
    return [source, *first] if source < end else first


def _birth(events: list[Event]) -> int | None:
    """The index of the event that first shows the fault."""
    found = [index for index in _candidates(events) if not _is_mask(events[index])]
    # exp() turns minus infinity into a harmless zero, so its overflow owes nothing to one.
    last = culprit(events[found[-1]].operations or ()) if found else None
    return found[-1] if last and last.name == "exp" else next(iter(found), None)


def _is_mask(event: Event) -> bool:
    """Its minus infinity came from outside the model, or was seen not to come from arithmetic."""
    if event.bad:
        return False
    return event.caller is None or (event.operations is not None and not culprit(event.operations))


def _is_data(event: Event, before: Event | None, value: Range) -> bool:
    if not event.entering:
        return False
    if event.caller is not None:  # the batch may be an object that hides its tensors
        return before is event.caller and not before.ranges and not value.trained
    # What follows a frozen module looks like data too, but was more likely made from its output.
    return before is None or (not value.trained and any(r.trained for r in before.ranges))


def _describe(
    entry: Event | None, before: Event | None, value: Range, operation: Operation | None
) -> dict[str, Any]:
    """`entry` opened the module whose own code ran; None for code outside every module."""
    details = {
        "type": type(entry.module).__name__ if entry else None,
        "built_in": entry is not None and is_built_in(entry.module),
        "after": before.name if before and not before.entering else None,
        "dtype": dtype_name(value.dtype),
        "largest_input": largest(before.ranges) if before else None,
    }
    return details if operation is None else details | _about(operation)


def _about(operation: Operation) -> dict[str, Any]:
    """An empty tensor has no range, so an operation may seem to have no input."""
    inputs = operation.inputs
    labels = [r for r in inputs if not r.dtype.is_floating_point]
    all_ignored = any(r.low == r.high == operation.ignore_index for r in labels)
    first = inputs[0] if inputs else None
    return {
        "operation": operation.name,
        "dtype": dtype_name(operation.outputs[0].dtype),
        "terms": 0 if all_ignored else operation.terms,
        "largest_input": first.high if first and operation.name == "exp" else largest(inputs),
        "smallest_input": first.low if first else None,
        "made_nan": math.isnan(operation.outputs[0].high),
        "masked": not all(r.finite for r in inputs),
    }


def _given_minus_infinity(entry: Event, events: list[Event]) -> bool:
    """In data that came so from outside, as the log of a feature that is zero does."""
    firsts = (event.ranges[0] for event in events[: events.index(entry) + 1] if event.ranges)
    return bool(entry.ranges) and all(r.minus_infinity and not r.trained for r in firsts)


def _is_overflow(value: Range, operation: Operation | None, size: float | None) -> bool:
    if operation is None:
        return _is_infinite(value) or (size or 0.0) > FP16_SAFE_INPUT
    return not operation.name.startswith(PARTIAL) and any(map(_is_infinite, operation.outputs))


def _is_infinite(value: Range) -> bool:
    return math.isinf(value.low) or math.isinf(value.high)


def _outputs(last: Event | None) -> dict[str, Any]:
    """The last good values on the way to the loss."""
    if last is None or (size := largest(last.ranges)) is None:
        return {}
    return {
        "largest_output": size,
        "dtype": dtype_name(last.ranges[0].dtype),
        "after": None if last.entering else last.name,
        "masked": last.ranges[0].minus_infinity,
    }


def _lookup_out_of_range(entry: Event) -> dict[str, int] | None:
    """Whether a module that looks up ids by itself was given one past the end of its table."""
    ids = [r for r in entry.ranges[:1] if r.dtype in (torch.int64, torch.int32)]
    tensors = [*entry.module.parameters(), *entry.module.buffers()]
    rows = max((len(tensor) for tensor in tensors if tensor.ndim == 2), default=0)
    if not ids or not rows or ids[0].high < rows:
        return None
    return {"largest_id": int(ids[0].high), "smallest_id": int(ids[0].low), "rows": rows}
