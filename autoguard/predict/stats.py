"""Order statistics of short windows. One outlier cannot move them, and they have no scale."""

import math
from bisect import bisect_left, bisect_right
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


def trend(values: Sequence[float]) -> float:
    """The Mann-Whitney test of the newer half against the older, from -1 (all lower) to 1."""
    half = len(values) // 2
    older, newer = sorted(values[:half]), values[half:]
    below = sum([bisect_left(older, value) + bisect_right(older, value) for value in newer])
    return below / (half * len(newer)) - 1 if half else 0.0


def decades(value: float, base: float) -> float:
    """How many powers of ten `value` lies above `base`; zero if it does not."""
    return math.log10(value / base) if value > base > 0 else 0.0
