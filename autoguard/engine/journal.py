"""Completes the policy's decisions with what only the tensor side knows, and records them."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

from torch import Tensor

from autoguard.act.state import TrainingState
from autoguard.diagnose.diagnosis import Fault
from autoguard.measure.growth import Growth
from autoguard.measure.meter import Reading
from autoguard.measure.ranks import Ranks
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision

WITH_MODULES = frozenset({"warn", "tighten_clip", "lower_lr", "rollback", "stop"})
STANDS_OUT = 2.0  # times the median of the other ranks
SKIPS_KEPT = 50


class Journal:
    def __init__(self, recorder: Recorder, state: TrainingState) -> None:
        self.recorder = recorder
        self.growth = Growth()
        self.epoch: int | None = None
        self.batch: int | None = None
        self.skips: deque[Decision] = deque(maxlen=SKIPS_KEPT)
        self._state = state

    def annotate(
        self,
        decisions: list[Decision],
        reading: Reading,
        fault: Fault | None,
        params: Sequence[Tensor],
        ranks: Ranks,
    ) -> list[Decision]:
        """Collective. Call it while the gradients are still there."""
        rank = _culprit(ranks.gather((reading.own_loss, reading.own_norm)))
        found: dict[str, Any] = {}
        if fault is not None:
            rank = fault.details.get("rank", rank)
            found = {"origin": fault.cause, "module": fault.module}
        if any(decision.action in WITH_MODULES for decision in decisions):
            modules = self.growth.top(params, reading.grad_norm or 0.0, self._state.names())
            found |= {"modules": modules} if (modules := ranks.gather(modules)[0]) else {}
        named = "" if rank is None else f" (seen on rank {rank})"
        return [
            replace(d, rank=rank, message=d.message + named, evidence={**d.evidence, **found})
            for d in decisions
        ]

    def record(self, decision: Decision) -> None:
        decision = replace(decision, epoch=self.epoch, batch=self.batch)
        if decision.action == "skip":
            self.skips.append(decision)
        self.recorder.decide(decision)

    def notice(self, step: int, reason: str, message: str) -> None:
        evidence = {"notice": True}
        self.record(
            Decision(step=step, action="warn", reason=reason, message=message, evidence=evidence)
        )


def _culprit(own: list[tuple[float | None, float | None]]) -> int | None:
    """The rank whose loss, or else whose gradient, stands out from the others'."""
    for column in zip(*own, strict=True) if len(own) > 1 else ():
        sizes = [math.inf if value != value else abs(value or 0.0) for value in column]
        *others, worst = sorted(sizes)
        if worst > STANDS_OUT * median_low(others):
            return sizes.index(worst)
    return None
