"""Records the range of the values in a step: around every module, and in single operations.

It is armed only after trouble. It changes no value and draws no random number.
"""

import math
import os
import re
import threading
from collections import deque
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from autoguard import upstream
from autoguard.diagnose.hooks import Hook, hookable, is_compiled_away
from autoguard.diagnose.ranges import Range, ranges_of, read, tensors_in

MAX_EVENTS = 50_000  # bounds the memory when forward passes go on without a step
MAX_OPERATIONS = 2_000  # between two events; bounds the cost of a long loop
MAX_DERIVATIVES = 20_000  # of one step; a transformer layer has about 50
CALL = "autoguard"  # our key in the metadata of a node of the backward pass
OPERATORS = dict.fromkeys(("truediv", "rtruediv", "itruediv", "rdiv", "idiv"), "div")
OPERATORS |= dict.fromkeys(("rpow", "ipow"), "pow")


class Operation(NamedTuple):
    """One torch call. For a derivative, the inputs and outputs are gradients.

    Attributes:
        terms: The values of its first input for each value of its result: a mean's divisor.
        ignore_index: The label that a classification loss leaves out.
        line: Where the user's code made it, if derivatives are being recorded.
        call: For a derivative, the call that it belongs to, if that was traced.
    """

    name: str
    inputs: list[Range]
    outputs: list[Range]
    terms: int | None = None
    ignore_index: int | None = None
    line: str | None = None
    call: "Operation | None" = None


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


class Trace(NamedTuple):
    """One step, in the order in which it ran.

    Attributes:
        outside: The operations of code outside every module, such as the loss function.
    """

    events: list[Event]
    outside: list[Operation]
    derivatives: list[Operation]


class Tracer(TorchFunctionMode):
    """Appends each torch call to a list, from `start` until `stop` or the next `backward()`.

    Hooks start and stop it, so unlike a `with` block it must mind the modes of others.

    Attributes:
        derivatives: Set it to a list to have the backward pass recorded there.
    """

    def __init__(self) -> None:
        super().__init__()
        self.derivatives: list[Operation] | None = None
        self._sink: list[Operation] | None = None

    def start(self, may_nest: bool) -> list[Operation] | None:
        """Without `may_nest` it stays off inside another mode, whose block may end first."""
        for mode in reversed(upstream.function_modes()):
            if isinstance(mode, Tracer) and mode is not self:
                mode.stop()  # another guard's, whose last forward pass had no step after it
        modes = upstream.function_modes()
        if self not in modes:
            if modes and not may_nest:
                return None
            self.__enter__()
        self._sink = []
        return self._sink

    def stop(self) -> None:
        """Beneath another mode it cannot leave: it is idle until the next `stop`."""
        self._sink = None
        if upstream.function_modes()[-1:] == [self]:
            self.__exit__(None, None, None)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        sink, name = self._sink, getattr(func, "__name__", "").strip("_")
        if name == "backward":
            self._sink = None
            return self._backward(args[0], partial(func, *args, **kwargs))
        # "get" is an attribute, such as `x.shape`.
        if sink is None or len(sink) >= MAX_OPERATIONS or name == "get" or _fills(args, kwargs):
            return func(*args, **kwargs)
        inputs = ranges_of((args, kwargs))  # first, as the call may work in place
        earlier = {tensor.grad_fn for tensor in tensors_in((args, kwargs))}
        result = func(*args, **kwargs)
        given, made = (next(tensors_in(side), None) for side in ((args, kwargs), result))
        if given is None or made is None or name.startswith(("empty", "new_empty")):
            return result
        if inputs or not given.numel():
            terms = given.numel() // max(made.numel(), 1)
            name, ignored = OPERATORS.get(name, name), kwargs.get("ignore_index")
            sink.append(Operation(name, inputs, ranges_of(result), terms, ignored))
            if self.derivatives is not None and made.grad_fn is not None:
                sink[-1] = sink[-1]._replace(line=_users_line())
                for node in _nodes(made, MAX_OPERATIONS, earlier):
                    node.metadata[CALL] = sink[-1]
        return result

    def _backward(self, loss: Any, run: Callable[[], Any]) -> Any:
        if (sink := self.derivatives) is None or not isinstance(loss, Tensor):
            return run()
        handles = [
            node.register_hook(
                partial(_note_derivative, sink, node.name(), node.metadata.get(CALL))
            )
            for node in _nodes(loss, MAX_DERIVATIVES - len(sink))
        ]
        try:
            return run()
        finally:
            for handle in handles:
                handle.remove()


