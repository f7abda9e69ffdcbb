"""Names the operation that made a bad value, in the own code of a suspected module."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from autoguard.diagnose.ranges import Range, ranges_of

MAX_OPERATIONS = 2_000  # of one call; bounds the cost of a long loop
OPERATORS = {"truediv": "div", "rtruediv": "div", "itruediv": "div", "rdiv": "div", "idiv": "div"}


class Operation(NamedTuple):
    name: str
    inputs: list[Range]
    outputs: list[Range]


class Tracer(TorchFunctionMode):
    """While it is entered, appends each torch call to `sink`, if that is set."""

    sink: list[Operation] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        sink, name = self.sink, getattr(func, "__name__", "").strip("_")
        # "get" is an attribute, such as `x.shape`.
        if sink is None or len(sink) >= MAX_OPERATIONS or name == "get" or _fills(args, kwargs):
            return func(*args, **kwargs)
        inputs = ranges_of((args, kwargs))  # first, as the call may work in place
        result = func(*args, **kwargs)
        if inputs and not name.startswith(("empty", "new_empty")):
            sink.append(Operation(OPERATORS.get(name, name), inputs, ranges_of(result)))
        return result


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


def _fills(args: Any, kwargs: Any) -> bool:
    """An infinity or NaN that is an argument, as of `masked_fill`, is put in on purpose."""
    return any(isinstance(v, float) and not math.isfinite(v) for v in (*args, *kwargs.values()))
