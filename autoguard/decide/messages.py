"""The evidence of a decision, in numbers and in words."""

import math
from typing import Any

from autoguard import thresholds as t
from autoguard.decide.actions import Finding
from autoguard.decide.context import StepContext
from autoguard.decide.lr_cap import LRCap
from autoguard.decide.run_state import RunState
from autoguard.predict.observation import Observation
from autoguard.predict.recent import Recent, Step
from autoguard.predict.spike import Spike
from autoguard.predict.trend import Trend
from autoguard.record.text import number

REMEDIES = {
    "skip": "skipped a step",
    "clip": "clipped a step",  # in the stored state of an earlier release
    "tighten_clip": "tightened the gradient clip",
    "lower_lr": "cut the learning rate",
    "rollback": "rolled back",
    "rebaseline": "accepted a new level of the loss",
}


def evidence(seen: Observation, recent: Recent, run: RunState) -> dict[str, Any]:
    best, lr_cap = run.progress.best, run.lr_cap
    numbers = {"loss": seen.loss, "grad_norm": seen.grad_norm, "risk": run.risk}
    if recent.losses:
        numbers |= {"typical_loss": recent.level, "best_loss": best.loss if best else None}
    if recent.norms:
        growth = recent.norm / best.norm if best and best.norm else None
        numbers |= {"typical_grad_norm": recent.norm, "norm_growth": growth}
    numbers["scheduled_lr"] = None if lr_cap.cap is None else lr_cap.scheduled
    numbers["optimizer"] = seen.optimizer or None
    numbers["older_weights_passed"] = recent.blamed or None
    return {name: value for name, value in numbers.items() if value is not None}


def about_step(kind: Step, seen: Observation, recent: Recent) -> Finding:
    loss = f"the loss was {number(seen.loss or 0.0)}"
    norm = f"the gradient norm was {number(seen.grad_norm or 0.0)}"
    streak = f", the last of {recent.streak} bad steps in a row" if recent.streak > 1 else ""
    match kind:
        case Step.NAN_LOSS if not seen.grad_norm:
            return Finding(
                "no_targets",
                f"{loss} with a zero gradient, as with masked labels or a saturated loss",
            )
        case Step.NAN_LOSS:
            return Finding("non_finite_loss", f"{loss}, but the gradients were finite")
        case Step.ABSURD:
            return Finding(
                "outlier_batch", f"{loss} against a usual {number(recent.level)}{streak}"
            )
    return Finding("non_finite", (norm if math.isfinite(seen.loss or 0.0) else loss) + streak)


def about_clip(step: StepContext) -> tuple[Finding, dict[str, float]]:
    """Why a new limit binds now. The risk that set it may have passed."""
    if step.spike is not None:
        return about_spike(step.spike, step.run.risk)
    if step.run.trend is not None and step.run.risk >= t.WARN_RISK:
        return about_trend(step.run.trend, step.run.risk)
    text = f"the gradient norm was {number(step.seen.grad_norm or 0.0)}, in a run that is at risk"
    return Finding("at_risk", text), {}


def about_spike(spike: Spike, risk: float) -> tuple[Finding, dict[str, float]]:
    text = f"the gradient norm jumped to {number(spike.norm)} times its usual size"
    if (variance := spike.noise * spike.noise) >= t.LEAST_SPIKE:
        text += f", and the variance of the loss to {number(variance)} times its own"
    numbers = {"norm_jump": spike.norm, "variance_jump": variance}
    numbers |= {"overshoot": spike.overshoot} if spike.overshoot else {}
    return Finding("gradient_spike", f"{text} (risk {risk:.2f})"), numbers


def about_trend(trend: Trend, risk: float) -> tuple[Finding, dict[str, float]]:
    rises = {
        "norm_rise": ("the gradient norm", trend.norm),
        "variance_rise": ("the variance of the loss", trend.noise**2),
        "update_rise": ("the size of the updates", trend.update),
    }
    risen = [f"{name} {rise:.1f}x" for name, rise in rises.values() if round(rise, 1) > 1]
    since = f", and within {trend.steps} steps these rose: {', '.join(risen)}" if risen else ""
    numbers = {key: rise for key, (_, rise) in rises.items()} | {"over_steps": trend.steps}
    return Finding("rising_risk", f"the loss has stopped falling{since} (risk {risk:.2f})"), numbers


def cut(lr_cap: LRCap) -> str:
    return f"capped the learning rate at {lr_cap.rate:.3g} (scheduled {lr_cap.scheduled:.3g})"


def remedies(tried: dict[str, int]) -> list[str]:
    used = {REMEDIES[action]: times for action, times in tried.items() if action in REMEDIES}
    return [f"{what} {'once' if times == 1 else f'{times} times'}" for what, times in used.items()]
