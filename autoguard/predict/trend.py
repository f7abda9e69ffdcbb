"""How the run looks now beside its own past: the last two thirds of it, whatever its length."""

from collections.abc import Sequence
from typing import NamedTuple

from autoguard import thresholds as t


class Bucket(NamedTuple):
    """The means of some blocks. The older the run, the longer they are, so a few cover its past.

    Attributes:
        start: The updates before it, since the baseline began.
        end: The same, at its end.
    """

    start: int
    end: int
    loss: float
    noise: float
    norm: float
    rate: float
    relative_update: float


class Trend(NamedTuple):
    """Each rise is a factor, and at least 1.

    Attributes:
        norm: Of the gradient norm, over its lowest.
        noise: Of the loss's standard deviation, over its lowest.
        update: Of the weights' move or of the rate, over its highest: a pace that never worked.
        setback: How far the loss is above its lowest, in batch noises. Negative while it falls.
        gain: How far that lowest is below the untrained loss, in the same unit.
        steps: Since the norm and the noise were lowest.
    """

    norm: float
    noise: float
    update: float
    setback: float
    gain: float
    steps: int


def extended(buckets: Sequence[Bucket], block: Bucket) -> list[Bucket]:
    kept = [bucket for bucket in buckets if bucket.end * t.PAST > block.end]
    if not kept or kept[-1].end >= max(
        t.BUCKET_GROWTH * kept[-1].start, kept[-1].start + 2 * t.BLOCK
    ):
        return [*kept, block]
    last = kept.pop()
    share = (block.end - last.end) / (block.end - last.start)
    means = (old + share * (new - old) for old, new in zip(last[2:], block[2:], strict=True))
    return [*kept, Bucket(last.start, block.end, *means)]


def measure(buckets: Sequence[Bucket], now: Bucket, first: float) -> Trend | None:
    """None while the run has no past. `first` is the untrained loss."""
    if not (past := [bucket for bucket in buckets[:-1] if bucket.end <= now.start]):
        return None
    _, ends, losses, noises, norms, rates, updates = zip(*past, strict=True)
    loss, noise, norm = min(losses), min(noises), min(norms)
    if not noise > 0:
        return None
    return Trend(
        norm=_rise(now.norm, norm),
        noise=_rise(now.noise, noise),
        update=max(_rise(now.relative_update, max(updates)), _rise(now.rate, max(rates))),
        setback=(now.loss - loss) / noise,
        gain=(first - loss) / noise,
        steps=now.end - min(ends[noises.index(noise)], ends[norms.index(norm)]),
    )


def _rise(value: float, base: float) -> float:
    return value / base if value > base > 0 else 1.0
