"""The chance that a run, left alone, visibly fails soon: a logistic model over scale-free signals.

`python -m benchmarks.fit_risk` writes the weights. Each signal is zero in a calm run.
"""

import json
import math
from collections.abc import Mapping
from importlib.resources import files

from autoguard import thresholds as t
from autoguard.predict.progress import Progress
from autoguard.predict.recent import Recent
from autoguard.predict.stats import decades, trend

WEIGHTS: dict[str, float] = json.loads(
    files("autoguard.predict").joinpath("risk_weights.json").read_text()
)


def measure(recent: Recent, progress: Progress, rate: float) -> dict[str, float]:
    """The norm, the noise and the rate in decades over their lows, once the loss has stalled."""
    blocks = progress.blocks
    if len(blocks) < 2:
        return {}
    stall = min(1 + trend(recent.losses[-2 * t.BLOCK :]), 1.0)  # 0 while the loss clearly falls
    norm = min(decades(recent.norm, min(block.norm for block in blocks)), 1.0)
    noise = min(decades(recent.noise, min(block.noise for block in blocks[1:])), 1.0)
    climb = min(decades(rate, max(block.rate for block in blocks[: len(blocks) * 3 // 4])), 1.0)
    return {"norm_trend": stall * norm, "loss_variance": stall * noise, "rate_climb": stall * climb}


def terms(signals: Mapping[str, float]) -> dict[str, float]:
    """What each signal adds to the log-odds."""
    return {name: WEIGHTS[name] * value for name, value in signals.items()}


def estimate(signals: Mapping[str, float], caution: float) -> float:
    odds = WEIGHTS["bias"] + sum(terms(signals).values()) / caution
    return 1 / (1 + math.exp(-odds)) if signals else 0.0
