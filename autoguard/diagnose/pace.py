"""Checks of the learning rate's course, and of what it does to the run. No torch."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from autoguard import thresholds as t
from autoguard.diagnose.diagnosis import Fault
from autoguard.predict import stats
from autoguard.predict.observation import Observation
from autoguard.record.verdict import ZERO_RATE

FAST_BLOCKS = 8  # in a row; a healthy run's first few may move further
BUMP = 6.0  # batch noises, which no two batches in a row reach by chance


class PaceCheck:
    """Finds a rate that stays at zero, one that is far too high, and a start that does harm.

    Attributes:
        first_losses: Set it to a list to have the start of an optimizer with no state judged.
    """

    def __init__(self) -> None:
        self.first_losses: list[float] | None = None
        self._peak = 0.0
        self._at_zero = 0
        self._fast: Counter[int] = Counter()

    def note(self, seen: Observation, places: Sequence[dict[str, Any]]) -> Iterator[Fault]:
        """`places` are those of the parameter groups, for a step that has their moves."""
        rate = max(seen.rates, default=0.0)
        self._peak = max(self._peak, rate)
        # A warm-up may begin at zero, and a cycle may touch it. Some optimizers have no rate.
        idle = 0 <= rate <= ZERO_RATE * self._peak and (self._peak or seen.has_scheduler)
        self._at_zero = self._at_zero + 1 if idle else 0
        if self._at_zero == t.HISTORY and seen.remaining > t.HISTORY:
            details = {"since": seen.step + 1 - t.HISTORY, "peak": self._peak}
            yield Fault("zero_lr", details=details)
        for group, (move, place) in enumerate(zip(seen.relative_updates, places, strict=False)):
            self._fast[group] = self._fast[group] + 1 if move > t.FAR else 0
            if self._fast[group] == FAST_BLOCKS:
                details = {**place, "move": move, "steps": t.BLOCK, "lr": seen.rates[group]}
                yield Fault("too_fast", details=details)
        if self.first_losses is not None and seen.is_finite and not seen.optimizer:
            self.first_losses.append(seen.loss or 0.0)
            if len(self.first_losses) == 2 * t.BLOCK:
                losses, self.first_losses = self.first_losses, None
                yield from _knocked_back(losses)


def _knocked_back(losses: list[float]) -> Iterator[Fault]:
    """A trained model's loss leaps and heals. An untrained one's falls by more than it leaps."""
    first, early, late = losses[0], losses[1 : t.BLOCK], losses[t.BLOCK :]
    peak, level = max(map(min, pairwise(early))), stats.median(late)
    least = max(BUMP * stats.noise(late), t.NOISES * abs(first - level))
    at_once = losses[1] - first > least / 2  # a loss that climbs by itself takes longer
    if at_once and least < peak - first < t.OUTLIER * abs(first):  # beyond that, it is the rate
        yield Fault("fresh_optimizer", details={"from": first, "to": peak})
