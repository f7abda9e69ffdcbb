"""The evidence of a decision, in numbers and in words."""

import math
from typing import Any

from autoguard.decide.ceiling import Ceiling
from autoguard.decide.ladder import Finding
from autoguard.decide.run_state import OptimizerState, RunState
from autoguard.predict import risk
from autoguard.predict.assessment import Assessment, Step
from autoguard.predict.observation import Observation
from autoguard.record.text import number
from autoguard.thresholds import WARN_RISK

REMEDIES = {
    "skip": "skipped a step",
    "clip": "clipped a step",
    "tighten_clip": "tightened the clip norm",
    "lower_lr": "cut the learning rate",
    "rollback": "rolled back",
    "rebaseline": "accepted a new level of the loss",
}
STEP_REASONS = {
    Step.NON_FINITE: "non_finite",
    Step.WILD: "outlier_batch",
    Step.OUTLIER: "outlier_batch",
    Step.CORRUPT: "non_finite_state",
    Step.LEAP: "weights_leapt",
    Step.FIRST_SPIKE: "first_gradient_spike",
}
SIGNALS = {
    "rising_updates": "the updates are large and growing",
    "stall": "the loss has stopped falling as the rate rises",
    "untried_rate": "the rate has climbed past the steady one that worked",
    "rate_climb": "the rate is climbing steeply",
    "norm_trend": "the gradient norm is rising",
    "norm_spread": "the gradient norm has turned erratic",
    "norm_growth": "the gradient norm has grown while the loss has not fallen",
    "norm_runaway": "the gradient norm has grown while the loss has not fallen",
    "loss_variance": "the variance of the loss has grown",
}
SIGNALS_NAMED = 2


def evidence(seen: Observation, own: OptimizerState) -> dict[str, Any]:
    now = own.predictor.assessment
    numbers = {"loss": seen.loss, "grad_norm": seen.grad_norm, "risk": now.risk}
    if now.has_loss:
        numbers |= {"typical_loss": now.recent.loss, "best_loss": now.best.loss}
    if now.recent.norm and now.best.norm:
        growth = now.recent.norm / now.best.norm
        numbers |= {"typical_grad_norm": now.recent.norm, "norm_growth": growth}
    numbers["update_size"] = now.update_size or None
    numbers["scheduled_lr"] = own.ceiling.scheduled if own.ceiling.scales else None
    numbers["optimizer"] = seen.optimizer or None
    return {name: value for name, value in numbers.items() if value is not None}


def explain(finding: Finding, kind: Step, seen: Observation, run: RunState) -> tuple[str, str]:
    """The reason of a decision, and a clause that says what was seen."""
    own = run.optimizers[seen.optimizer]
    now, incident = own.predictor.assessment, run.incident
    match finding:
        case Finding.RISK_RISING | Finding.RISK_HIGH | Finding.RISK_LASTING:
            return "rising_risk", _risk(now)
        case Finding.SPIKE if kind is Step.NORMAL:
            return "tightened_clip", _step(kind, seen, own)
        case Finding.SPIKE:
            return finding.value, _step(Step.SPIKE, seen, own)
        case Finding.TOO_FAST:
            return finding.value, _too_fast(now, run.rematch)
        case Finding.NOT_LEARNING:
            ends = f"from {number(now.untrained)} to {number(now.recent.loss)}"
            return finding.value, f"the run has not learnt: the loss went {ends}"
        case Finding.DAMAGED | Finding.CHECK_DUE if incident is not None and not own.streak.steps:
            moved = f"the loss rose from {number(now.best.loss)} to {number(now.recent.loss)}"
            lasted = f"{moved} and had not healed in {seen.step - incident.since} steps"
            proof = (
                "; older weights did better on the same data"
                if finding is Finding.DAMAGED and incident.damage
                else ""
            )
            return "loss_jump" if incident.sudden else "loss_drift", lasted + proof
        case Finding.NAN_LOSS if seen.grad_norm == 0:
            return (
                "no_targets",
                f"{_loss(seen)} with a zero gradient, as with masked labels or a saturated loss",
            )
        case Finding.NAN_LOSS:
            return finding.value, f"{_loss(seen)}, but the gradients were finite"
    return STEP_REASONS.get(kind, finding.value), _step(kind, seen, own)


def cut(ceiling: Ceiling) -> str:
    if not ceiling.scheduled:
        return "lowered the learning rate"
    return f"capped the learning rate at {ceiling.rate:.3g} (scheduled {ceiling.scheduled:.3g})"


def remedies(tried: dict[str, int]) -> list[str]:
    used = {REMEDIES[action]: times for action, times in tried.items() if action in REMEDIES}
    return [f"{what} {'once' if times == 1 else f'{times} times'}" for what, times in used.items()]


def _loss(seen: Observation) -> str:
    return f"the loss was {number(seen.loss or 0.0)}"


def _step(kind: Step, seen: Observation, own: OptimizerState) -> str:
    now, steps = own.predictor.assessment, own.streak.steps
    norm = f"the gradient norm was {number(seen.grad_norm or 0.0)}"
    streak = f", the last of {steps} bad steps in a row" if steps > 1 else ""
    match kind:
        case Step.CORRUPT:
            return "the weights or the optimizer state held a non-finite value"
        case Step.LEAP:
            growth = (seen.weight_norm or 0.0) / own.predictor.weight_norm[0]
            return f"the weights grew {number(growth)}x at once"
        case Step.FIRST_SPIKE:
            first = f"a first gradient norm of {number(own.predictor.norms[0])}"
            return f"{first}, against a usual {number(now.recent.norm)}, spoiled the moments"
        case Step.NON_FINITE | Step.OVERFLOW:
            return (norm if math.isfinite(seen.loss or 0.0) else _loss(seen)) + streak
        case Step.WILD | Step.OUTLIER if seen.loss is not None:
            return f"{_loss(seen)} against a usual {number(now.best.loss)}{streak}"
    return f"{norm} against a usual {number(now.recent.norm)}{streak}"


def _too_fast(now: Assessment, rematch: bool) -> str:
    if rematch:
        return "the cut has clearly helped, so the rate may still be too high"
    if now.risk >= WARN_RISK:
        return _risk(now)
    loss = f"the loss stood at {number(now.recent.loss)}, from {number(now.untrained)} at first"
    weights = f"the weights had grown {now.recent.growth:.1f}x"
    return f"{loss}; {weights}, and the update size was {number(100 * now.update_size)}%"


def _risk(now: Assessment) -> str:
    terms = risk.terms(now.signals)
    risen = sorted((name for name in terms if terms[name] > 0), key=lambda name: -terms[name])
    clauses = list(dict.fromkeys(SIGNALS[name] for name in risen))[:SIGNALS_NAMED]
    return f"{', and '.join(clauses)} (risk {now.risk:.2f})"
