"""The evidence of a decision, in numbers and in words."""

import math
from typing import Any

from autoguard.decide.state import Channel
from autoguard.predict.findings import Finding
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor
from autoguard.record.text import number

REMEDIES = {
    "skip": "skipped a step",
    "clip": "clipped a step",
    "tighten_clip": "tightened the clip norm",
    "lower_lr": "cut the learning rate",
    "rollback": "rolled back",
    "rebaseline": "accepted a new level of the loss",
}


def evidence(seen: Observation, predictor: Predictor) -> dict[str, Any]:
    base = predictor.baseline
    numbers = {"loss": seen.loss, "grad_norm": seen.grad_norm, "risk": predictor.risk}
    if base.losses:
        numbers |= {"typical_loss": base.recent.loss, "best_loss": base.best.loss}
    if base.norms:
        numbers |= {"typical_grad_norm": base.recent.norm, "norm_growth": predictor.norm_growth}
    numbers["update_size"] = predictor.heat.size or None
    numbers["optimizer"] = seen.channel or None
    return {name: value for name, value in numbers.items() if value is not None}


def describe(finding: Finding, seen: Observation, predictor: Predictor) -> str:
    base, loss, norm = predictor.baseline, seen.loss or 0.0, seen.grad_norm or 0.0
    steps = predictor.streak.count(None) if finding is Finding.NON_FINITE else len(predictor.streak)
    streak = f" for {steps} steps" if steps > 1 else ""
    match finding:
        case Finding.NON_FINITE if not math.isfinite(loss):
            return f"the loss was {number(loss)}{streak}"
        case Finding.NON_FINITE | Finding.OVERFLOW:
            return f"the gradient norm was {number(norm)}{streak}"
        case Finding.EMPTY:
            return "the loss was NaN with a zero gradient, as when every label is masked"
        case Finding.CORRUPT:
            return "the weights or the optimizer state held a non-finite value"
        case Finding.FREAK:
            freak = f"a first gradient norm of {number(max(base.norms))}"
            return f"{freak}, against a usual {number(base.recent.norm)}, spoiled the moments"
        case Finding.LEAP:
            return (
                f"the weights grew {number((seen.weight_norm or 0.0) / base.weight_norm)}x at once"
            )
        case Finding.WILD | Finding.JUMP:
            high = f", and high{streak}," if streak else ""
            return f"the loss was {number(loss)}{high} against a usual {number(base.best.loss)}"
        case Finding.SPIKE:
            return (
                f"the gradient norm was {number(norm)} against a usual {number(base.recent.norm)}"
            )
        case Finding.OVERHEATED:
            since = f"updates had been too large for the weights since step {predictor.heat.since}"
            return f"{since}, and the loss had stopped falling at {number(base.recent.loss)}"
        case Finding.DRIFT:
            drift = f"the loss drifted from {number(base.best.loss)} to {number(base.recent.loss)}"
            rose = f" while the gradient norm rose {predictor.norm_growth:.2g}x"
            return drift + rose if predictor.norm_growth > 2 else drift
        case Finding.RUNAWAY:
            return f"the gradient norm rose {number(predictor.norm_growth)}x"
    return describe_risk(predictor)


def describe_risk(predictor: Predictor) -> str:
    recent, best = predictor.baseline.recent, predictor.baseline.best
    growth = max(predictor.norm_growth, recent.high_norm / (best.high_norm or math.inf))
    spread = recent.noise / (best.noise or math.inf)
    words = {
        "norm_trend": f"the gradient norm rose {number(growth)}x",
        "loss_variance": f"the loss variance rose {number(spread * spread)}x",
        "loss_rise": f"the loss rose from {number(best.loss)} to {number(recent.loss)}",
        "update_size": f"each update moved the weights by {predictor.heat.size:.0%}",
        "overflows": f"{predictor.overflows:.0%} of steps overflowed",
    }
    signals = predictor.signals
    if len(predictor.streak) > 1:
        high = f"the loss has been far above its usual {number(best.loss)}"
        return f"{high} for {len(predictor.streak)} steps (risk {predictor.risk:.2f})"
    strongest = sorted((name for name in signals if signals[name]), key=lambda n: -signals[n])
    text = " and ".join(words[name] for name in strongest[:2]) or "the last steps were suspect"
    return f"{text} (risk {predictor.risk:.2f})"


def describe_cut(channel: Channel) -> str:
    ceiling = channel.ceiling
    if not ceiling.scheduled:
        return "lowered the learning rate"
    return f"capped the learning rate at {ceiling.rate:.3g} (scheduled {ceiling.scheduled:.3g})"


def remedies(tried: dict[str, int]) -> list[str]:
    used = {REMEDIES[action]: times for action, times in tried.items() if action in REMEDIES}
    return [f"{what} {'once' if times == 1 else f'{times} times'}" for what, times in used.items()]
