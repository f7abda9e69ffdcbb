"""The chance that a run, left alone, visibly fails soon: a logistic model over scale-free signals.

`python -m benchmarks.fit_risk` writes the weights. Each signal is zero in a calm run.
"""

import json
import math
from collections.abc import Mapping
from importlib.resources import files

from autoguard import thresholds as t
from autoguard.predict.assessment import Assessment
from autoguard.predict.stats import decades, median, trend

# One set for training, and one for logs, which do not hold the update size.
WEIGHTS: dict[str, dict[str, float]] = json.loads(
    files("autoguard.predict").joinpath("risk_weights.json").read_text()
)
STEEP_RISE, SLIGHT_RISE = 0.3, 0.04  # climbs: a doubling, and a tenth more
SMALL_UPDATE = 0.01  # an update size that says nothing against the rate


def measure(
    now: Assessment, update_size: float, span: float, losses: list[float], norms: list[float]
) -> dict[str, float]:
    """`losses` and `norms` hold two windows. `update_size` is zero where it is not known."""
    stall = min(1 + trend(losses), 1.0)  # 0 while the loss clearly falls, and 1 once it does not
    return _of_the_rate(now, update_size, stall) | _of_the_norm(now, span, stall, norms)


def _of_the_rate(now: Assessment, update_size: float, stall: float) -> dict[str, float]:
    """These count only while the rate climbs past all that the run has met."""
    rising, steep = (min(now.climb / rise, 1.0) for rise in (SLIGHT_RISE, STEEP_RISE))
    past_steady = decades(now.past_steady, 1.0) / math.log10(t.RATE_RISE)
    signals = {
        "rate_climb": steep,
        "untried_rate": steep * min(past_steady, 1.0),
        "stall": rising * stall,
    }
    if update_size:
        size = min(decades(update_size, SMALL_UPDATE), decades(t.FAST_UPDATE, SMALL_UPDATE))
        signals["rising_updates"] = rising * size
    return signals


def _of_the_norm(
    now: Assessment, span: float, stall: float, norms: list[float]
) -> dict[str, float]:
    recent, best = now.recent, now.best
    # The lower window, as the norm of new data soon falls again.
    lasting = min(recent.norm, median(norms[: -t.WINDOW] or [recent.norm]))
    growth = decades(lasting, t.NORM_WANDER * best.norm) * stall
    if abs(recent.loss) < t.NEAR_ZERO * span:
        growth = 0.0
    explained = decades(abs(recent.loss), abs(best.loss))
    most, runaway = (math.log10(size / t.NORM_WANDER) for size in (t.NORM_RISE, t.NORM_RUNAWAY))
    spread = decades(recent.high_norm * best.norm, recent.norm * best.high_norm)
    return {
        "norm_trend": max(trend(norms), 0.0),
        "norm_spread": min(spread, 1.0),
        "norm_growth": min(max(growth - explained / 2, 0.0), most),
        "norm_runaway": max(growth - explained - runaway, 0.0),
        "loss_variance": min(decades(recent.noise, best.noise), 1.0),
    }


def terms(signals: Mapping[str, float]) -> dict[str, float]:
    """What each signal adds to the log-odds."""
    weights = _weights(signals)
    return {name: weights.get(name, 0.0) * value for name, value in signals.items()}


def estimate(signals: Mapping[str, float], caution: float) -> float:
    odds = _weights(signals)["bias"] + sum(terms(signals).values()) / caution
    return 1 / (1 + math.exp(-odds))


def _weights(signals: Mapping[str, float]) -> dict[str, float]:
    return WEIGHTS["training" if "rising_updates" in signals else "logs"]
