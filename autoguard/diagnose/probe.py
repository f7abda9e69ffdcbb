"""Records what goes into and comes out of every module. Armed only after trouble."""

import threading
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autoguard import upstream
from autoguard.diagnose.hooks import Hook, hookable, is_compiled_away
from autoguard.diagnose.operations import Operation, Tracer
from autoguard.diagnose.ranges import Range, ranges_of, read

MAX_EVENTS = 50_000  # bounds the memory when forward passes go on without a step
MAX_INPUTS = 64


@dataclass(eq=False)
class Event:
    """Values that went into a module, or came out of it.

    Attributes:
        caller: The entry of the module whose code ran just before; for an exit, its own entry.
        operations: Those of that code since the last event; None if they were not traced.
    """

    name: str
    module: nn.Module
    entering: bool
    caller: "Event | None"
    ranges: list[Range] = field(default_factory=list)
    operations: list[Operation] | None = None

    @property
    def bad(self) -> bool:
        return any(r.bad for r in self.ranges)


class Probe:
    """Attributes:
    inputs: The arguments of this step's outermost calls.
    suspects: The modules whose operations are traced too. Tracing them all would cost too much.
    """

    def __init__(self, models: list[nn.Module]) -> None:
        self.inputs: deque[Any] = deque(maxlen=MAX_INPUTS)
        self.suspects: set[nn.Module] = set()
        self._models = models
        self._handles: list[RemovableHandle] = []
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._open: Event | None = None
        self._thread = 0
        self._tracer = Tracer()
        self._traced: Event | None = None  # the entry at which the tracer was entered

    def arm(self) -> None:
        self._thread = threading.get_ident()
        for name, module in () if self._handles else hookable(self._models):
            if is_compiled_away(module):
                continue
            self._handles += [
                module.register_forward_pre_hook(Hook(self._enter, name), with_kwargs=True),
                module.register_forward_hook(Hook(self._exit, name), always_call=True),
            ]

    def disarm(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.clear()

    def clear(self) -> None:
        self._stop_tracing()  # an interrupt leaves a module without calling its hooks
        self._events.clear()
        self.inputs.clear()
        self._open = None

    def take_events(self) -> list[Event]:
        """What was recorded since the last call, with its ranges read."""
        events = list(self._events)
        self._events.clear()
        groups = [event.ranges for event in events]
        for event in events:
            groups += [side for op in event.operations or () for side in (op.inputs, op.outputs)]
        return events if read(groups) else []

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._listening():
            return
        if self._open is None:
            self.inputs.append({"args": args, "kwargs": kwargs})
        entry = Event(name, module, True, self._open)
        self._record(entry, (args, kwargs), running=entry)
        if module in self.suspects and self._traced is None:
            self._traced = entry
            self._tracer.__enter__()

    def _exit(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        entry = self._open
        if entry is None or entry.module is not module or threading.get_ident() != self._thread:
            return
        self._record(Event(name, module, False, entry), output, running=entry.caller)
        if entry is self._traced:
            self._stop_tracing()

    def _record(self, event: Event, values: Any, running: Event | None) -> None:
        """`running` is the entry of the module whose code runs next."""
        event.operations, self._tracer.sink = self._tracer.sink, None
        event.ranges = ranges_of(values)
        self._events.append(event)
        self._open = running
        if running is not None and running.module in self.suspects:
            self._tracer.sink = []

    def _stop_tracing(self) -> None:
        self._tracer.sink = None
        if self._traced is not None:
            self._traced = None
            self._tracer.__exit__(None, None, None)

    def _listening(self) -> bool:
        """Not in validation, in DataParallel's threads, or when checkpointing repeats a pass."""
        training = torch.is_grad_enabled() or any(model.training for model in self._models)
        return training and threading.get_ident() == self._thread and not upstream.inside_backward()
