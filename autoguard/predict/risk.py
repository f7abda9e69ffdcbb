"""The chance that a run, left alone, visibly fails soon: a logistic model over scale-free signals.

`python -m benchmarks.fit_risk` writes the weights. Each signal is zero in a calm run.
"""

import json
import math
from collections.abc import Mapping, Sequence
from importlib.resources import files

from autoguard import thresholds as t
from autoguard.predict.assessment import Level
from autoguard.predict.stats import decades, median, trend

# One set for training, and one for logs, which do not hold the update size.
WEIGHTS: dict[str, dict[str, float]] = json.loads(
    files("autoguard.predict").joinpath("risk_weights.json").read_text()
)
STEEP_RISE, SLIGHT_RISE = 0.15, 0.02  # decades a window: a doubling in two windows, and in 15


def measure(
    recent: Level,
    best: Level,
    top_rate: float,
    span: float,
    losses: Sequence[float],
    norms: Sequence[float],
    earlier_rate: float,
) -> dict[str, float]:
    """`losses` and `norms` hold two windows, and `earlier_rate` is from between them."""
    # 0 while the loss clearly falls, and 1 when it is level. A negative loss may rise as it learns.
    stall = min(1 + trend(losses), 2.0 if recent.loss >= 0 else 1.0)
    rate_rise = decades(recent.rate, earlier_rate)
    # The lower window, as the norm of new data soon falls again.
    lasting = min(recent.norm, median(norms[: -t.WINDOW] or [recent.norm]))
    growth = decades(lasting, t.NORM_WANDER * best.norm) * min(stall, 1.0)
    if abs(recent.loss) < 2 * t.DAMAGE * span:
        growth = 0.0  # near a loss of zero, healthy norms swing over decades
    explained = decades(abs(recent.loss), abs(best.loss))
    most = math.log10(t.NORM_RUNAWAY / t.NORM_WANDER)
    signals = {
        "stall": stall * min(rate_rise / STEEP_RISE, 1.0),
        "norm_trend": max(trend(norms), 0.0),
        "norm_spread": min(
            decades(recent.high_norm * best.norm, recent.norm * best.high_norm), 1.0
        ),
        "norm_growth": min(max(growth - explained / 2, 0.0), most),
        "norm_runaway": max(growth - explained - most, 0.0),
        "loss_variance": min(decades(recent.noise, best.noise), 1.0),
    }
    if recent.mobility:
        size = min(decades(recent.mobility * recent.rate, t.SOUND_UPDATE / 2), 2.0)
        rising = min(rate_rise / SLIGHT_RISE, 1.0) if recent.rate >= top_rate else 0.0
        signals["rising_updates"] = rising * size
    return signals


def terms(signals: Mapping[str, float]) -> dict[str, float]:
    """What each signal adds to the log-odds."""
    weights = _weights(signals)
    return {name: weights.get(name, 0.0) * value for name, value in signals.items()}


def estimate(signals: Mapping[str, float], caution: float) -> float:
    odds = _weights(signals)["bias"] + sum(terms(signals).values()) / caution
    return 1 / (1 + math.exp(-odds))


def _weights(signals: Mapping[str, float]) -> dict[str, float]:
    return WEIGHTS["training" if "rising_updates" in signals else "logs"]
