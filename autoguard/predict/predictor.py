"""Judges each step of one optimizer against its baseline: a finding, and a risk."""

import math
import pickle
from dataclasses import dataclass, field, replace

from autoguard.predict import damage, risk, stats
from autoguard.predict.baseline import FIRST_STEPS, WINDOW, Baseline
from autoguard.predict.findings import Finding
from autoguard.predict.heat import YOUNG_STEPS, Heat
from autoguard.predict.observation import Observation

# The early signals. The benchmark takes each one out in turn, to show that it earns its place.
SIGNALS = frozenset({"norm_trend", "loss_variance", "update_size"})

SPIKE = 8.0  # times the largest recent norm
HARD_BATCH_SPIKE = 3.0  # times the largest norm ever, when a high loss explains the gradient
FIRST_SPIKE, EARLY_SPIKE = 300.0, 40.0  # zero-initialised layers make the first norms tiny
ABSURD_SPANS = 1000.0  # such a loss needs no witness, once the run has a history
HARD_SOURCE = 2  # lone outliers, after which the next are trained on
WEIGHT_LEAP = 10.0  # times the size of the weights at the last check
LEAP_STEPS = 500  # over longer, that much growth can be healthy
STREAK_DOUBT = 0.75  # what each step of a streak leaves of the chance that all is well
LONGEST_STREAK = 4 * WINDOW  # steps; a high loss that no witness has blamed by then is the new best
OVERFLOW_MEMORY = 0.02  # the weight of one step in the share of overflows


