"""Order statistics of short windows. One outlier cannot move them, and they have no scale."""

from collections.abc import Sequence
from operator import sub

# For normal noise, the median of |a - b| in standard deviations.
JUMP_IN_SIGMAS = 0.954


def median(values: Sequence[float]) -> float:
    """Zero if there are none."""
    ordered = sorted(values) or [0.0]
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def noise(values: Sequence[float]) -> float:
    """The standard deviation from step-to-step jumps, which a trend or a shift hardly affects."""
    jumps = list(map(abs, map(sub, values[1:], values)))
    return median(jumps) / JUMP_IN_SIGMAS
