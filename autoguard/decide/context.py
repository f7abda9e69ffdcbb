"""What the gate and the phases are given to judge one step."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from autoguard.config import GuardConfig
from autoguard.decide.run_state import RunState
from autoguard.predict.observation import Observation
from autoguard.predict.recent import Recent, Step

LIVE = 0  # in a comparison, the weights that are being trained; snapshots count from 1


class Evaluator(Protocol):
    """Evaluates the step's batch again. Each method is collective, and gives None if it fails."""

    def losses(self, keys: Sequence[int]) -> Mapping[int, float] | None:
        """The loss on each of these snapshots."""

    def slope(self, change: float) -> float | None:
        """The loss's slope along the gradient, over the gradient's norm.

        It is measured with a move of the weights that should change the loss by `change`.
        """


class StepContext:
    """Attributes:
    recent: The statistics of the objective that is stepping.
    kind: What the step looks like, once the gate has seen it.
    evaluator: None where the batch cannot be evaluated again.
    """

    __slots__ = ("config", "evaluator", "kind", "recent", "run", "seen")

    def __init__(
        self,
        config: GuardConfig,
        run: RunState,
        seen: Observation,
        evaluator: Evaluator | None = None,
    ) -> None:
        self.config, self.run, self.seen = config, run, seen
        self.evaluator = evaluator if seen.can_compare else None
        if seen.optimizer not in run.recents:
            run.recents[seen.optimizer] = Recent()
        self.recent, self.kind = run.recents[seen.optimizer], Step.NORMAL

    @property
    def caution(self) -> float:
        """Multiplies the thresholds that `sensitivity` moves."""
        return self.config.sensitivity**-0.5

    @property
    def untrained_loss(self) -> float:
        return self.recent.first or 0.0

    def losses_on(self, *keys: int) -> Mapping[int, float] | None:
        return None if self.evaluator is None else self.evaluator.losses(keys)
