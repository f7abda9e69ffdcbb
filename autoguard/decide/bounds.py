"""What the coming steps must keep to, for the policy to let each of them pass unchanged."""

from dataclasses import dataclass

from autoguard import thresholds as t
from autoguard.decide.context import StepContext
from autoguard.decide.phases import Phases
from autoguard.decide.run_state import RunState
from autoguard.predict.recent import Step

RATE_HEADROOM = 2.0  # a factor; a warm-up rises by less within a block


@dataclass(slots=True)
class Bounds:
    """Attributes:
    steps: For how many steps they hold. The next one ends a block, or deals with a snapshot.
    grad_norm: The largest that is no spike.
    loss: The largest that is no jump.
    high_loss: Above this, a loss counts as high.
    high_losses: How many of those may come before their median could be high.
    rates: The highest learning rate of each group.
    write: The largest write to the weights that is routine, in times the last update.
    """

    steps: int
    grad_norm: float
    loss: float
    high_loss: float
    high_losses: int
    rates: list[float]
    write: float


def bounds_after(step: StepContext, phases: Phases) -> Bounds | None:
    """None unless the run is healthy, with no remedy in force and no question open."""
    run, recent = step.run, step.run.recents.get(step.seen.optimizer)
    in_trouble = phases.at_risk or phases.suspect or phases.trial or phases.divergence.is_runaway
    in_doubt = phases.healthy.too_fast or phases.cooldown.is_guess or run.risk >= t.WARN_RISK / 2
    is_changing = run.edit_pending or run.expects_change or run.lr_cap.cap is not None
    if in_trouble or in_doubt or is_changing or step.kind is not Step.NORMAL or run.dead:
        return None
    if recent is not step.recent or not (run.progress.best and run.update_per_lr):
        return None
    high = min(phases.healthy.high_loss(step), phases.divergence.high_loss)
    already_high = sum(loss > high for loss in recent.losses[1 - t.FEW :])
    steps = min(_steps_until_due(run), t.BLOCK - recent.age % t.BLOCK)
    if (high_losses := t.FEW // 2 - 1 - already_high) < 0 or steps <= 0:
        return None
    norm, loss = t.LEAST_SPIKE * recent.peak, phases.healthy.jumped_loss(step)
    return Bounds(steps, norm, loss, high, high_losses, _rates(step), run.routine_write)


def _steps_until_due(run: RunState) -> int:
    updates, snapshot = run.budgets.updates, run.history.on_probation()
    to_snapshot = snapshot.probation if snapshot else run.next_snapshot - updates
    return min(run.updates_left_in_block, to_snapshot - 1)


def _rates(step: StepContext) -> list[float]:
    """Beyond these the loss's slope is measured, or the update is checked once it is made."""
    run = step.run
    rates = [RATE_HEADROOM * rate for rate in run.lr_cap.rates]
    if step.config.loss_judges is None and len(run.slopes) < t.READINGS:
        for index, size in enumerate(run.update_per_lr[: len(rates)]):
            rates[index] = min(rates[index], t.FAR / size) if size else rates[index]
    return rates
