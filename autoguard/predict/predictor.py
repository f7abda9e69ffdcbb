"""Judges each step of one optimizer against its baseline: a finding, and a risk."""

import math
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise

from autoguard.predict import stats
from autoguard.predict.baseline import FIRST_STEPS, HISTORY, WINDOW, Baseline
from autoguard.predict.heat import COOL, HOT, WARM, Heat
from autoguard.predict.observation import Observation

# The early signals. The benchmark takes each one out in turn, to show that it earns its place.
SIGNALS = frozenset({"norm_trend", "loss_variance", "update_size"})

# A loss this many spans above the best is far worse than an untrained model's: no hard batch is.
WILD_SPANS = 10.0
FAR_SPANS = 2.0
# A high loss has given back this share of the gain, and lies this far outside the noise.
HIGH_GAIN_SHARE, HIGH_SIGMAS, HIGH_OWN_SHARE = 0.25, 5.0, 0.15
# A drift has given back this share. Smaller ones are not worth a rollback.
DRIFT_GAIN_SHARE = 0.015
NORM_RISE = 3.0  # times the norm at the best loss: healthy norms wander by two
# Where a loss is a weaker witness: one that can be negative, or that has no history yet.
STRONG_NORM_RISE = 10.0
WEIGHT_LEAP = 10.0  # times the size of the weights at the last check
LEAP_STEPS = 500  # over longer, that much growth can be healthy
VIOLENT = 0.2  # an update size that leaves little of the initialisation
RATE_RISE = 1.25  # times the rate at the best loss
SWOLLEN = 3.0  # times the rate at which the updates grew hot
SPIKE = 8.0  # times the largest recent norm
HARD_BATCH_SPIKE = 3.0  # times the largest norm ever, when a high loss explains the gradient
FIRST_SPIKE = 300.0  # zero-initialised layers make the first norms tiny
RUNAWAY_NORM = 30.0  # with no loss to go by
WILD_STREAK, HIGH_STREAK = 3, 5  # steps
STREAK_DOUBT = 0.75  # what each step of a streak leaves of the chance that all is well
# A loss below this share of its span has too little left to lose for its swings to matter.
STAKE = 0.1
LEARNING_STAKE = 0.3  # norms and noise swell when a loss leaves a plateau
ADVERSARIAL_STAKE = 0.4  # each side of a game keeps changing the other's loss and norm
ROUTINE_OVERFLOWS = 0.05  # share of steps; a scaler in balance overflows once in 2,000
OVERFLOW_MEMORY = 0.02


class Finding(Enum):
    NORMAL = "normal"
    OVERFLOW = "overflow"
    EMPTY = "no_targets"
    NON_FINITE = "non_finite"
    WILD = "outlier_batch"
    SPIKE = "gradient_spike"
    CORRUPT = "non_finite_state"
    LEAP = "weights_leapt"
    JUMP = "loss_jump"
    DRIFT = "loss_drift"
    OVERHEATED = "oversized_updates"
    RUNAWAY = "runaway_norm"


SLOW = (Finding.DRIFT, Finding.OVERHEATED, Finding.RUNAWAY)


