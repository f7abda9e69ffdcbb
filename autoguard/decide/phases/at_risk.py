"""The phase "at risk": the gradient is clipped, until the run has been calm for a while."""

import math
from dataclasses import dataclass

from autoguard import thresholds as t
from autoguard.decide import messages
from autoguard.decide.actions import Action, Clip, Finding, LoosenClip
from autoguard.decide.context import StepContext


@dataclass(slots=True)
class AtRisk:
    """Each objective has its own. Only calm raises the limit, so it never follows an explosion.

    The first limit only takes the top off a spike. That is enough where the optimizer normalises
    its updates. SGD does not, so after an overshoot its limit is the norm of a safe update.

    Attributes:
        limit: The gradient norm that no update exceeds.
        hold: The calm steps after which the clip is loosened.
        calm_since: The last step with a raised risk, or with a high loss.
        is_tight: The limit has been taken below the first one.
        overshot: Since the clip was last loosened, an update of SGD would have overshot.
        had_trial: A rollback has tried a tighter limit, so the next one cuts the learning rate.
        loss_at_easing: The most that was usual when the limit was last doubled.
        logged: The limit that the log last gave. None while no gradient has been changed.
    """

    limit: float
    hold: int
    calm_since: int
    is_tight: bool = False
    overshot: bool = False
    had_trial: bool = False
    loss_at_easing: float | None = None
    logged: float | None = None

    def review(self, step: StepContext, is_calm: bool) -> list[Action]:
        now, norm, spike = step.seen.step, step.seen.grad_norm or 0.0, step.spike
        has_exploded = self._has_exploded(step)
        if not is_calm or has_exploded:
            self.calm_since = now
        elif now - self.calm_since > self.hold:
            return self._loosen(step)
        if self._is_outgrown(step) and not has_exploded:
            settled = Finding("new_level", "the gradient norm has settled at a higher level")
            return [LoosenClip(settled, None)]
        if self.loss_at_easing is not None and step.recent.level > self.loss_at_easing:
            self.limit, self.hold, self.loss_at_easing = self.limit / 2, 2 * self.hold, None
            relapse = Finding("eased_too_soon", "the loss rose under a looser clip")
            return [Clip(self.limit, relapse)]
        if spike is not None and spike.overshoot > t.OVERSHOOT and not self.overshot:
            self.overshot, self.hold = True, 2 * self.hold
        if self.overshot and (safe := _safe_norm(step)) < t.TIGHTER * self.limit:
            self.limit, self.is_tight = safe, True  # at each step, as a warm-up makes it smaller
        if norm <= self.limit:
            return []
        if self.logged == self.limit:
            return [Clip(self.limit)]
        if step.norm_after_own_clip() <= self.limit:
            return []
        return [Clip(self.limit, *messages.about_clip(step))]

    def slowdown(self, step: StepContext) -> float:
        """How many times further the weights would move without the clip.

        The checks of the learning rate count that, or the clip would hide a rate that is too high.
        """
        binds = step.seen.sgd_rate and self.logged and step.config.mode != "observe"
        return max(step.recent.norm / self.limit, 1.0) if binds else 1.0

    def dwarfed_by_new_data(self, step: StepContext) -> bool:
        """Ask it once older weights have shown new data. That norm is then no explosion."""
        recent = step.recent
        return t.DIVERGED * self.limit < recent.latest_norm <= t.NORM_RISE * recent.norm

    def _has_exploded(self, step: StepContext) -> bool:
        """The loss counts too, as weights that start tiny have a norm that grows as much."""
        is_huge = (step.seen.grad_norm or 0.0) > t.DIVERGED * self.limit
        return is_huge and step.recent.level > step.untrained_loss + step.recent.noise

    def _is_outgrown(self, step: StepContext) -> bool:
        """The norm has stopped growing above the first limit, at the best loss or a new normal."""
        best, blocks = step.run.progress.best, step.run.progress.blocks
        is_lead = step.seen.optimizer == step.run.lead  # the blocks are those of one objective
        if self.is_tight or not is_lead or len(blocks) < 2 or best != blocks[-1]:
            return False
        return self.limit < blocks[-1].norm <= t.NORM_RISE * blocks[-2].norm

    def _loosen(self, step: StepContext) -> list[Action]:
        """To let go of a limit that binds at most steps would be a jump of the learning rate."""
        calm, doubled = (
            Finding("calm", f"the run has been stable for {self.hold} steps"),
            2 * self.limit,
        )
        if self.logged is None or not self.is_tight or self.limit >= step.recent.norm:
            return [LoosenClip(calm, None)]
        self.calm_since, self.overshot = step.seen.step, False
        self.loss_at_easing = step.recent.level + step.recent.noise
        return [LoosenClip(calm, doubled), Clip(doubled)]


def _safe_norm(step: StepContext) -> float:
    """Under SGD, that of a gradient whose update takes a small share off the loss.

    It slows the run down, so it stays above the median norm where that has long worked.
    """
    per_unit = step.recent.overshoot(1.0, step.sgd_rate)
    safe = math.sqrt(t.SAFE_STEP / per_unit) if per_unit else math.inf
    has_worked = step.run.budgets.updates > t.WAIT and step.run.progress.is_steady
    return max(safe, (1.0 if has_worked else t.TIGHTEST) * step.recent.norm)
