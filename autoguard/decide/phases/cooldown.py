"""The cooldown phase: the wait after a remedy, which tests a cut, and then eases it."""

from dataclasses import dataclass

from autoguard import thresholds as t
from autoguard.decide.actions import Action, RaiseCap, TryDeeperCut
from autoguard.decide.context import StepContext
from autoguard.decide.loss_check import can_loss_judge


@dataclass(slots=True)
class Cooldown:
    """Until it is over, new trouble counts as the same, a cut stays, and a lost trial is not
    repeated. It doubles while trouble keeps coming.

    Attributes:
        until: A step.
        wait: Its length.
        lost_at: The rate that won the last trial, if the remedy lost it.
        repeats: Rollbacks in a row that led to no progress.
        is_guess: The cut was made near the start, so no run at any rate has yet vouched for it.
    """

    until: int = 0
    wait: int = 0
    lost_at: float | None = None
    repeats: int = 0
    is_guess: bool = False

    def begin(self, step: int, lost_at: float | None = None) -> None:
        """A wait that is still running is only renewed."""
        if self.is_over(step):
            self.wait = 2 * self.wait if step < self.until + self.wait else t.WAIT
        self.until, self.lost_at = step + self.wait, lost_at

    def is_over(self, step: int) -> bool:
        return step >= self.until

    def allows_trial(self, step: StepContext) -> bool:
        if self.lost_at is None or self.is_over(step.seen.step):
            return True
        return step.run.lr_cap.rate > 2 * self.lost_at

    def test_cut(self, step: StepContext) -> list[Action]:
        """Once a guess has held for the length of a trial, a deeper cut gets one too."""
        run, recent = step.run, step.recent
        if run.budgets.updates < t.SHORTEST_TRIAL:
            return []
        # A loss that does not simply fall, as a critic's, is lowest where least is learnt.
        gain = step.untrained_loss - recent.level
        falls = (
            step.untrained_loss > 0 and not run.progress.since and gain > t.LEARNT * recent.noise
        )
        judges, notices = can_loss_judge(step) if falls else (False, [])
        self.is_guess = judges is None
        return [*notices, TryDeeperCut()] if judges else notices

    def ease_cut(self, step: StepContext) -> list[Action]:
        """The cap doubles if the updates would still be no larger than the cut aimed at."""
        lr_cap, block = step.run.lr_cap, step.run.progress.blocks[-1]
        if lr_cap.cap is None or not self.is_over(step.seen.step):
            return []
        uses = zip(lr_cap.groups, block.rates, block.relative_updates, strict=False)
        has_room = all(size * (group.cap or 0.0) <= t.AIM / 2 * rate for group, rate, size in uses)
        return [RaiseCap()] if has_room else []
