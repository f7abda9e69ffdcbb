"""`step(closure)`: the guard must judge a gradient before the optimizer has asked for one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.comparison import Recompute
from autoguard.act.optimizers import is_stock
from autoguard.engine.core import Engine
from autoguard.measure.gradients import grads_of, parameters_of

Closure = Callable[[], Any]
CHECKS = 4  # steps; at the very first, a schedule-free optimizer's own move is zero


class Closures:
    """Most optimizers begin by calling the closure, so the guard can make that call for them.

    A sharpness-aware one first climbs along the gradient that the loop has made. Then that is the
    gradient to judge, and every call is the optimizer's own. The first steps show which it is.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        stock = is_stock(optimizer)
        self._optimizer, self._comes_first = optimizer, True if stock else None
        self._checks_left = 0 if stock else CHECKS

    def prepare(
        self, engine: Engine, closure: Closure, evaluate: Closure, always: bool = False
    ) -> tuple[Any, Closure]:
        """Returns what `evaluate` gave, if it was called, and the closure for the optimizer.

        `always` says that the step's gradient comes from the closure alone.
        """
        unknown = self._comes_first is None
        early = always or self._comes_first or (unknown and not engine.has_gradients)
        rewind = engine.mark_streams() if self._checks_left else tuple
        answers = [evaluate()] if early else []
        if not (early or engine.has_gradients):
            why = "this optimizer acts before it calls its closure; call backward() before step"
            engine.warn_once("a step's gradient cannot be judged", why)
        marks = [self._gradients()] if self._checks_left else []

        def answer() -> Any:
            if marks:
                self._comes_first = not engine.update_has_begun(self._gradients() != marks.pop())
                self._checks_left = self._checks_left - 1 if self._comes_first else 0
            if answers and self._comes_first:
                return answers.pop()
            if answers:  # of other weights
                answers.clear()
                rewind()
                self._optimizer.zero_grad()
            return closure()

        return answers[0] if early else None, answer

    def _gradients(self) -> list[tuple[int, int]]:
        grads = grads_of(parameters_of(self._optimizer))
        return [(id(grad), upstream.version(grad)) for grad in grads]


def with_grad(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure()


def as_recompute(function: Any) -> Recompute | None:
    if function is not None and not callable(function):
        raise TypeError(
            "recompute must be a function that returns this batch's loss, such as "
            f"lambda: criterion(model(x), y); got a {type(function).__name__}"
        )
    return None if function is None else Recompute(function)
