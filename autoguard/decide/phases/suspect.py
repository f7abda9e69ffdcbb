"""The suspect phase: the loss is high. Is it damage, is it new data, or does it heal?"""

import math
from dataclasses import dataclass, field
from statistics import fmean

from autoguard import thresholds as t
from autoguard.decide.actions import (
    AcceptRise,
    Action,
    DropSuspicion,
    Finding,
    Rebaseline,
    UndoDamage,
)
from autoguard.decide.context import LIVE, StepContext
from autoguard.decide.loss_check import can_loss_judge
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.progress import Block
from autoguard.predict.stats import median
from autoguard.record.text import number


@dataclass(slots=True)
class Suspect:
    """While the loss is high, the best snapshot meets the same batches.

    Attributes:
        since: The step at which it was noticed.
        sudden: The loss jumped, and did not creep up.
        gaps: At each look, by how much the live weights were worse than the best snapshot.
        peak: The largest rise of the loss in the meantime.
        is_damage: Shown to be so, with no remedy to be had.
    """

    since: int
    sudden: bool = False
    gaps: list[float] = field(default_factory=list)
    peak: float = 0.0
    is_damage: bool = False

    def review(self, step: StepContext, may_try: bool) -> list[Action]:
        """`may_try` is false while a remedy that has lost its trial may not be tried again."""
        run, best = step.run, step.run.progress.best
        if best is None or not step.recent.losses:
            return []
        margin, rise = run.progress.margin(step.untrained_loss), step.recent.latest - best.loss
        if rise <= margin / 2:
            return [DropSuspicion()]
        if _has_rate_risen(step, best) and run.lr_cap.rate <= t.LR_RISE * run.progress.proven_rate:
            return [Rebaseline()]  # a warm restart gives back what annealing won, on purpose
        self.sudden |= step.seen.step - self.since <= t.FEW and rise > 2 * margin
        self.peak = max(self.peak, rise)
        if self.is_damage and not may_try:
            return []
        old = run.history.best()
        if old is not None and (losses := step.losses_on(LIVE, old.key)):
            self._note_gap(losses[LIVE] - losses[old.key])
            return self._judge_by_comparison(step, best, old, margin, rise)
        self._note_gap(rise)
        return self._judge_by_loss_alone(step, best, margin)

    def _judge_by_comparison(
        self, step: StepContext, best: Block, old: Snapshot, margin: float, rise: float
    ) -> list[Action]:
        if len(self.gaps) < _looks() // 2:
            return []
        if min(self._latest_gap, fmean(self.gaps)) < t.DATA * min(margin, rise):
            if old.is_loaded and self.since - old.step <= t.FEW:
                why = "it was as high from the resume on, so the data or the loaded weights differ"
                return [self._accept(step, best, "unexplained", why)]
            why = "older weights do as badly on the same batches, so the data has probably changed"
            return [self._accept(step, best, "data_changed", why)]
        if self._latest_gap <= margin:
            return []
        judges, notices = can_loss_judge(step)
        # A policy's loss can creep up as it learns, and be lower on older weights.
        # Its norm can grow too. Such a loss begins near zero, where others begin far above it.
        steeper = step.recent.norm > t.NORM_RISE * best.norm and step.untrained_loss > best.noise
        backed = self.sudden or steeper or _has_rate_risen(step, best) or self._has_sign(step, best)
        if judges is False or (self._lasts and not backed):
            return [*notices, Rebaseline()]
        if judges and self._lasts:
            self.is_damage = True
            return [*notices, self._undo(step, best, "; older weights did better on the same data")]
        return notices

    def _judge_by_loss_alone(self, step: StepContext, best: Block, margin: float) -> list[Action]:
        if not self._lasts:
            return []
        has_sign = self._latest_gap > margin and self._has_sign(step, best)
        judges, notices = can_loss_judge(step) if has_sign else (False, [])
        if judges:
            self.is_damage = False
            return [*notices, self._undo(step, best, "")]
        if step.seen.step - self.since >= t.WAIT or not (has_sign or _has_rate_risen(step, best)):
            why = "the guard could not try older weights to see why"
            return [*notices, self._accept(step, best, "unexplained", why)]
        return notices

    def _note_gap(self, gap: float) -> None:
        self.gaps = [*self.gaps[1 - _looks() :], gap if math.isfinite(gap) else 0.0]

    @property
    def _latest_gap(self) -> float:
        return median(self.gaps[-_looks() // 2 :])

    @property
    def _lasts(self) -> bool:
        """It has had its time, and is not healing."""
        earlier = median(self.gaps[: _looks() // 2])
        return len(self.gaps) == _looks() and self._latest_gap > t.HEALING * earlier

    def _has_sign(self, step: StepContext, best: Block) -> bool:
        """Of damage. A rising norm is none: a loss that rises by design takes it along."""
        blocks = step.run.progress.blocks[-2 - (step.seen.step - self.since) // t.BLOCK :]
        moved_far = step.run.slowdown * max(block.relative_update for block in blocks) > t.FAR
        return moved_far or step.recent.norm < t.DYING * best.norm

    def _undo(self, step: StepContext, best: Block, proof: str) -> UndoDamage:
        rose = f"the loss rose from {number(best.loss)} to {number(step.recent.latest)}"
        text = f"{rose} and did not come back in {step.seen.step - self.since} steps{proof}"
        return UndoDamage(Finding("loss_jump" if self.sudden else "loss_drift", text))

    def _accept(self, step: StepContext, best: Block, reason: str, why: str) -> AcceptRise:
        moved = f"the loss moved from {number(best.loss)} to {number(step.recent.latest)}"
        return AcceptRise(Finding(reason, f"{moved}, and {why}"), best.loss, self.peak)


def _looks() -> int:
    """Those that a verdict is made from."""
    return max(t.PATIENCE // t.STRIDE, 2)


def _has_rate_risen(step: StepContext, best: Block) -> bool:
    return step.run.lr_cap.rate > t.LR_RISE * best.rate
