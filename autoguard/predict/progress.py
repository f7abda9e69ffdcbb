"""The run block by block, in bounded memory: its best level, and what it has won of late."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autoguard import thresholds as t
from autoguard.predict.setback import allowed_rise
from autoguard.predict.trend import Bucket, extended


class Block(NamedTuple):
    """A stretch of updates.

    Attributes:
        age: The updates up to its end.
        loss: The median.
        noise: The loss's standard deviation.
        norm: The median gradient norm.
        rates: The mean effective rate of each group.
        relative_updates: How far each group's weights moved, as a share of their first size.
            Empty where that is not known.
    """

    age: int
    loss: float
    noise: float
    norm: float
    rates: Sequence[float]
    relative_updates: Sequence[float]

    @property
    def rate(self) -> float:
        return max(self.rates, default=0.0)

    @property
    def update_per_lr(self) -> list[float]:
        return per_rate(self.relative_updates, self.rates)

    @property
    def relative_update(self) -> float:
        return max(self.relative_updates, default=0.0)


@dataclass(slots=True)
class Progress:
    """Attributes:
    blocks: The last ones.
    best: The newest that was as low as any since the baseline began.
    lows: The lowest loss since then, at ages that grow geometrically, and the highest rate.
    history_buckets: The past since then, for the risk.
    since: The age at which it began.
    proven_rate: The highest rate at which the loss has been at its best.
    drift_without_progress: How far the weights have moved of late, with no clear gain.
    mark: The loss at the last clear gain.
    """

    blocks: list[Block] = field(default_factory=list)
    best: Block | None = None
    lows: list[tuple[int, float, float]] = field(default_factory=list)
    history_buckets: list[Bucket] = field(default_factory=list)
    since: int = 0
    proven_rate: float = 0.0
    drift_without_progress: float = 0.0
    mark: float | None = None

    def add(self, block: Block) -> None:
        self.blocks = [*self.blocks[-t.HORIZON // t.BLOCK :], block]
        if block.age - self.since < t.FEW:  # most of it is from before the baseline
            return
        age, means = block.age - self.since, (block.loss, block.noise, block.norm, block.rate)
        if block.age > 2 * t.BLOCK:  # an untrained model does alike on all batches, so it is quiet
            self.history_buckets = extended(
                self.history_buckets, Bucket(age - t.BLOCK, age, *means, block.relative_update)
            )
        _, low, rate = self.lows[-1] if self.lows else (0, block.loss, 0.0)
        if block.loss <= low + block.noise / t.NOISES:
            self.best, self.proven_rate = block, max(self.proven_rate, block.rate)
        crowded = len(self.lows) > 1 and self.lows[-1][0] < t.BUCKET_GROWTH * self.lows[-2][0]
        entry = age, min(low, block.loss), max(rate, block.rate)
        self.lows = [*(self.lows[:-1] if crowded else self.lows), entry]

    def note_drift(self, first: float, slowdown: float) -> None:
        """Of the last block, unless its rate has long worked. `first` is the untrained loss.

        Without the clip, the weights would have moved `slowdown` times as far.
        """
        block, mark = self.blocks[-1], first if self.mark is None else self.mark
        has_worked = block.age > 2 * t.HISTORY and self._has_had(block.rate)
        if has_worked or block.loss < mark - block.noise / t.NOISES:
            self.drift_without_progress, self.mark = 0.0, block.loss
        else:
            self.drift_without_progress = (
                t.FADE * self.drift_without_progress
                + slowdown * block.relative_update * self.left(block.loss, first)
            )

    def has_collapsed(self, update_per_lr: Sequence[float], first: float) -> bool:
        """A young run's weights have all but stopped, at a high rate and with much loss left."""
        block = self.blocks[-1]
        if self.since or not (self.blocks[1:] and self.lows and block.age <= t.WAIT):
            return False
        # A skip or a rollback at a block's end can leave its move unmeasured, which reads as zero.
        paces = [max(each.update_per_lr, default=0.0) for each in self.blocks[-2:]]
        stopped = all(0 < pace < t.DEAD * max(update_per_lr, default=0.0) for pace in paces)
        return stopped and block.loss > t.CUT * first > 0 and 2 * block.rate > self.lows[-1][2]

    def left(self, loss: float, first: float) -> float:
        """The share of the first loss. The smaller it is, the further weights may move."""
        return min(max(loss / first, t.CUT), 1.0) if first > 0 and not self.since else t.CUT

    def begin_anew(self, age: int) -> None:
        self.best, self.lows, self.history_buckets = None, [], []
        self.since, self.drift_without_progress, self.mark = age, 0.0, math.inf

    def margin(self, first: float) -> float:
        """By how much a loss must be above the best to matter. `first` is the untrained one."""
        assert self.best is not None
        earlier = self._at_half_age()
        before = earlier[1] if earlier else self.lows[0][1] if self.since else first
        return allowed_rise(self.best.noise, recent_gain=before - self.best.loss)

    @property
    def is_steady(self) -> bool:
        """The run is at its best, at a rate that it had already had when it was half as old."""
        best = self.best
        return bool(
            best
            and best.age >= t.HISTORY
            and self._has_had(best.rate)
            and self.drift_without_progress < t.FAR / 2
        )

    @property
    def worked_rate(self) -> float:
        """That of the best block, unless it is the bottom of a decay."""
        return max(self.best.rate, t.CUT * self.proven_rate) if self.best else 0.0

    def copy(self) -> "Progress":
        return replace(self)  # its lists are replaced, and never changed

    def _has_had(self, rate: float) -> bool:
        earlier = self._at_half_age()
        return earlier is not None and rate <= t.LR_RISE * earlier[2]

    def _at_half_age(self) -> tuple[int, float, float] | None:
        half = ((self.best.age if self.best else 0) - self.since) / 2
        return next((entry for entry in reversed(self.lows) if entry[0] <= half), None)


def per_rate(updates: Sequence[float], rates: Sequence[float]) -> list[float]:
    return [size / rate if rate > 0 else 0.0 for size, rate in zip(updates, rates, strict=False)]
