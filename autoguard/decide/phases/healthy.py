"""The healthy phase changes nothing. It watches for a high loss, and for too large updates."""

import math
from dataclasses import dataclass

from autoguard import thresholds as t
from autoguard.decide.actions import Action, Finding, Investigate, Restart, TryLowerRate
from autoguard.decide.context import StepContext
from autoguard.decide.loss_check import can_loss_judge
from autoguard.record.text import number


@dataclass(slots=True)
class Healthy:
    """Attributes:
    tolerated_loss_rise: A rise that the data keeps causing. It halves over the run's age.
    too_fast: The weights have moved far for nothing, and that has yet to be answered.
    last_hold: The calm steps that the tightened clip last waited for.
    released_at: The step at which it was let go.
    """

    tolerated_loss_rise: float = 0.0
    too_fast: bool = False
    last_hold: int = 0
    released_at: int = 0

    def next_hold(self, step: int) -> int:
        """A clip that was let go too soon stays twice as long, so it does not flap."""
        relapsed = step - self.released_at < t.RELAPSE * self.last_hold
        return 2 * self.last_hold if relapsed else t.CLIP_HOLD

    def high_loss(self, step: StepContext) -> float:
        """The level above which the loss counts as high."""
        progress = step.run.progress
        if progress.best is None:
            return math.inf
        margin = progress.margin(step.untrained_loss)
        return progress.best.loss + max(margin, t.TOLERANCE * self.tolerated_loss_rise)

    def jumped_loss(self, step: StepContext) -> float:
        """The level above which a single batch's is out of line: twice as far above the best."""
        best = step.run.progress.best
        return math.inf if best is None else 2 * self.high_loss(step) - best.loss

    def check_loss(self, step: StepContext) -> list[Action]:
        is_high = step.recent.losses and step.recent.latest > self.high_loss(step)
        return [Investigate()] if is_high else []

    def note_block(self, step: StepContext, is_suspect: bool) -> None:
        run, progress, updates = step.run, step.run.progress, step.run.budgets.updates
        self.tolerated_loss_rise *= 0.5 ** (t.BLOCK / updates)
        # A loss that has risen is for the comparison to explain, and one block says little.
        if progress.blocks[-1].relative_update > t.WILD or (not is_suspect and updates > t.BLOCK):
            drifts = progress.drift_without_progress > step.caution * t.FAR
            self.too_fast |= bool(step.recent.losses) and drifts
        self.too_fast |= progress.has_collapsed(run.update_per_lr, step.untrained_loss)

    def answer_too_fast(self, step: StepContext) -> list[Action]:
        """It takes a few steps to learn whether the loss can judge."""
        judges, notices = can_loss_judge(step)
        if judges is None:
            return []
        run, block, self.too_fast = step.run, step.run.progress.blocks[-1], False
        if judges and run.progress.has_collapsed(run.update_per_lr, step.untrained_loss):
            has_learnt = block.loss < step.untrained_loss - t.NOISES * block.noise
            stopped = (
                f"the weights have stopped moving, with the loss still at {number(block.loss)}"
            )
            return [*notices, Restart(Finding("collapse", stopped), has_learnt)]
        is_worse = block.loss > step.untrained_loss
        if judges or block.relative_update > (t.WILD_IF_WORSE if is_worse else t.WILD):
            moved = (
                f"the last {t.BLOCK} updates changed a typical weight matrix by "
                f"{number(100 * block.relative_update)}% of its initial norm (about 25% is "
                f"healthy), and the loss has not fallen from {number(block.loss)}"
            )
            return [*notices, TryLowerRate(Finding("contest", moved), judges)]
        return notices
