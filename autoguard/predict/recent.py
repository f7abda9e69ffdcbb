"""The last steps of one objective, and what the next looks like beside them."""

import math
from dataclasses import dataclass, field, replace
from enum import Enum

from autoguard import thresholds as t
from autoguard.predict import stats
from autoguard.predict.observation import Observation
from autoguard.predict.spike import SIGNALS, Spike


class Step(Enum):
    NORMAL = "normal"
    OVERFLOW = "an overflow that the loss scaler handles"
    NAN_LOSS = "a non-finite loss with finite gradients"
    ABSURD = "a loss far above an untrained model's"
    NON_FINITE = "a non-finite gradient"


@dataclass(slots=True)
class Recent:
    """Only steps that are trained on come into it.

    Attributes:
        first: The untrained model's loss.
        peak: The largest usual gradient norm. It halves over the run's age.
        spike_signals: Those of its last spikes, which fade with each step.
        streak: Steps in a row that were absurd or not finite.
        blamed: Older weights have passed the last of them.
        unusable: Overflows or batches with no targets, in a row. A few are harmless.
    """

    age: int = 0
    first: float | None = None
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)
    peak: float = 0.0
    spike_signals: list[float] = field(default_factory=lambda: [0.0] * len(SIGNALS))
    streak: int = 0
    blamed: bool = False
    unusable: int = 0

    def screen(self, seen: Observation, caution: float, known_loss: float = 0.0) -> Step:
        """`caution` multiplies the thresholds. No loss up to a `known_loss` is absurd."""
        loss, norm = seen.loss, seen.grad_norm
        if norm is not None and not math.isfinite(norm) and not seen.overflow:
            return Step.NON_FINITE
        if loss is not None and not math.isfinite(loss):
            return Step.NON_FINITE if norm is None else Step.NAN_LOSS
        steep = norm is None or self._exceeds(norm, t.STEEP)
        is_new = loss is not None and not 0 < loss <= known_loss
        if steep and is_new and self._is_beyond(loss or 0.0, caution * t.ABSURD):
            return Step.ABSURD
        return Step.OVERFLOW if seen.overflow else Step.NORMAL

    def note_spike(self, seen: Observation, sgd_rate: float) -> Spike | None:
        """Call it before `accept`. Returns the step's spike, if it has one."""
        fade, norm = 0.5 ** (1 / t.SPIKE_HALF_LIFE), seen.grad_norm or 0.0
        self.spike_signals = [fade * signal for signal in self.spike_signals]
        if len(self.norms) < 2 or not self._exceeds(norm, t.LEAST_SPIKE):
            return None
        last = self.losses[-t.SPIKE_WINDOW :]
        last += [seen.loss] if seen.loss is not None and math.isfinite(seen.loss) else []
        jump = stats.noise(last) / noise if (noise := self.noise) else 1.0
        spike = Spike(norm / self.usual_norm, jump, self.overshoot(norm, sgd_rate))
        self.spike_signals = list(map(max, self.spike_signals, spike.signals))
        return spike

    def overshoot(self, norm: float, sgd_rate: float) -> float:
        """The spans that SGD's update for such a gradient would take off the loss, if the loss
        kept its slope. No loss can fall by much more than one. Zero under other optimizers."""
        return sgd_rate * norm * norm / span if (span := self.span) else 0.0

    def accept(self, seen: Observation) -> None:
        self.age += 1
        if seen.loss is not None and math.isfinite(seen.loss):
            self.losses.append(seen.loss)
            if self.first is None:
                self.first = seen.loss
            elif len(self.losses) == self.age == t.OPENING_STEPS:
                # The very first may be an outlier.
                self.first = min(self.first, max(self.losses[1:]) + t.ABSURD * abs(seen.loss))
        if seen.grad_norm:
            self.norms.append(seen.grad_norm)
        if self.age % t.BLOCK == 0:
            del self.losses[: -2 * t.BLOCK], self.norms[: -t.HISTORY]
            self.peak = max(self.peak * 0.5 ** (t.BLOCK / self.age), self._high_norm())

    def spans(self, loss: float) -> float:
        """How far a loss lies above the usual one."""
        return (loss - self.level) / span if (span := self.span) else 0.0

    def forget_spikes(self) -> None:
        self.spike_signals = [0.0] * len(SIGNALS)

    def forget_norms(self) -> None:
        self.norms, self.peak = [], 0.0

    def copy(self) -> "Recent":
        return replace(self, losses=self.losses[:], norms=self.norms[:], streak=0, blamed=False)

    @property
    def span(self) -> float:
        """The size of the run's losses. Zero while there are none."""
        if not self.losses:
            return 0.0
        return max(abs(self.first or 0.0), abs(self.level), t.NOISES * self.noise)

    @property
    def level(self) -> float:
        return stats.median(self.losses[-t.BLOCK :])

    @property
    def latest(self) -> float:
        return stats.median(self.losses[-t.FEW :])

    @property
    def noise(self) -> float:
        return stats.noise(self.losses[-2 * t.BLOCK :])

    @property
    def norm(self) -> float:
        return stats.median(self.norms[-t.BLOCK :])

    @property
    def latest_norm(self) -> float:
        return stats.median(self.norms[-t.FEW :])

    @property
    def usual_norm(self) -> float:
        return max(self.peak, self._high_norm())

    def _is_beyond(self, loss: float, spans: float) -> bool:
        # A bound first, as it settles nearly every step with no sorting.
        far = loss - min(self.losses[-t.BLOCK :], default=loss) > spans * abs(self.first or 0.0)
        return far and self.spans(loss) > spans

    def _exceeds(self, norm: float, factor: float) -> bool:
        # The peak first, as it settles nearly every step with no sorting.
        return not norm <= factor * self.peak and not norm <= factor * (self.usual_norm or math.inf)

    def _high_norm(self) -> float:
        """Once they are many, a burst cannot move it."""
        norms = sorted(self.norms)
        return norms[-1 - len(norms) // t.FEW] if norms else 0.0
