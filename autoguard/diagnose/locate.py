"""Reads a probe's events: where was the first bad value of the forward pass born?"""

import math
from typing import Any

import torch
from torch import nn

from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.operations import Operation, culprit
from autoguard.diagnose.probe import Event
from autoguard.diagnose.ranges import Range, dtype_name, largest

# These go non-finite at the edge of their domain, in any precision. The others overflow.
PARTIAL = ("log", "div", "true_divide", "reciprocal", "rsqrt", "sqrt", "atanh")
FP16_SAFE_INPUT = 10.0  # a NaN from smaller inputs is no overflow, even of exp()


def suspects(events: list[Event]) -> set[nn.Module]:
    """The hand-written modules whose operations are worth tracing next time."""
    entries = (events[index].caller for index in _candidates(events))
    return {entry.module for entry in entries if entry and not _is_built_in(entry.module)}


def locate(events: list[Event]) -> Fault:
    """The fault is the loss's if it is no module's."""
    index = _birth(events)
    if index is None:
        return Fault("loss_function", None, _outputs(events[-1]))
    event, before = events[index], events[index - 1] if index else None
    # A loss that is returned beside spoilt activations is only their victim.
    spoilt = [r for r in event.ranges if r.bad] or [r for r in event.ranges if not r.finite]
    value, entry = min(spoilt, key=lambda r: r.scalar), event.caller
    if _is_data(event, before, value):
        return Fault("bad_input", event.name or None)
    name, module = (entry.name or None, entry.module) if entry else (None, None)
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
        "built_in": entry is not None and _is_built_in(entry.module),
        "after": before.name if before and not before.entering else None,
        "dtype": dtype_name(value.dtype),
        "largest_input": largest(before.ranges) if before else None,
    }
    if operation is not None:
        first = operation.inputs[0]
        details |= {
            "operation": operation.name,
            "dtype": dtype_name(operation.outputs[0].dtype),
            "largest_input": first.high if operation.name == "exp" else largest(operation.inputs),
            "smallest_input": first.low,
            "masked": not all(r.finite for r in operation.inputs),
        }
    return details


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


def _is_built_in(module: nn.Module) -> bool:
    """Also the wrapper of `torch.compile`, which tracing would make compile again."""
    return type(module).__module__.startswith("torch.")


def _is_loss(module: nn.Module) -> bool:
    """By convention, as torch's own have no public base class. A "ModelWithLoss" has weights."""
    named = any(kind.__name__.endswith(("Loss", "Criterion")) for kind in type(module).__mro__)
    return named and not any(param.ndim > 1 for param in module.parameters())


def _lookup_out_of_range(entry: Event) -> dict[str, int] | None:
    """Whether a module that looks up ids by itself was given one past the end of its table."""
    ids = [r for r in entry.ranges[:1] if r.dtype in (torch.int64, torch.int32)]
    tensors = [*entry.module.parameters(), *entry.module.buffers()]
    rows = max((len(tensor) for tensor in tensors if tensor.ndim == 2), default=0)
    if not ids or not rows or ids[0].high < rows:
        return None
    return {"largest_id": int(ids[0].high), "smallest_id": int(ids[0].low), "rows": rows}
