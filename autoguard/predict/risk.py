"""The chance that a run, left alone, visibly fails soon."""

import math
from collections.abc import Mapping

WEIGHTS = {"norm_growth": 3.0, "loss_variance": 1.0, "update_size": 3.0}
BIAS = -5.0


def estimate(signals: Mapping[str, float], caution: float) -> tuple[float, dict[str, float]]:
    terms = {name: WEIGHTS[name] * value for name, value in signals.items()}
    odds = BIAS + sum(terms.values()) / caution
    return 1 / (1 + math.exp(-odds)), terms
