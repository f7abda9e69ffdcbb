"""What only the tensors can tell of a step: how older weights do on it, and where it went wrong."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from autoguard.act import slope
from autoguard.decide.context import LIVE
from autoguard.diagnose import blame
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.origin import agree
from autoguard.engine import measuring
from autoguard.engine.measuring import Measured
from autoguard.engine.run import Run
from autoguard.record.text import describe_error
from autoguard.record.types import Decision

WITH_MODULES = frozenset({"warn", "tighten_clip", "lower_lr", "rollback", "stop"})


class BatchEvaluator:
    """Measures more of one step, for the policy. Every method is collective.

    Attributes:
        error: What an evaluation raised. The other ranks may be waiting in that pass.
    """

    def __init__(self, run: Run, now: Measured) -> None:
        self._run, self._now = run, now
        self.error: Exception | None = None

    def losses(self, keys: Sequence[int]) -> dict[int, float] | None:
        return self._measure(_losses, keys)

    def slope(self, change: float) -> float | None:
        return self._measure(_slope, change)

    def gradient_norm(self) -> float:
        return self._measure(measuring.norm_now)

    def _measure(self, measure: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return measure(self._run, self._now, *arguments)
        except Exception as error:
            self.error = error
            raise


def weights_of(run: Run, key: int) -> AbstractContextManager[Any]:
    """Inside, the model has the trained weights of this snapshot."""
    return nullcontext() if key == LIVE or run.store is None else run.store.borrow(key)


def _losses(run: Run, now: Measured, keys: Sequence[int]) -> dict[int, float] | None:
    if run.comparison is None:
        return None
    in_part = now.totals["in_part"] and LIVE not in keys
    sides = {key: partial(weights_of, run, key) for key in ((LIVE, *keys) if in_part else keys)}
    expected = () if run.window.error is None else (type(run.window.error),)
    losses = run.comparison.losses(run.window.recomputes, sides, expected)
    if losses is not None and in_part and (loss := now.seen.loss) is not None:
        live = losses[LIVE]
        if math.isfinite(live) and not abs(live) >= abs(loss) / now.totals["micro_batches"]:
            return dict.fromkeys(sides, loss)  # the trouble is in a micro-batch that is gone
    return losses


def _slope(run: Run, now: Measured, change: float) -> float | None:
    if run.comparison is None or run.store is None:
        return None
    losses = partial(run.comparison.losses, run.window.recomputes)
    loss, norm = None if now.totals["in_part"] else now.seen.loss, now.seen.grad_norm or 0.0
    return slope.measure(losses, run.store, run.meter, now.params, norm, loss, change)


def find_bad_state(run: Run, cause: str) -> Fault | None:
    """Collective. The first non-finite value in the weights, the optimizers or the buffers."""
    own = None
    with run.boundary:
        own = run.inspector.audit.find(cause)
    return agree(own, run.ranks)


def find_origin(run: Run, now: Measured, bad_step: bool) -> None:
    """Collective. Looks for where a non-finite value was born, and tells the policy."""
    seen, searched = now.seen, False
    with run.boundary:
        now.fault = run.inspector.inspect(seen.step, now.reading, now.params, run.ranks, bad_step)
        searched = True
    if not all(run.ranks.gather(searched)):
        now.fault = find_bad_state(run, "stored_state")
    if now.fault is not None:
        seen.origin = now.fault.cause
        seen.corrupt = now.fault.cause in ("stored_state", "optimizer_update")


def annotate(run: Run, decisions: list[Decision], now: Measured) -> list[Decision]:
    """Collective. Names the rank and the modules, so the gradients must still be there."""
    reading, modules = now.reading, None
    if any(decision.action in WITH_MODULES for decision in decisions):
        with run.boundary:
            modules = run.growth.top(now.params, reading.grad_norm or 0.0, run.state.names())
    views = run.ranks.gather((reading.own_loss, reading.own_norm, modules))
    rank = blame.outlying_rank([view[:2] for view in views])
    rank = rank if now.fault is None else now.fault.details.get("rank", rank)
    found = run.inspector.evidence(now.fault)
    found |= {"modules": views[0][2]} if views[0][2] else {}
    tail = "" if rank is None else f" (seen on rank {rank})"
    if (error := run.window.error) is not None:
        found["error"] = type(error).__name__
        tail += f" (the forward pass raised {describe_error(error)})"
    return [
        replace(
            decision,
            rank=rank,
            message=decision.message + blame.where_it_grew(decision, views[0][2]) + tail,
            evidence={**decision.evidence, **found},
        )
        for decision in decisions
    ]
