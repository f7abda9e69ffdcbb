"""A loss and a gradient norm that have both risen by orders of magnitude, however slowly.

No loss need judge that, and no new baseline hides it: it is measured from the run's first steps.
"""

import math
from dataclasses import dataclass

from autoguard import thresholds as t
from autoguard.decide.actions import Action, Finding, Log, UndoDivergence
from autoguard.decide.context import StepContext
from autoguard.decide.snapshot_history import Snapshot
from autoguard.record.text import number


@dataclass(slots=True)
class DivergenceCheck:
    """Attributes:
    loss: The size of the loss in the first steps, or on data that came in at one jump.
    norm: The same for the gradient norm.
    is_runaway: It has diverged, and older weights are no cure.
    """

    loss: float = 0.0
    norm: float = 0.0
    is_runaway: bool = False

    @property
    def high_loss(self) -> float:
        return t.DIVERGED * self.loss if self.loss > 0 else math.inf

    def review(self, step: StepContext) -> list[Action]:
        """Call it every few steps."""
        recent = step.recent
        if recent.age <= 2 * t.BLOCK or not self.loss:  # a loss may begin at next to nothing
            self.loss, self.norm = max(self.loss, recent.span), max(self.norm, recent.norm)
        if not recent.latest > self.high_loss:
            self.is_runaway = False
            return []
        if self.is_runaway or not recent.latest_norm > t.DIVERGED**0.5 * self.norm > 0:
            return []
        rose = (
            f"the loss rose from {number(self.loss)} to {number(recent.latest)}, and the gradient "
            f"norm from {number(self.norm)} to {number(recent.latest_norm)}"
        )
        best, earlier = step.run.progress.best, self._snapshot_from_before(step)
        losses = earlier and step.losses_on(earlier.key)
        is_gradual = best is not None and best.loss > t.ABSURD * self.loss
        if earlier and (t.ABSURD * losses[earlier.key] < recent.latest if losses else is_gradual):
            return [UndoDivergence(Finding("diverged", rose), earlier)]
        if not is_gradual:  # as when a task with far larger targets comes in
            self.take_as_data(step)
            return []
        self.is_runaway = True
        why = "older weights do as badly" if losses else "no snapshot is from before that"
        return [Log("warn", Finding("runaway", f"the run is diverging: {rose}, and {why}"))]

    def take_as_data(self, step: StepContext) -> None:
        """The loss has come to its present size in one jump, and not by the weights' fault."""
        self.loss = max(self.loss, step.recent.latest)
        self.norm = max(self.norm, step.recent.latest_norm)

    def _snapshot_from_before(self, step: StepContext) -> Snapshot | None:
        for snapshot in reversed(step.run.history.usable()):
            then = snapshot.recents.get(step.seen.optimizer)
            if then is None or then.latest <= self.loss:
                return snapshot
        return None
