"""The level of a run's logged loss, and whether one level is worse than another."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import median, median_low, quantiles

from autoguard.predict.setback import allowed_rise
from autoguard.record.text import number
from autoguard.record.types import Metrics

LEVEL_ROWS = 20  # logged steps whose median is the level of the loss, whatever single batches do
DEAD_ROWS = 3  # last logged losses; one or two that are not finite may be bad batches
OPENING_ROWS = 3  # first logged losses; their median is where the run began
MEDIAN_OF_QUARTILE = 0.586  # for normal noise, the median change as a share of the upper quartile
RUN_SETBACK = 0.2  # of the loss's scale; the lowest of many levels is a lucky one, so this is wide


class LossCurve:
    def __init__(self, rows: Sequence[Metrics]) -> None:
        self._steps = [row.step for row in rows if row.loss is not None]
        known = (row.loss for row in rows if row.loss is not None)
        self._losses = [loss if math.isfinite(loss) else math.inf for loss in known]

    def __len__(self) -> int:
        return len(self._losses)

    @cached_property
    def noise(self) -> float:
        """The usual change from one row to the next.

        Where batches are of two kinds, most changes stay within one, and yet a median can leap the
        gap. The upper quartile shows that gap, in both halves of a run; a blow-up fills only one.
        """
        steps = (abs(after - before) for before, after in pairwise(self._losses))
        changes = list(filter(math.isfinite, steps)) or [0.0]
        if len(changes) < 2 * LEVEL_ROWS:
            return median(changes)
        halves = changes[: len(changes) // 2], changes[len(changes) // 2 :]
        quartile = min(quantiles(half, n=4)[-1] for half in halves)
        return max(median(changes), MEDIAN_OF_QUARTILE * quartile)

    @property
    def is_dead(self) -> bool:
        return bool(self) and math.inf in (min(self._losses[-DEAD_ROWS:]), self.end)

    @property
    def start(self) -> float:
        """The first loss, or the first level if that is no more than its noise above it."""
        first = next(filter(math.isfinite, self._losses), math.inf)
        return max(first, min(median_low(self._losses[:LEVEL_ROWS]), first + self.noise))

    @property
    def end(self) -> float:
        return median_low(self._losses[-LEVEL_ROWS:])

    def level(self, after: int, until: int) -> float | None:
        """The level at the end of these steps, if a loss was logged in them."""
        losses = self._between(after, until)[-LEVEL_ROWS:]
        return median_low(losses) if losses else None

    def levels(self, after: int, until: int | None = None) -> list[float]:
        """The successive levels over these steps. The last one ends where they do."""
        losses = self._between(after, until)
        ends = range(len(losses), LEVEL_ROWS - 1, -LEVEL_ROWS)[::-1] or [len(losses)]
        return [median_low(losses[max(end - LEVEL_ROWS, 0) : end]) for end in ends if end]

    def is_worse(self, now: float, then: float, share: float) -> bool:
        """Whether the loss rose by more than its noise, and by more than `share` of its scale."""
        if not math.isfinite(now):
            return True
        # Near zero the loss is no scale for itself, but what the run had gained is one.
        gain = median_low(self._losses[:LEVEL_ROWS]) - then
        scale = max(abs(then), gain / 2 if math.isfinite(gain) else 0)
        return now - then > allowed_rise(self.noise, least=share * scale)

    def high_since(self, loss: float) -> int:
        """The step that best divides earlier losses below this from the last ones above it."""
        surplus = list(accumulate(1 if each > loss else -1 for each in reversed(self._losses)))
        return self._steps[-1 - surplus.index(max(surplus))]

    def setback(self, after: int) -> str:
        """Says how the loss ended above its best level since this step, if it did."""
        end = self.levels(after)[-1:]
        above = self.above(end[0], after) if end else ""
        if not above:
            return ""
        is_level = math.isclose(end[0], median_low(self._losses[-DEAD_ROWS:]), rel_tol=0.01)
        how = "" if is_level else f" (the median of its last {LEVEL_ROWS} logged values)"
        return f"the loss ended at {number(end[0])}, {above}{how}"

    def above(self, loss: float, after: int, until: int | None = None) -> str:
        """Names the level of these steps that `loss` is clearly worse than, if there is one."""
        levels = self.levels(after, until)
        if not levels:
            return ""
        if self.is_worse(loss, min(levels), RUN_SETBACK):
            return f"above its best of {number(min(levels))}"
        # A run can blow up within its first level. So few rows are noisy, so the margin is wider.
        first = self._between(after, until)[:OPENING_ROWS]
        opening = median_low(first)
        if math.isfinite(opening) and self.is_worse((opening + loss) / 2, opening, RUN_SETBACK):
            return f"above the {number(min(opening, first[0]))} where it began"
        return ""

    def _between(self, after: int, until: int | None) -> list[float]:
        end = None if until is None else bisect_right(self._steps, until)
        return self._losses[bisect_right(self._steps, after) : end]
