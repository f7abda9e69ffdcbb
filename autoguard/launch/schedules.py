"""How many steps a script has left, as far as its schedulers tell."""

import math
import weakref
from typing import Any

LENGTHS = ("total_steps", "T_max", "total_iters")  # of OneCycleLR, CosineAnnealingLR, LinearLR...
OF_TRANSFORMERS = "num_training_steps"  # a keyword of the function in its LambdaLR


class Schedules:
    """The schedulers of one optimizer."""

    def __init__(self) -> None:
        # For each, its count when the optimizer first stepped.
        self._first_counts: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()

    def add(self, scheduler: Any) -> None:
        self._first_counts[scheduler] = None

    def steps_left(self, steps_made: int) -> float:
        """At the least. Infinity if that is not known. A scheduler may count epochs, or steps."""
        left, ticks = 0, 1
        for scheduler, first in list(self._first_counts.items()):
            count = scheduler.last_epoch
            self._first_counts[scheduler] = first = count if first is None else first
            left, ticks = max(left, _length(scheduler) - count), max(ticks, count - first + 1)
        return (left - 1) * (steps_made + 1) / ticks if left > 0 else math.inf


def _length(scheduler: Any) -> int:
    lengths = [getattr(scheduler, name, None) for name in LENGTHS]
    for function in getattr(scheduler, "lr_lambdas", ()):
        lengths.append(getattr(function, "keywords", {}).get(OF_TRANSFORMERS))
    return max((length for length in lengths if isinstance(length, int)), default=0)
