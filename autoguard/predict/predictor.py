"""Keeps one optimizer's statistics in bounded memory, and judges each step against them."""

import math
from dataclasses import dataclass, field, replace

from autoguard import thresholds as t
from autoguard.predict import risk, stats
from autoguard.predict.assessment import Assessment, Level, Step
from autoguard.predict.observation import Observation


@dataclass(slots=True)
class Predictor:
    """`screen` each step, then `accept` it if it is trained on. Only its methods change it.

    Attributes:
        caution: Multiplies the thresholds: it falls as the sensitivity rises.
        proportional: The updates grow with the gradient, as SGD's do.
        age: Steps accepted.
        losses: The last two windows.
        norms: The same.
        span: The size of the run's losses.
        accepted: The largest loss that has been put down to the data.
        peak_norm: The largest usual norm. It halves over the run's age.
        spikes: Spikes in a row.
        rate: Of the last update, which is the one that the next sample measures.
        mobility: The last update sizes, on the first weights, for each unit of the rate.
        rates: At the last assessments, over which a climb is measured.
        first_mobility: What the first update suggests that it will settle at.
        first_size: The size of the sampled weights at the start.
        growth: Their size now, over that.
        first_norm: The median gradient norm of the first steps.
        weight_norm: The size of all the weights at the last check, and the age then.
        assessment: Renewed every few steps.
    """

    caution: float = 1.0
    proportional: bool = False
    age: int = 0
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    span: float = 0.0
    accepted: float = 0.0
    peak_norm: float = 0.0
    spikes: int = 0
    rate: float = 0.0
    mobility: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    first_mobility: float = 0.0
    first_size: float = 0.0
    growth: float = 1.0
    first_norm: float = 0.0
    weight_norm: tuple[float, int] = (0.0, 0)
    assessment: Assessment = field(default_factory=Assessment)

    def screen(self, seen: Observation) -> Step:
        """Also notes what was measured of the weights, which holds whatever the batch is like."""
        self.proportional = seen.proportional
        if seen.regrouped:
            self.forget_start()
            self.norms, self.peak_norm = [], 0.0
            self.weight_norm, now = (0.0, 0), self.assessment
            self.assessment = now._replace(best=now.best._replace(norm=0.0))
        if seen.update_size is not None and self.rate > 0:
            size = seen.update_size * (1.0 if seen.has_momentum else t.WITHOUT_MOMENTUM)
            self._note_update(size, seen.weight_size)
        if seen.corrupt:
            return Step.CORRUPT
        if seen.weight_norm is not None and self._weights_leapt(seen.weight_norm):
            return Step.LEAP
        if self.age == t.SHORT_WINDOW and not seen.proportional and self._began_with_spike():
            return Step.FIRST_SPIKE
        return self.judge(seen.loss, seen.grad_norm, seen.overflow)

    def judge(self, loss: float | None, norm: float | None, overflow: bool = False) -> Step:
        """The step by its loss and its norm alone. It changes nothing."""
        if norm is not None and not math.isfinite(norm) and not overflow:
            return Step.NON_FINITE
        if loss is not None and not math.isfinite(loss):
            return Step.NON_FINITE if norm is None else Step.NAN_LOSS
        spans = self.spans(loss) if loss is not None and self.losses else 0.0
        if spans > t.WILD_SPANS and self._is_span_credible(norm):
            return Step.OUTLIER if spans > t.OUTLIER_SPANS else Step.WILD
        if overflow:
            return Step.OVERFLOW
        if self.is_spike(norm):
            return Step.WILD if loss is None else Step.SPIKE
        return Step.NORMAL

    def spans(self, loss: float) -> float:
        """How far a loss lies above the best."""
        size = self.caution * self.span
        return (loss - self.assessment.best.loss) / size if size else 0.0

    def is_spike(self, norm: float | None) -> bool:
        factor = t.SPIKE if len(self.norms) > t.SHORT_WINDOW else t.FIRST_SPIKE
        return norm is not None and 0 < (1 + self.caution * (factor - 1)) * self.peak_norm < norm

    def accept(self, loss: float | None, norm: float | None, rate: float) -> bool:
        """Learns from a step that is trained on. Returns whether the assessment is new."""
        self.rate = rate
        if loss is not None and not math.isfinite(loss):
            loss = None
        if not loss and not norm:
            return False  # a batch with nothing to learn says nothing of the others
        self.age += 1
        if loss is not None:
            self.losses.append(loss)
        self.spikes = self.spikes + 1 if self.is_spike(norm) else 0
        if norm:
            self.norms.append(norm)
            if not 0 < self.spikes < t.WINDOW:  # a lasting spike is the new size of the norm
                # It rises by degrees, or a norm that triples at each step would never be a spike.
                settled = len(self.norms) > t.SHORT_WINDOW and not self.spikes
                faded = self.peak_norm * (1 - math.log(2) / max(self.age, t.YOUNG))
                self.peak_norm = max(min(norm, 2 * faded) if settled else norm, faded)
        if self.age % t.STRIDE and max(len(self.losses), len(self.norms)) > t.WINDOW:
            return False
        del self.losses[: -2 * t.WINDOW], self.norms[: -2 * t.WINDOW]
        self._assess()
        return True

    def rebaseline(self) -> None:
        """The present level is normal."""
        now = self.assessment
        level = now.recent._replace(loss=max(now.recent.loss, now.latest))
        self.accepted = max(self.accepted, abs(level.loss))
        worked = 0.0 if now.climb else level.rate
        self.assessment = now._replace(best=level, top_rate=max(now.top_rate, worked))

    def forget_rates(self) -> None:
        """The guard itself has changed the rate or gone back, which is no sign of a climb."""
        self.rates = []

    def vouch_for_rate(self) -> None:
        """No loss can, so a rate that has stopped climbing is the steady one."""
        now = self.assessment
        self.assessment = now._replace(steady_rate=max(now.steady_rate, now.recent.rate))

    def forget_start(self) -> None:
        """The weights were changed on purpose, so their first size and updates are no measure."""
        self.mobility, self.first_mobility, self.first_size, self.growth = [], 0.0, 0.0, 1.0

    def forget_levels(self, accepted: float = 0.0) -> None:
        """Whatever comes next is normal. A loss of `accepted` will never be absurd again."""
        self.accepted = max(self.accepted, abs(accepted))
        self.losses, self.norms, self.peak_norm, self.weight_norm = [], [], 0.0, (0.0, 0)
        self.assessment = self.assessment._replace(best=self.assessment.recent, risk=0.0)

    def copy(self) -> "Predictor":
        lists = {name: list(getattr(self, name)) for name in ("losses", "norms", "mobility")}
        return replace(self, **lists)  # type: ignore[arg-type]

    @property
    def sample_due(self) -> bool:
        """Whether to measure the coming update. An old run changes slowly."""
        stride = t.STRIDE if self.age < 2 * t.YOUNG else t.STRIDE**2
        return self.age <= t.PROBATION or self.age % stride == 0

    def rate_for(self, update_size: float) -> float:
        """The rate that gives such updates to sound weights. Trouble distorts later samples."""
        mobility = max(self.assessment.best.mobility, self.first_mobility)
        return update_size / mobility if mobility else math.inf

    def _is_span_credible(self, norm: float | None) -> bool:
        """The first losses may lie near zero by chance, so a second sign must back them."""
        steep = norm is None or not norm < t.TIGHT_CLIP * self.peak_norm
        return steep or len(self.losses) >= t.WINDOW or self.rate > self.rate_for(1.0)

    def _note_update(self, size: float, weights: float | None) -> None:
        self.first_size = self.first_size or weights or 0.0
        self.growth = max(weights / self.first_size, 1.0) if weights else 1.0
        # Too high an adaptive rate swells the weights, beside which its updates then look small.
        size *= 1.0 if self.proportional else self.growth
        if 0 < size < math.inf:
            self.mobility = [*self.mobility[1 - t.STREAK :], size / self.rate]
            # An adaptive optimizer's first update is its largest. Momentum builds SGD's up.
            typical = t.STREAK if self.proportional else 1 / t.SHORT_WINDOW
            # Not only the very first, which hardly moves the layers behind one that starts at zero.
            if not self.first_mobility or (self.age <= t.STREAK and not self.proportional):
                self.first_mobility = typical * max(self.mobility)
            elif self.age <= t.WINDOW // 2 and not self.proportional:  # a sign's stay as large
                self.first_mobility = max(self.first_mobility, min(self.mobility) / 2)

    def _weights_leapt(self, size: float) -> bool:
        """One huge weight may spoil only the few batches that use it."""
        before, then = self.weight_norm
        if self.age <= 2 * then + t.YOUNG and 0 < self.caution * t.WEIGHT_LEAP * before < size:
            return True
        if self.age > t.WINDOW // 2:  # weights that start near zero grow by any factor
            self.weight_norm = size, self.age
        return False

    def _began_with_spike(self) -> bool:
        """Nothing could check the first gradient, and an adaptive optimizer does not forget it."""
        norms = self.norms
        return bool(norms) and norms[0] > self.caution * t.FIRST_SPIKE * stats.median(norms)

    def _assess(self) -> None:
        old, losses = self.assessment, self.losses[-t.WINDOW :]
        norms = sorted(self.norms[-t.WINDOW :]) or [0.0]
        recent = Level(
            loss=stats.median(losses or [0.0]),
            noise=stats.noise(losses),
            norm=stats.median(norms),
            high_norm=stats.quantile(norms, 0.9),
            rate=self.rate,
            mobility=stats.median(self.mobility or [0.0]),
            growth=self.growth,
        )
        untrained = old.untrained
        if losses and self.age <= t.SHORT_WINDOW:
            # The first batch was not checked, and may be an outlier.
            untrained = min(losses[0], recent.loss + t.WILD_SPANS * abs(recent.loss))
            self.first_norm = min(recent.norm, max(self.norms[:2], default=0.0))
        young = self.age < t.WINDOW
        best = self._follow_best(recent._replace(mobility=0.0) if young else recent)
        self.span = max(self.accepted, abs(untrained), abs(best.loss), t.STREAK * best.noise)
        self.rates = [*self.rates[-t.CLIMB // t.STRIDE :], self.rate]
        settled = len(losses) > t.SHORT_WINDOW
        # A median lags, so it vouches only for the rate in the middle of its window.
        window = self.rates[-t.WINDOW // t.STRIDE - 1 :]
        proven = window[len(window) // 2] if best.loss == recent.loss else 0.0
        now = Assessment(
            age=self.age,
            has_loss=bool(losses),
            latest=stats.median(losses[-t.SHORT_WINDOW :] or [0.0]),
            recent=recent,
            earlier=stats.median(self.losses[: len(self.losses) // 2] or [recent.loss]),
            best=best,
            untrained=untrained,
            gain=max(old.gain, untrained - best.loss) if settled else old.gain,
            signed=old.signed or (self.age <= t.WINDOW and min(losses, default=0.0) < 0),
            top_rate=max(old.top_rate, proven),
            steady_rate=max(old.steady_rate, self._steady_rate(proven)),
            tried_rate=max(old.tried_rate, self.rates[0]),
        )
        size = now.update_size * (self.growth if self.proportional else 1.0)
        signals = risk.measure(now, size, self.span, self.losses, self.norms)
        chance = risk.estimate(signals, self.caution) if self.age >= t.WINDOW // 2 else 0.0
        self.assessment = now._replace(risk=chance, signals=signals)

    def _steady_rate(self, proven: float) -> float:
        """Zero unless the rate has been held. Where the loss can vouch for a new one, it must."""
        old = self.assessment
        unasked = not old.steady_rate or old.signed or not old.has_learnt
        held = (t.WINDOW if unasked else t.CLIMB) // t.STRIDE + 1
        if self.age < 2 * t.WINDOW or len(self.rates) < held or self.rate > self.rates[-held]:
            return 0.0
        return self.rate if unasked else proven

    def _follow_best(self, recent: Level) -> Level:
        best = self.assessment.best
        if not self.losses:  # with no loss to go by, the norm is judged against its own past
            if not best.norm or len(self.norms) <= t.WINDOW:
                return recent
            share = t.STRIDE / max(self.age, t.FORGIVE_STEPS)
            return recent._replace(norm=best.norm * (recent.norm / best.norm or 1.0) ** share)
        if len(self.losses) == 1 or recent.loss < best.loss:
            # A rising norm is healthy while the loss truly falls. A lucky low excuses little.
            clear = len(self.losses) <= t.WINDOW or best.loss - recent.loss > recent.noise / 2
            if clear or not 0 < (most := best.norm * (1 + t.DAMAGE)) < recent.norm:
                return recent
            return recent._replace(norm=most, high_norm=recent.high_norm * most / recent.norm)
        if len(self.losses) <= t.WINDOW:  # the best so far is the luck of a handful of steps
            luck = math.inf if min(self.losses) < 0 else self.losses[0] / 4
            loss = min(recent.loss, self.losses[0] + min(luck, recent.noise))
            first = recent if len(self.losses) <= t.STREAK else best
            return first._replace(loss=loss, noise=min(recent.noise, 2 * luck), rate=best.rate)
        if len(self.norms) <= t.WINDOW // 2 or not best.norm:  # they have begun anew
            return best._replace(norm=recent.norm, high_norm=recent.high_norm)
        return best
