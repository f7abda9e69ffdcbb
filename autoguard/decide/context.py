"""What the gate and the phases are given to judge one step."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from autoguard.config import GuardConfig
from autoguard.decide.run_state import RunState
from autoguard.predict.observation import Observation
from autoguard.predict.recent import Recent, Step
from autoguard.predict.spike import Spike

LIVE = 0  # in a comparison, the weights that are being trained; snapshots count from 1


class Evaluator(Protocol):
    """Measures more of the step. Each method is collective, and gives None if it fails."""

    def losses(self, keys: Sequence[int]) -> Mapping[int, float] | None:
        """The loss on each of these snapshots."""

    def slope(self, change: float) -> float | None:
        """The loss's slope along the gradient, over the gradient's norm.

        It is measured with a move of the weights that should change the loss by `change`.
        """

    def gradient_norm(self) -> float:
        """As the gradient is now, after any clip of the user's. It needs no second evaluation."""


class StepContext:
    """Attributes:
    recent: The statistics of the objective that is stepping.
    kind: What the step looks like, once the gate has seen it.
    spike: Its jump above the usual steps, if it makes one.
    evaluator: None where there are only floats, as in a replay.
    """

    __slots__ = ("config", "evaluator", "kind", "recent", "run", "seen", "spike")

    def __init__(
        self,
        config: GuardConfig,
        run: RunState,
        seen: Observation,
        evaluator: Evaluator | None = None,
    ) -> None:
        self.config, self.run, self.seen = config, run, seen
        self.evaluator = evaluator
        self.spike: Spike | None = None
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

    @property
    def sgd_rate(self) -> float:
        """As in `Observation`, under any cut."""
        lr_cap = self.run.lr_cap
        return self.seen.sgd_rate * (
            lr_cap.rate / lr_cap.scheduled if lr_cap.cap and lr_cap.scheduled else 1.0
        )

    @property
    def can_compare(self) -> bool:
        return self.evaluator is not None and self.seen.can_compare

    def norm_after_own_clip(self) -> float:
        return self.evaluator.gradient_norm() if self.evaluator else self.seen.grad_norm or 0.0

    def losses_on(self, *keys: int) -> Mapping[int, float] | None:
        return self.evaluator.losses(keys) if self.evaluator and self.can_compare else None
