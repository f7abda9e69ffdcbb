"""Order statistics of short windows. One outlier cannot move them, and they have no scale."""

import math
from collections.abc import Sequence
from functools import cache
from operator import sub

# The chance that noise alone passes one test. Each runs thousands of times, and none acts alone.
FALSE_ALARM = 1e-3
# For normal noise, the 80% point of |a - b| in standard deviations.
JUMP_QUANTILE, JUMP_IN_SIGMAS = 0.8, 1.812
MEDIAN_ERROR = math.sqrt(math.pi / 2)  # a median's standard error, over a mean's


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(share * (len(values) - 1) + 0.5)]


def median(values: Sequence[float]) -> float:
    ordered = sorted(values)
    return ordered[(len(ordered) - 1) // 2] / 2 + ordered[len(ordered) // 2] / 2


def noise(values: Sequence[float]) -> float:
    """The standard deviation from step-to-step jumps, which a trend or a shift hardly affects."""
    jumps = list(map(abs, map(sub, values[1:], values)))
    return quantile(jumps, JUMP_QUANTILE) / JUMP_IN_SIGMAS if jumps else 0.0


@cache
def level_margin(count: int) -> float:
    """By how many standard deviations the medians of two such windows may differ by chance."""
    from scipy.special import stdtrit

    return float(stdtrit(2 * count - 2, 1 - FALSE_ALARM)) * MEDIAN_ERROR * math.sqrt(2 / count)


@cache
def spread_margin(count: int) -> float:
    """By what factor the standard deviations of two such windows may differ by chance."""
    from scipy.special import fdtri

    return math.sqrt(fdtri(count - 1, count - 1, 1 - FALSE_ALARM))


def decades(value: float, base: float) -> float:
    """How many powers of ten `value` lies above `base`; zero if it does not."""
    return math.log10(value / base) if value > base > 0 else 0.0