@dataclass(slots=True)
class Predictor:
    """`assess` each step, then `accept` it unless it is rejected.

    Attributes:
        caution: Multiplies the thresholds: it falls as the sensitivity rises.
        adversarial: The loss is one side of a game, and may rise in a healthy run.
        streak: The losses of the current run of suspect steps; non-finite ones as None.
        streak_norm: The largest norm among them.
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
        if seen.update_size is not None and "update_size" in SIGNALS:
            self.heat.add(seen.step, seen.update_size, rate)
        if seen.corrupt:
            return Finding.CORRUPT
        if seen.weight_norm is not None and self._weights_leapt(seen.weight_norm):
            return Finding.LEAP
        if base.count > FIRST_STEPS:  # a scaler begins by overflowing until it finds its level
            self.overflows += OVERFLOW_MEMORY * (seen.overflow - self.overflows)
        if loss is not None and not math.isfinite(loss):
            return Finding.EMPTY if norm == 0 else self._suspect(Finding.NON_FINITE, None, None)
        if norm is not None and not math.isfinite(norm) and not seen.overflow:
            return self._suspect(Finding.NON_FINITE, None, None)
        norm = None if seen.overflow else norm
        if loss is not None and base.losses and loss > self.high_line:
            if loss > self.line(WILD_SPANS) and self._norm_rose(norm, base.count < FIRST_STEPS):
                return self._suspect(Finding.WILD, loss, norm)
            self._suspect(Finding.NORMAL, loss, norm)
            if self._has_jumped(rate):
                return Finding.JUMP
        elif self.streak:
            self.streak, self.streak_norm = [], 0.0
            self._update_risk()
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
        best_before = base.best.loss
        if not base.add(seen.loss, norm, rate, suspect=0 < len(self.streak) <= HIGH_STREAK):
            return Finding.NORMAL
        if base.best.loss < best_before:
            self.heat.note_progress(seen.step, rate)
        if self.rise <= base.best.noise / 2 and not self.streak:
            self.last_good = seen.step - min(base.count, WINDOW // 2) + 1
        self._update_risk()
        if base.count < WINDOW // 2:
            return Finding.OVERHEATED if self._starts_violently(rate) else Finding.NORMAL
        return self._slow_finding(rate)

    @property
    def rise(self) -> float:
        return self.baseline.recent.loss - self.baseline.best.loss

    @property
    def bad_steps(self) -> int:
        """The steps of the streak that were non-finite or far too high, not merely high."""
        return sum(loss is None or loss > self.line(1) for loss in self.streak)

    @property
    def high_line(self) -> float:
        base, best = self.baseline, self.baseline.best
        margins = (HIGH_GAIN_SHARE * base.gain, HIGH_OWN_SHARE * abs(best.loss))
        return best.loss + self.caution * max(HIGH_SIGMAS * best.noise, *margins)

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
        if not older or self._improvement() > 0:
            return False
        return stats.median(newer) > stats.quantile(older, 0.75)

    def _suspect(self, finding: Finding, loss: float | None, norm: float | None) -> Finding:
        self.streak = [*self.streak[1 - WINDOW :], loss]
        self.streak_norm = max(self.streak_norm, norm or 0.0)
        if finding is not Finding.NORMAL or (
            self._norm_rose(self.streak_norm) and not self.adversarial
        ):
            self.risk = max(self.risk, 1 - STREAK_DOUBT ** len(self.streak))
        return finding

    def _norm_rose(self, norm: float | None, strongly: bool = False) -> bool:
        """True where there is no norm to say otherwise."""
        factor = STRONG_NORM_RISE if strongly or self.baseline.signed else NORM_RISE
        return not norm or norm > factor * self.baseline.best.norm

    def _weights_leapt(self, size: float) -> bool:
        """One huge weight may spoil only the few batches that use it."""
        base = self.baseline
        comparable = base.count - base.weighed_at <= LEAP_STEPS
        if comparable and 0 < self.caution * WEIGHT_LEAP * base.weight_norm < size:
            return True
        if base.count > WINDOW // 2:  # weights that start near zero grow by any factor
            base.weight_norm, base.weighed_at = size, base.count
        return False

    def _is_spike(self, loss: float | None, norm: float) -> bool:
        base = self.baseline
        factor = SPIKE if len(base.norms) > FIRST_STEPS else FIRST_SPIKE
        if not 0 < self.caution * factor * base.peak_norm < norm:
            return False
        ordinary_loss = loss is not None and abs(loss) <= 2 * base.peak_loss
        return ordinary_loss or norm > self.caution * HARD_BATCH_SPIKE * base.top_norm

    def _has_jumped(self, rate: float) -> bool:
        """A run of high losses, and a second witness: a loss may rise for reasons of its own."""
        base, losses = self.baseline, [loss for loss in self.streak if loss is not None]
        if len(losses) < WILD_STREAK:
            return False
        witnessed = self._norm_rose(self.streak_norm)
        far = self.line(WILD_SPANS if self.adversarial else FAR_SPANS)
        if witnessed and min(losses[-WILD_STREAK:]) > far:
            return True
        if len(losses) < HIGH_STREAK or self.adversarial or base.count < WINDOW // 2:
            return False
        if not base.norms:
            return self._is_minimised and base.gain > HIGH_SIGMAS * base.best.noise
        return (
            witnessed
            or self._is_unlearning(min(losses))
            or (not base.signed and (self._rate_is_new(rate) or self.heat.size > 2 * HOT))
        )

    @property
    def _is_minimised(self) -> bool:
        """Whether this loss has shown that it falls when training goes well."""
        base = self.baseline
        fell = base.gain > max(stats.level_margin(WINDOW) * base.best.noise, STAKE * base.span)
        return fell and not (self.adversarial or base.signed)

    def _rate_is_new(self, rate: float) -> bool:
        base = self.baseline
        return rate >= base.top_rate and rate > RATE_RISE * base.best.rate

    def _improvement(self) -> float:
        """How far the loss has fallen within the window, beyond what noise explains."""
        losses = self.baseline.losses[-2 * WINDOW :]
        half = len(losses) // 2
        if not half:
            return 0.0
        fall = stats.median(losses[:half]) - stats.median(losses[half:])
        return fall - self.baseline.best.noise / 2

    def _update_risk(self) -> None:
        base, recent, best = self.baseline, self.baseline.recent, self.baseline.best
        chance = stats.spread_margin(WINDOW)
        signals = {"overflows": min(stats.decades(self.overflows, ROUTINE_OVERFLOWS), 0.6)}
        if "norm_trend" in SIGNALS:
            # The upper quantile moves first when norms turn erratic.
            erratic = stats.decades(recent.high_norm, chance * best.high_norm)
            signals["norm_trend"] = max(erratic, stats.decades(recent.norm, 1.5 * best.norm))
        if "loss_variance" in SIGNALS:
            signals["loss_variance"] = stats.decades(recent.noise, chance * best.noise)
        if base.count > WINDOW:
            signals["update_size"] = min(stats.decades(self.heat.size, COOL), 0.6)
        if best.noise and not (self.adversarial or base.signed):
            signals["loss_rise"] = min(stats.decades(self.rise, best.noise / 2), 0.6)
        stake = ADVERSARIAL_STAKE if self.adversarial else 1.0
        if base.losses and base.span and not base.signed:
            stake *= min(recent.loss / (STAKE * base.span), 1.0)
        if base.losses and stats.median(base.losses[-WINDOW // 2 :]) + recent.noise < best.loss:
            stake *= LEARNING_STAKE
        self.signals = signals if base.count >= WINDOW // 2 else {}
        self.risk = 1 - math.exp(-stake * sum(self.signals.values()) / self.caution)

    def _slow_finding(self, rate: float) -> Finding:
        base, best = self.baseline, self.baseline.best
        growth = self.norm_growth if "norm_trend" in SIGNALS else 1.0
        if not base.losses:
            return Finding.RUNAWAY if growth > self.caution * RUNAWAY_NORM else Finding.NORMAL
        if self.adversarial or base.count < WINDOW:
            return Finding.NORMAL
        at_stake = base.signed or base.recent.loss > STAKE * base.span
        if at_stake and self._is_stalled_by(rate):
            return Finding.OVERHEATED
        noise = math.hypot(best.noise, base.recent.noise) / math.sqrt(2)
        margin = max(stats.level_margin(WINDOW) * noise, DRIFT_GAIN_SHARE * base.gain)
        if self.rise <= self.caution * margin or self._improvement() > 0:
            return Finding.NORMAL
        if at_stake and growth > 1 + self.caution * (
            (STRONG_NORM_RISE if base.signed else NORM_RISE) - 1
        ):
            return Finding.DRIFT
        if self._is_unlearning(base.recent.loss):
            return Finding.DRIFT
        # A collapse is silent: the loss gives back much of its gain, and the norm falls.
        collapsing = self.heat.since is not None or self._rate_is_new(rate) or growth < 1 / 2
        large = self.rise > self.caution * HIGH_GAIN_SHARE / 2 * base.gain
        return Finding.DRIFT if collapsing and large and self._is_minimised else Finding.NORMAL

    def _is_unlearning(self, loss: float) -> bool:
        """The first updates left the loss worse than it began, as in a fine-tune that is too fast."""
        base = self.baseline
        young = base.count <= 2 * HISTORY and self.heat.size > WARM and not base.signed
        margin = max(HIGH_OWN_SHARE * base.start_loss, 1.5 * base.recent.noise)
        return young and loss > base.start_loss + self.caution * margin

    def _starts_violently(self, rate: float) -> bool:
        """Updates that feed on each other: they grow huge, and throw the loss back to its start."""
        base, size = self.baseline, self.heat.size
        if size < max(self.caution * VIOLENT, NORM_RISE * self.heat.first * rate):
            return False
        if base.signed or self.adversarial or len(base.losses) <= FIRST_STEPS:
            return False
        thrown_back = max(base.losses[2:]) > base.start_loss - DRIFT_GAIN_SHARE * base.span
        bounced = any(after > before for before, after in pairwise(base.losses[1:]))
        return thrown_back and bounced and base.top_norm > SPIKE * min(base.norms, default=0.0)

    def _is_stalled_by(self, rate: float) -> bool:
        """The rate has climbed on past hot updates, and the loss no longer falls."""
        heat = self.heat
        if heat.since is None or rate < self.caution * heat.safe_rate:
            return False
        # Under such a rate the weights swell, which makes the updates look cool again.
        too_fast = heat.size > self.caution * HOT or rate > self.caution * SWOLLEN * heat.onset_rate
        return too_fast and self._rate_is_new(rate) and self.rise > 0 and self._improvement() < 0
