"""The interface between the training loop and a contender."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from benchmarks.rescue.workloads.tasks import Learner, Loss


class Stopped(Exception):
    """The guard ended the run."""


@dataclass(frozen=True)
class Decision:
    step: int
    action: str
    reason: str
    message: str
    discarded: int = 0  # steps, less those that it brought back


class Guard:
    """Applies every update. A subclass overrides `allows`, or all of `step`."""

    package: str | None = None  # the installed distribution behind it, for the cache key
    cacheable = True
    risk: float | None = None
    status: str | None = None  # its verdict on the run, once closed

    def __init__(self, learner: Learner, first: "Guard | None" = None) -> None:
        """`first` is the guard of the run's first learner, when this one is a later learner."""
        self.learner = learner
        self.decisions: list[Decision] = []
        self.moves: list[float] = []

    def allows(self, loss: Tensor) -> bool:
        """Look at the true gradients, perhaps clip them, and say whether to apply them."""
        return True

    def step(self, loss: Tensor, recompute: Loss) -> None:
        """Do everything between the backward pass and the scheduler's step."""
        optimizer, scaler = self.learner.optimizer, self.learner.scaler
        if scaler:
            scaler.unscale_(optimizer)
        if self.allows(loss):
            self.apply()
        if scaler:
            scaler.update()

    def apply(self) -> None:
        """Clip as the user would, and update."""
        optimizer, scaler = self.learner.optimizer, self.learner.scaler
        if self.learner.clip:
            clip_grad_norm_(optimizer.param_groups[0]["params"], self.learner.clip)
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()

    def close(self) -> None:
        pass
