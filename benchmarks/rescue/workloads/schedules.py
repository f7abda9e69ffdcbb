"""Learning-rate schedules."""

import math
from dataclasses import dataclass

# Ending on a low rate keeps the noise of the final loss well under the score thresholds.
FLOOR = 0.02


def _cosine(progress: float) -> float:
    return FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * progress)) / 2


# Each maps progress, which is 0 after the warm-up and 1 at the end, to a multiple of the rate.
SHAPES = {
    "flat": lambda progress: 1.0,
    "cosine": _cosine,
    "restarts": lambda progress: _cosine(progress % 1),
    "linear": lambda progress: max(0.0, 1 - progress),
    "unclamped_linear": lambda progress: 1 - progress,
    "stairs": lambda progress: 0.2 ** ((progress >= 0.5) + (progress >= 0.8)),
    "late_decay": lambda progress: min(1.0, 5 * (1 - progress)),
}


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up over `warm_up` steps, and then a shape that ends at step `end`."""

    shape: str
    end: int
    warm_up: int = 0

    def factor(self, step: int) -> float:
        if step < self.warm_up:
            return (step + 1) / self.warm_up
        return SHAPES[self.shape]((step - self.warm_up) / (self.end - self.warm_up))