@dataclass(slots=True)
class Predictor:
    """`assess` each step, then `accept` it unless it is rejected.

    Attributes:
        caution: Multiplies the thresholds: it falls as the sensitivity rises.
        adversarial: The loss is one side of a game, and may rise in a healthy run.
        streak: The losses of the current run of suspect steps; non-finite ones as None.
        streak_norm: The largest norm among them.
        first_growth: The norm of the first of them, over the usual one.
        lone_outliers: Wild batches so far that came alone, and were not garbage.
        spikes: Spikes in a row.
        overflows: The recent share of steps that overflowed.
        last_good: The last step at which the loss was known to be near its best.
        risk: From 0 to 1.
        signals: What the risk is made of; each is zero when calm, and about one when alarming.
    """

    caution: float = 1.0
    adversarial: bool = False
    baseline: Baseline = field(default_factory=Baseline)
    heat: Heat = field(default_factory=Heat)
    streak: list[float | None] = field(default_factory=list)
    streak_norm: float = 0.0
    first_growth: float = 0.0
    lone_outliers: int = 0
    spikes: int = 0
    overflows: float = 0.0
    last_good: int = 0
    risk: float = 0.0
    signals: dict[str, float] = field(default_factory=dict)

    def assess(self, seen: Observation, rate: float) -> Finding:
        """The per-step screens. `rate` is the effective learning rate."""
        loss, norm, base = seen.loss, seen.grad_norm, self.baseline
        if seen.regrouped:
            base.forget_norms()
        if "update_size" in SIGNALS:
            self.heat.follow(seen, rate, base)
        if seen.corrupt:
            return Finding.CORRUPT
        if seen.weight_norm is not None and self._weights_leapt(seen.weight_norm):
            return Finding.LEAP
        if base.count > FIRST_STEPS:  # a scaler begins by overflowing until it finds its level
            self.overflows += OVERFLOW_MEMORY * (seen.overflow - self.overflows)
        if loss is not None and not math.isfinite(loss):
            return Finding.EMPTY if norm == 0 else self._suspect(Finding.NON_FINITE, None, None)
        if norm is not None and not math.isfinite(norm) and not seen.overflow:
            # A loss that is far too high says why the gradient overflowed.
            far = loss is not None and bool(base.losses) and loss > self.line(damage.WILD_SPANS)
            return self._suspect(Finding.NON_FINITE, loss if far else None, None)
        norm = None if seen.overflow else norm
        if loss is not None and base.losses and self._is_high(loss):
            if self._is_wild(loss, norm):
                if self._is_hard_source(loss):
                    return Finding.OVERFLOW if seen.overflow else Finding.NORMAL
                return self._suspect(Finding.WILD, loss, norm)
            self._suspect(Finding.NORMAL, loss, norm)
            if damage.has_jumped(self, rate):
                return Finding.JUMP
        elif self.streak:
            self._end_streak()
        if seen.overflow:
            return Finding.OVERFLOW
        spiked = norm is not None and self._is_spike(loss, norm)
        self.spikes = self.spikes + 1 if spiked else 0
        return Finding.SPIKE if spiked else Finding.NORMAL

    def accept(self, seen: Observation, rate: float) -> Finding:
        """Learns from a step that is not rejected, and runs the slow tests when they are due."""
        base, norm = self.baseline, seen.grad_norm
        if self.spikes:  # a lone spike teaches nothing; a lasting one is let in by degrees
            norm = 2 * base.peak_norm if self.spikes > 1 else None
        if seen.loss == 0 and not norm:
            return Finding.NORMAL  # a batch with nothing to learn says nothing of the others
        best_before = base.best.loss
        if not base.add(seen.loss, norm, rate, suspect=0 < len(self.streak) <= damage.HIGH_STREAK):
            return Finding.NORMAL
        if len(self.streak) == LONGEST_STREAK:  # or no snapshot would ever be trusted again
            base.best = replace(base.recent)
            self._end_streak()
        # A network that died young also cools down, and has its lucky lows.
        progress = base.best.loss < best_before and (base.has_learnt or base.count > YOUNG_STEPS)
        if progress or (not base.losses and self.norm_growth < 2):
            self.heat.note_progress(seen.step, rate)
        good = base.rise <= base.best.noise / 2 if base.losses else self.norm_growth < 2
        if good and not self.streak:
            self.last_good = seen.step - min(base.count, WINDOW // 2) + 1
        self._update_risk()
        if base.count == FIRST_STEPS and not seen.proportional and self._began_with_freak():
            return Finding.FREAK
        return damage.slow_finding(self, rate, self.norm_growth if "norm_trend" in SIGNALS else 1.0)

    def copy(self) -> "Predictor":
        return pickle.loads(pickle.dumps(self))  # several times faster than `copy.deepcopy`

    @property
    def bad_steps(self) -> int:
        """The steps of the streak that were non-finite or far too high, not merely high."""
        return sum(loss is None or loss > self.line(1) for loss in self.streak)

    def factor(self, usual: float) -> float:
        """A threshold that is a ratio stays above 1 at any sensitivity."""
        return 1 + self.caution * (usual - 1)

    def line(self, spans: float) -> float:
        return self.baseline.best.loss + self.caution * spans * self.baseline.span

    @property
    def norm_growth(self) -> float:
        base = self.baseline
        return base.recent.norm / base.best.norm if base.best.norm else 1.0

    @property
    def is_worsening(self) -> bool:
        """Tells a trend, which a lower rate may stop, from a shift to a new level."""
        base = self.baseline
        series = base.norms or base.losses
        newer, older = series[-WINDOW // 2 :], series[-WINDOW : -WINDOW // 2]
        if not older or base.is_improving():
            return False
        return stats.median(newer) > stats.quantile(older, 0.75)

    def _suspect(self, finding: Finding, loss: float | None, norm: float | None) -> Finding:
        if not self.streak:
            usual = self.baseline.recent.norm
            self.first_growth = norm / usual if norm and usual else 0.0
        self.streak = [*self.streak[1 - LONGEST_STREAK :], loss]
        self.streak_norm = max(self.streak_norm, norm or 0.0)
        witnessed = damage.norm_rose(self.baseline, self.streak_norm) and not self.adversarial
        if witnessed or finding is not Finding.NORMAL:
            self.risk = max(self.risk, 1 - STREAK_DOUBT ** len(self.streak))
        return finding

    def _weights_leapt(self, size: float) -> bool:
        """One huge weight may spoil only the few batches that use it."""
        base = self.baseline
        comparable = base.count - base.weighed_at <= LEAP_STEPS
        if comparable and 0 < self.factor(WEIGHT_LEAP) * base.weight_norm < size:
            return True
        if base.count > WINDOW // 2:  # weights that start near zero grow by any factor
            base.weight_norm, base.weighed_at = size, base.count
        return False

    def _is_spike(self, loss: float | None, norm: float) -> bool:
        base = self.baseline
        known = len(base.norms)
        factor = SPIKE if known > FIRST_STEPS else EARLY_SPIKE if known > 1 else FIRST_SPIKE
        if not 0 < self.factor(factor) * base.peak_norm < norm:
            return False
        ordinary_loss = loss is not None and abs(loss) <= 2 * base.peak_loss
        return ordinary_loss or norm > self.factor(HARD_BATCH_SPIKE) * base.top_norm

    def _began_with_freak(self) -> bool:
        """Nothing could check the first gradient, and an adaptive optimizer does not forget it."""
        base = self.baseline
        return bool(base.norms) and base.norms[0] > self.factor(FIRST_SPIKE) * base.recent.norm

    def _is_high(self, loss: float) -> bool:
        best, excess = self.baseline.best, (loss - self.baseline.best.loss) / self.caution
        return (
            excess > damage.HIGH_SIGMAS * best.noise
            and excess > damage.HIGH_OWN_SHARE * abs(best.loss)
            and excess > damage.HIGH_GAIN_SHARE * self.baseline.gain
            and self.baseline.span > 0
        )

    def _is_wild(self, loss: float, norm: float | None) -> bool:
        base = self.baseline
        if base.count >= WINDOW and loss > self.line(ABSURD_SPANS):
            return True
        witnessed = damage.norm_rose(base, norm, strongly=base.count < FIRST_STEPS)
        return (witnessed or self.heat.exceeds_weights) and loss > self.line(damage.WILD_SPANS)

    def _is_hard_source(self, loss: float) -> bool:
        """Lone outliers that keep coming are data, and dropping them biases the model."""
        if self.streak or self.baseline.losses[-1] > self.line(damage.WILD_SPANS):
            return False
        return self.lone_outliers >= HARD_SOURCE and loss < self.line(damage.GARBAGE_SPANS)

    def _end_streak(self) -> None:
        if len(self.streak) == 1 and (loss := self.streak[0]) is not None:
            wild, garbage = self.line(damage.WILD_SPANS), self.line(damage.GARBAGE_SPANS)
            self.lone_outliers += wild < loss < garbage
        self.streak, self.streak_norm = [], 0.0
        self._update_risk()

    def _update_risk(self) -> None:
        base = self.baseline
        self.signals = risk.signals(base, self.heat.size, self.overflows, self.adversarial, SIGNALS)
        self.risk = risk.combine(self.signals, base, self.adversarial, self.caution)