class Probe:
    """Watches the steps between `arm` and `disarm`.

    Attributes:
        suspects: The modules whose operations are traced too. Tracing all would cost too much.
        traces_backward: Whether every derivative is recorded too.
    """

    def __init__(self, models: list[nn.Module], on_call: Callable[..., None]) -> None:
        """`on_call(name, module, args, kwargs)` hears of each outermost call."""
        self.suspects: set[nn.Module] = set()
        self.traces_backward = False
        self._models = models
        self._on_call = on_call
        self._handles: list[RemovableHandle] = []
        self._thread = 0
        self._tracer = Tracer()
        self._events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self._outside: list[list[Operation]] = []
        self._operations: list[Operation] | None = None  # since the last event
        self._open: Event | None = None
        self._paused = self._learning = False

    def arm(self) -> None:
        self._thread = threading.get_ident()
        for name, module in () if self._handles else hookable(self._models):
            if is_compiled_away(module):
                continue
            self._handles += [
                Hook(self._enter, name).add(module.register_forward_pre_hook, with_kwargs=True),
                Hook(self._exit, name).add(module.register_forward_hook, always_call=True),
            ]

    def disarm(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.clear()

    def stop_tracing(self) -> None:
        """Until the next module returns."""
        self._tracer.stop()

    def pause(self) -> None:
        """Keeps what was recorded, and records no more until `clear`."""
        self._tracer.stop()
        self._paused = True

    def clear(self) -> None:
        self._tracer.stop()
        self._tracer.derivatives = [] if self.traces_backward else None
        self._events.clear()
        self._outside.clear()
        self._open = self._operations = None
        self._paused = self._learning = False

    def take(self) -> Trace | None:
        """Pauses, and reads what was recorded. None if that is nothing."""
        self.pause()
        events, derivatives = list(self._events), list(self._tracer.derivatives or ())
        self._events.clear()
        if not events or not read([event.ranges for event in events]):
            return None
        outside = [operation for stretch in self._outside for operation in stretch]
        inside = [op for event in events if event.caller for op in event.operations or ()]
        operations = (*outside, *inside, *derivatives)
        if read([side for op in operations for side in (op.inputs, op.outputs)]):
            return Trace(events, outside, derivatives)
        for event in events:
            event.operations = None
        return Trace(events, [], [])

    def _enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._paused or threading.get_ident() != self._thread or upstream.backward_pass() != -1:
            return  # DataParallel's threads are not followed, nor a pass that checkpointing repeats
        self._tracer.stop()
        if torch.is_grad_enabled() or any(model.training for model in self._models):
            if self._open is None:
                self._on_call(name, module, args, kwargs)
            entry = Event(name, module, True, self._open)
            self._record(entry, (args, kwargs), running=entry)

    def _exit(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        entry = self._open
        if entry is None or entry.module is not module or threading.get_ident() != self._thread:
            return
        self._tracer.stop()
        # After an error there is no output, and no step may follow that would end the tracing.
        self._learning = output is not None and (self._learning or torch.is_grad_enabled())
        self._record(Event(name, module, False, entry), output, running=entry.caller)

    def _record(self, event: Event, values: Any, running: Event | None) -> None:
        """`running` is the entry of the module whose code runs next."""
        event.operations, self._operations = self._operations, None
        event.ranges = ranges_of(values)
        self._events.append(event)
        self._open = running
        if running is not None and self._is_traced(running.module):
            self._operations = self._tracer.start(may_nest=True)
        elif running is None and self._learning and sum(map(len, self._outside)) < MAX_EVENTS:
            self._operations = self._tracer.start(may_nest=False)
            self._outside += [] if self._operations is None else [self._operations]

    def _is_traced(self, module: nn.Module) -> bool:
        """A derivative's fault leaves no sign in the forward pass, so any code may hold it."""
        return module in self.suspects or (self.traces_backward and not is_built_in(module))


def is_built_in(module: nn.Module) -> bool:
    """Also the wrapper of `torch.compile`, which tracing would make compile again."""
    return type(module).__module__.startswith("torch.")


def _fills(args: Any, kwargs: Any) -> bool:
    """An infinity or NaN that is an argument, as of `masked_fill`, is put in on purpose."""
    return any(isinstance(v, float) and not math.isfinite(v) for v in (*args, *kwargs.values()))


def _nodes(loss: Tensor, limit: int, earlier: Container[Any] = ()) -> set[Any]:
    """The steps of the backward pass, but for those that only store a parameter's gradient."""
    found: set[Any] = set()
    waiting = deque([loss.grad_fn])
    while waiting and len(found) < limit:
        node = waiting.popleft()
        if node is not None and node not in found and node not in earlier and node.next_functions:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return found


def _users_line() -> str | None:
    frames = upstream.callers()
    own = ("torch.", "autoguard.")
    frame = next((f for f in frames if not upstream.module_of(f).startswith(own)), None)
    return frame and f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _note_derivative(
    sink: list[Operation], node: str, call: Operation | None, made: Any, given: Any
) -> None:
    """The node of `linalg.vector_norm` is called "LinalgVectorNormBackward0"."""
    words = re.findall(r"[A-Z][a-z0-9]*", re.sub(r"Backward\d*$", "", node))
    name = "_".join(words).lower() or node
    sink.append(Operation(name, ranges_of(given), ranges_of(made), call=call))
