"""Finds the module in which a forward pass first goes non-finite. Armed only after trouble."""

import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autoguard import upstream
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.hooks import Hook, hookable, tensors_in
from autoguard.measure.gradients import stack, values_of

MAX_EVENTS = 50_000  # bounds the memory when forward passes go on without a step
MAX_INPUTS = 64


class Range(NamedTuple):
    low: Any
    high: Any
    dtype: torch.dtype
    scalar: bool
    from_data: bool

    @property
    def bad(self) -> bool:
        """Minus infinity alone is not: masks hold it on purpose."""
        return math.isnan(self.high) or self.high == math.inf


@dataclass
class Event:
    """Values that went into a module, or came out of it."""

    name: str
    module: nn.Module
    entering: bool
    caller: "Event | None"  # for an exit, its own entry
    ranges: list[Range]

    @property
    def size(self) -> float:
        sizes = (abs(v) for r in self.ranges for v in (r.low, r.high) if math.isfinite(v))
        return max(sizes, default=0.0)


class Probe:
    def __init__(self, models: list[nn.Module]) -> None:
        self.inputs: deque[Any] = deque(maxlen=MAX_INPUTS)
        self._models = models
        self._handles: list[RemovableHandle] = []
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._open: Event | None = None

    @property
    def saw_forward(self) -> bool:
        return bool(self._events)

    def arm(self) -> None:
        for name, module in () if self._handles else hookable(self._models):
            self._handles += [
                module.register_forward_pre_hook(Hook(self._enter, name), with_kwargs=True),
                module.register_forward_hook(Hook(self._exit, name)),
            ]

    def disarm(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.clear()

    def clear(self) -> None:
        self._events.clear()
        self.inputs.clear()
        self._open = None

    def locate(self) -> Fault:
        """Where this step's first bad value was born: in the loss, if in no module."""
        events = self._read()
        index = next((i for i, e in enumerate(events) if any(r.bad for r in e.ranges)), None)
        if index is None:
            return _loss_fault(None, events[-1] if events else None)
        # A minus infinity that leads straight to the NaN is no mask.
        while index and any(r.low == -math.inf for r in events[index - 1].ranges[:1]):
            index -= 1
        event, before = events[index], events[index - 1] if index else None
        bad = next((r for r in event.ranges if r.bad), event.ranges[0])
        if event.entering and event.caller is None and (bad.from_data or before is None):
            return Fault("bad_input", event.name or None)
        if bad.scalar and not event.entering:
            return _loss_fault(event.name or None, before)
        return _forward_fault(event.caller, before, bad)

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._listening():
            if self._open is None:
                self.inputs.append({"args": args, "kwargs": kwargs})
            self._open = Event(name, module, True, self._open, _ranges((args, kwargs)))
            self._events.append(self._open)

    def _exit(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        if self._listening() and (entry := self._open) is not None:
            self._events.append(Event(name, module, False, entry, _ranges(output)))
            self._open = entry.caller

    def _listening(self) -> bool:
        """Not in validation, nor when activation checkpointing repeats a forward pass."""
        training = torch.is_grad_enabled() or any(model.training for model in self._models)
        return training and not upstream.inside_backward()

    def _read(self) -> list[Event]:
        scalars = [v for event in self._events for r in event.ranges for v in (r.low, r.high)]
        try:
            values = iter(stack(scalars).tolist() if scalars else ())
        except RuntimeError:  # values that were made under vmap cannot leave it
            return []
        for event in self._events:
            event.ranges = [r._replace(low=next(values), high=next(values)) for r in event.ranges]
        return list(self._events)


def _ranges(value: Any) -> list[Range]:
    ranges = []
    for tensor in tensors_in(value):
        if tensor.dtype is torch.bool:
            continue
        # A diagnosis must not end a run: a tensor that has no range (empty, say) is left out.
        with suppress(RuntimeError, IndexError):
            low, high = (v.float() for v in values_of(tensor).aminmax())
            ranges.append(Range(low, high, tensor.dtype, not tensor.ndim, not tensor.requires_grad))
    return ranges


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _loss_fault(name: str | None, last: Event | None) -> Fault:
    if last is None or not last.ranges:
        return Fault("loss_function", name)
    details = {"largest_output": last.size, "dtype": dtype_name(last.ranges[0].dtype)}
    return Fault("loss_function", name, details)


def _forward_fault(entry: Event | None, before: Event | None, bad: Range) -> Fault:
    """`entry` opened the module whose own code ran; None for code outside every module."""
    name = entry.name or None if entry else None
    if entry is not None and (lookup := _lookup_out_of_range(entry)):
        return Fault("ids_out_of_range", name, lookup)
    kind = type(entry.module) if entry else None
    details = {
        "type": kind.__name__ if kind else "between modules",
        "built_in": bool(kind and kind.__module__.startswith("torch.nn.")),
        "dtype": dtype_name(bad.dtype),
        "largest_input": before.size if before else 0.0,
        "after": before.name if before and not before.entering else None,
    }
    # A NaN from small inputs is as wrong in fp32 as in fp16.
    overflow = bad.high == math.inf or bad.low == -math.inf or (before and before.size > 10)
    return Fault(
        "fp16_overflow" if bad.dtype is torch.float16 and overflow else "forward", name, details
    )


def _lookup_out_of_range(entry: Event) -> dict[str, int] | None:
    ids = [r for r in entry.ranges[:1] if not r.dtype.is_floating_point]
    tables = [p for p in entry.module.parameters() if p.ndim == 2]
    if not ids or len(tables) != 1 or ids[0].high < len(tables[0]):
        return None
    return {"largest_id": int(ids[0].high), "smallest_id": int(ids[0].low), "rows": len(tables[0])}
