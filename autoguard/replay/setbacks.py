"""Finds the stretches in which a logged run got worse, and stayed so for a while.

In training, an experiment tells damage from harder data. A log allows none, but it shows what came
next. Rows may lie any number of steps apart, so sizes are in the run's own gain and noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np
from scipy.ndimage import maximum_filter, median_filter

from autoguard import thresholds as t
from autoguard.predict import stats
from autoguard.predict.setback import allowed_rise
from autoguard.record.curve import LEVEL_ROWS

WORSE = 0.05  # of the loss; healthy long runs wander by less, however quiet their batches
WRECKED = 0.25  # of all that the run had gained; harder data seldom takes back as much
NORM_RISE = 1.5  # times the norm at the best; less is the noise of a few rows
NEXT_TO_NOTHING = 0.01  # a first loss below this, which never halves, is a policy's
SAME_LEVEL = 0.3  # relative; a few batches can lie so far from their level
MOST = 100  # setbacks that are told; each costs a pass over the rest of the log
SHORT = 3  # rows: the fewest whose median one bad batch cannot move


@dataclass(frozen=True)
class Setback:
    """The fields that say when are rows.

    Attributes:
        onset: The first at which the loss was high.
        seen: By then it had lasted. With a `sign`, that had shown too.
        worst: The loss's level was at its highest.
        peak_row: One whose own loss, the `peak`, is about that level.
        recovered: It was back near `before`. None if it never was.
        before: The best level until then.
        last: The median of the log's last few losses.
        sign: What points to the weights, and not to the data. Empty if nothing does.
        sudden: The loss jumped, and did not creep up.
    """

    onset: int
    seen: int
    worst: int
    peak_row: int
    recovered: int | None
    before: float
    peak: float
    last: float
    sign: str
    sudden: bool


def find_setbacks(
    steps: Sequence[int], losses: Sequence[float], norms: Sequence[float], caution: float
) -> Iterator[Setback]:
    """All are finite. The norms are zero throughout if none was logged."""
    if len(losses) <= SHORT:
        return
    curve, start = _Curve(np.array(steps), np.array(losses), np.array(norms), caution), 0
    for _ in range(MOST):
        if start >= len(losses) or (found := curve.next_setback(start)) is None:
            yield from () if start else curve.blow_up_at_the_end()
            return
        if found.sign or not curve.is_surrogate:
            yield found
        start = found.worst + 1  # so a later failure is measured from where the run then was


class _Curve:
    def __init__(
        self, steps: np.ndarray, losses: np.ndarray, norms: np.ndarray, caution: float
    ) -> None:
        self.steps, self.losses, self.caution = steps, losses, caution
        self.quick, self.level = _trailing(losses, SHORT), _trailing(losses, t.BLOCK)
        self.quick_norm, self.norm = _trailing(norms, SHORT), _trailing(norms, t.BLOCK)
        self.noise = _noise(losses)
        # A surrogate, such as GRPO's, begins at zero and has no gain to lose.
        quietest = min(stats.noise(losses[: t.FEW].tolist()), self.noise[: t.HISTORY].min())
        self.first = losses[0] if abs(losses[0]) > t.NOISES * quietest else np.inf
        begins_at_zero = self.first == np.inf or abs(losses[0]) < NEXT_TO_NOTHING
        self.is_surrogate = begins_at_zero and self.level.min() > losses[0] / 2 - quietest
        # As a factor, since a wreck soon after the start leaves no calm rows to measure.
        self.scatter = np.exp(2 * t.NOISES * _noise(np.log(np.abs(losses) + 1e-30)).clip(max=9))
        # The first row is a level of its own only if what follows is beyond all chance.
        leap = abs(self.first) * max(self.scatter[0], t.STEEP)
        if not self.level[: t.HISTORY].max() > self.first + leap:
            self.level[: t.BLOCK] = self.level[: t.BLOCK].clip(min=self.level[: t.BLOCK][-1])
        # A dip, as of a few masked batches, is no best.
        self.held = maximum_filter(self.level, t.BLOCK, mode="nearest", origin=(t.BLOCK - 1) // 2)

    def blow_up_at_the_end(self) -> Iterator[Setback]:
        """The last rows are too few for a level, and far beyond any that came before them."""
        earlier, last = self.losses[:-2], self.losses[-2:]
        best = float(np.median(earlier[-SHORT:]))
        spread = max(np.ptp(earlier), np.abs(earlier).max())
        if not self.is_surrogate and last.min() > earlier.max() + t.STEEP * spread:
            end, sign = len(self.losses) - 1, "it rose too far for harder data"
            yield Setback(end - 1, end, end, end, None, best, last[-1], last[-1], sign, True)

    def next_setback(self, start: int) -> Setback | None:
        level, rows = self.level[start:], np.arange(len(self.level) - start)
        best = np.minimum.accumulate(self.held[start:])
        at_best = start + np.maximum.accumulate(np.where(self.held[start:] == best, rows, 0))
        noise = self.caution * t.NOISES * self.noise[at_best]
        lately = best[(at_best - start) // 2] - best
        least = self.caution * WORSE * np.abs(best)
        margin = allowed_rise(self.caution * self.noise[at_best], lately, least, np.maximum)
        # Near the untrained loss, as in a fine-tune, the gain is too small to be a unit.
        gain = np.maximum(self.first - best, 2 * np.abs(best))
        chance = np.where(best > 0, best * (self.scatter[at_best] - 1), 2 * noise)
        wrecked = self.quick[start:] - best > self.caution * np.maximum(WRECKED * gain, chance)
        for begin, end in _stretches((level - best > noise / 2) | wrecked):
            if end - begin < SHORT:
                continue
            rise, stretch = level[begin:end] - best[begin], slice(start + begin, start + end)
            # The log may end before there is time to wait.
            wait = t.HISTORY if end < len(rows) else min(max(len(rise) // 2, t.BLOCK), t.HISTORY)
            lasts = np.arange(len(rise)) >= wait
            steep = self.norm[stretch] > self.caution * t.STEEP * self.norm[at_best[begin]]
            stays = self._stays(wrecked[begin:end], stretch, best[begin], at_best[begin])
            signs = {
                "it rose too far for harder data": stays,
                "the gradient norm rose with it": lasts & steep & (rise > noise[begin]),
            }
            shown = [(int(when.argmax()), sign) for sign, when in signs.items() if when.any()]
            worse = np.cumsum(rise > margin[begin]) >= wait
            if shown or worse.any():
                row, sign = min(shown, default=(int(worse.argmax()), ""))
                onset = int(stretch.start)
                before = min(best[begin], self.level[max(onset - 1, 0)])  # the best lags a little
                near = max(noise[begin], WORSE * abs(before))
                return self._account(onset, onset + row, sign, before, near)
        return None

    def _stays(self, wrecked: np.ndarray, rows: slice, before: float, at_best: int) -> np.ndarray:
        """A spike may heal, but not one far above the untrained loss."""
        steps, usual = self.steps[rows], max(self.first, before)
        waited = steps - steps[wrecked.argmax()] >= t.PATIENCE
        beyond = self.quick[rows] - usual > self.caution * (t.STEEP - 1) * abs(usual)
        # A loss that never fell may be one that rises by nature, as a generator's does.
        fell = self.first - before > t.LEARNT * self.noise[at_best]
        steep = np.maximum.accumulate(self.quick_norm[rows]) > NORM_RISE * self.norm[at_best]
        backed = fell | (steep if self.norm.any() else beyond)
        return wrecked & (np.cumsum(wrecked) >= SHORT) & (waited | beyond) & backed

    def _account(self, onset: int, seen: int, sign: str, before: float, margin: float) -> Setback:
        rises = self.quick[onset : seen + 1] - before
        crossing = int(np.argmax(rises > rises.max() / 2))
        calm = np.flatnonzero(rises[:crossing] < rises.max() / t.FEW)
        sudden = crossing - (calm[-1] if len(calm) else 0) <= t.FEW // 2
        if sudden:  # a median of three lags by a row
            onset += int(calm[-1]) if len(calm) else -1
        level = self.level[seen:]
        falls = np.flatnonzero(level < np.maximum.accumulate(level) - margin)
        until = min([*falls[:1], t.HISTORY if sudden else len(level)])  # a later jump is another
        worst = seen + int(level[:until].argmax())
        peak = max(self.level[worst], before + rises.max() if sudden else self.level[seen])
        is_back = self.level[worst:] - before <= min(margin, peak - before) / 2
        # A dip is no recovery: it must hold for most of as long as the setback took.
        holds = (
            r for r, _ in _stretches(is_back) if is_back[r : 2 * r + worst - onset + 1].mean() > 0.5
        )
        recovered = next((worst + int(row) for row in holds), None)
        # A level lags, and what is said of a step must be true of that step's own loss.
        is_low = self.losses - before <= min(margin, peak - before)
        peak_row = max(onset, 0) + int(
            np.abs(self.losses[max(onset, 0) : worst + 1] - peak).argmin()
        )
        last, last_level = (median_low(self.losses[-rows:]) for rows in (SHORT, LEVEL_ROWS))
        # A few low batches at the end are no recovery, unless they are far below the level.
        ending = last_level if math.isclose(last, last_level, rel_tol=SAME_LEVEL) else last
        if recovered is None and max(last, ending) - before <= min(margin, peak - before) / 2:
            recovered = len(is_low) - SHORT
        if recovered is not None:
            recovered = (
                recovered + int(np.argmax(is_low[recovered:])) if is_low[recovered:].any() else None
            )
        return Setback(
            max(onset, 0),
            seen,
            worst,
            peak_row,
            recovered,
            float(before),
            float(self.losses[peak_row]),
            float(last),
            sign,
            bool(sudden),
        )


def _trailing(values: np.ndarray, rows: int) -> np.ndarray:
    return median_filter(values, rows, mode="nearest", origin=(rows - 1) // 2)


def _noise(values: np.ndarray) -> np.ndarray:
    jumps = np.abs(np.diff(values, prepend=values[1]))
    return median_filter(jumps, t.HISTORY + 1, mode="mirror") / stats.JUMP_IN_SIGMAS


def _stretches(mask: np.ndarray) -> np.ndarray:
    """The first row of each run of true ones, and the row after it."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
