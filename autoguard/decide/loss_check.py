"""Whether a lower loss means better weights. It does if the loss is what the gradient descends."""

from autoguard import thresholds as t
from autoguard.decide.actions import Action, notice
from autoguard.decide.context import StepContext
from autoguard.predict.stats import median


def read_slope(step: StepContext) -> None:
    """One reading of the loss's slope along the gradient, over the gradient's norm."""
    run, evaluator = step.run, step.evaluator
    is_settled = step.config.loss_judges is not None or len(run.slopes) >= t.READINGS
    if is_settled or not (evaluator and step.can_compare):
        return
    change = min(t.PROBE * abs(step.seen.loss or 0.0), step.recent.noise or float("inf"))
    slope = evaluator.slope(change)
    if slope is not None and abs(slope - 1) > t.SLOPE_WITHIN:
        slope = _second_look(step, slope, evaluator.slope(change / t.NEARER))
    run.slopes.append(slope)


def _second_look(step: StepContext, slope: float, nearer: float | None) -> float | None:
    """A surrogate reads the same over a shorter move. Around wrecked weights any loss is rugged."""
    if nearer is not None and abs(nearer - 1) <= t.SLOPE_WITHIN:
        return nearer
    calm = step.run.progress.best.norm if step.run.progress.best else step.recent.norm
    explodes = (step.seen.grad_norm or 0.0) > t.FULL_SPIKE * calm > 0
    converges = nearer is not None and abs(nearer - 1) < abs(slope - 1) / 2
    return None if explodes or converges else slope


def can_loss_judge(step: StepContext) -> tuple[bool | None, list[Action]]:
    """The answer, which is None until it is known, and the notice that says so the first time."""
    run = step.run
    if step.config.loss_judges is not None:
        return step.config.loss_judges, []
    if run.has_several_losses(step.seen.step):
        return _conclude(step, False, "several losses take turns")
    if not step.can_compare:  # with no measurement, only one that never was far below zero
        first, lowest = step.untrained_loss, run.progress.best.loss if run.progress.best else 0.0
        return first > 0 and step.recent.level > -first and lowest > -t.STEEP * first, []
    read_slope(step)
    if len(run.slopes) < t.READINGS:
        return None, []
    # A surrogate gives clean readings. Dropout and wrecked weights often give none.
    if not (clean := [slope for slope in run.slopes if slope is not None]):
        return _conclude(step, True, "that is assumed, as it could not be measured")
    # The same reading on every batch is a constant factor, as of a summed accumulation.
    steady = len(clean) == t.READINGS and max(clean) < (1 + t.PROBE) * min(clean)
    judges = steady or abs(median(clean) - 1) <= t.SLOPE_WITHIN
    why = f"a small step changes it {median(clean):.2f} times as much as its gradient predicts"
    return _conclude(step, judges, why)


def _conclude(step: StepContext, judges: bool, why: str) -> tuple[bool, list[Action]]:
    step.run.cannot_judge = not judges
    reason, message = "loss_judges", f"a lower loss means better weights in this run ({why})"
    if not judges:
        reason = "loss_cannot_judge"
        message = (
            f"a lower loss need not mean better weights in this run ({why}), so a loss that merely "
            "rises is left alone"
        )
    return judges, [notice(reason, message)] if step.run.first_time(reason) else []
