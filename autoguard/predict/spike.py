"""The risk's fast signals: a gradient norm that jumps, and a loss that has just begun to swing."""

import math
from typing import NamedTuple

from autoguard import thresholds as t

SIGNALS = ("norm_jump", "variance_jump", "overshoot")


class Spike(NamedTuple):
    """Attributes:
    norm: The gradient norm, in times the largest usual one.
    noise: The loss's change from step to step of late, in times its usual change.
    overshoot: As `Recent.overshoot` gives it.
    """

    norm: float
    noise: float
    overshoot: float

    @property
    def signals(self) -> list[float]:
        """Each lies between 0 and 1."""
        return [
            _place(self.norm, t.LEAST_SPIKE, t.FULL_SPIKE),
            _place(self.noise, 1.0, t.FULL_NOISE_JUMP),
            _place(self.overshoot, t.OVERSHOOT, t.OVERSHOOT**2),
        ]


def _place(value: float, low: float, high: float) -> float:
    """On a logarithmic scale from `low` to `high`."""
    return math.log(min(max(value, low), high) / low) / math.log(high / low)
