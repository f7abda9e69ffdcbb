"""The trial phase: a remedy must clearly beat the state that it replaced, or that comes back."""

import math
from dataclasses import dataclass, field

from autoguard import thresholds as t
from autoguard.decide.actions import Action, KeepRemedy, RaiseCap, UndoRemedy
from autoguard.decide.context import LIVE, StepContext
from autoguard.decide.lr_cap import LRCap
from autoguard.decide.phases.at_risk import AtRisk
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.stats import median


@dataclass(slots=True)
class Trial:
    """The state that was replaced is the history's `pre_rollback_state`.

    Attributes:
        began: The count of updates of the weights that it began from.
        ends: The same, at its verdict.
        lr_cap: The rates before it.
        ahead: As far as is known, the remedy is the better of the two.
        edit_size: Of an edit that the replaced state holds, and no snapshot does.
        is_deeper_cut: What it replaced was a cut too, and was going well.
        is_resumed: It began before a resume, which keeps no record of how the replaced run learnt.
        at_risk: The clips before it.
        leads: At its last steps, by how much the remedy was better.
    """

    began: int
    ends: int
    lr_cap: LRCap
    ahead: bool
    edit_size: float = 0.0
    is_deeper_cut: bool = False
    is_resumed: bool = False
    at_risk: dict[int, AtRisk] = field(default_factory=dict)
    leads: list[float] = field(default_factory=list)

    @property
    def is_one_batch(self) -> bool:
        """It only asks whether older weights can take the next batch."""
        return self.ends == self.began

    def review(self, step: StepContext) -> list[Action]:
        """At equal age, on the same batches if they can be evaluated again."""
        run, recent, replaced = step.run, step.recent, step.run.history.pre_rollback_state
        left, theirs = self.ends - run.budgets.updates, replaced and replaced.recents.get(run.lead)
        if replaced is None or not theirs or self.is_one_batch or run.cannot_judge:
            return [KeepRemedy(won=False)]
        if self.is_deeper_cut and self.is_resumed:
            return [UndoRemedy()]
        if left >= t.FEW and (self.ahead or left % t.BLOCK or not recent.losses):
            return []
        gain = abs(step.untrained_loss - min(theirs.level, recent.level))
        if self.is_deeper_cut and (given_up := self._give_up_early(step, replaced, gain)):
            return given_up
        losses = step.losses_on(LIVE, replaced.key)
        lead = losses[replaced.key] - losses[LIVE] if losses else theirs.level - recent.latest
        needed = t.CLEAR_WIN * gain
        if left >= t.FEW:
            self.ahead = lead > max(needed, recent.noise)
            return []
        self.leads.append(math.inf if math.isnan(lead) else lead)
        if left > 0:
            return []
        final_lead = median(self.leads) if losses else theirs.level - recent.level
        if not final_lead > needed:
            return [UndoRemedy()]
        return [KeepRemedy(won=True, settles=self.is_deeper_cut and final_lead < t.DECISIVE * gain)]

    def _give_up_early(self, step: StepContext, replaced: Snapshot, gain: float) -> list[Action]:
        """If the loss is too far above what the replaced run had at this age to catch up."""
        updates = step.run.budgets.updates
        then = [block for block in replaced.progress.blocks if block.age <= updates]
        if not then or (age := updates - self.began) < t.FIRST_LOOK:
            return []
        if (lag := step.recent.level - then[-1].loss) <= t.CATCH_UP / age * gain:
            return []
        # If a third of the rate is far too slow, the rate itself is on the slow side.
        return [UndoRemedy(), RaiseCap(early=True)] if lag > t.DECISIVE * gain else [UndoRemedy()]
