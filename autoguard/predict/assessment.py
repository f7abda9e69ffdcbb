"""What the predictor hands to the policy."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from autoguard.predict.stats import decades
from autoguard.thresholds import DAMAGE, LEARNT, POOR, SHORT_WINDOW, STREAK, WINDOW


class Step(Enum):
    """What one step looks like."""

    NORMAL = "normal"
    OVERFLOW = "an overflow that the loss scaler handles"
    NAN_LOSS = "a non-finite loss with finite gradients"
    SPIKE = "a gradient far above any usual one"
    WILD = "a loss far above an untrained model's"
    OUTLIER = "a loss that no real data gives"
    NON_FINITE = "a non-finite gradient"
    CORRUPT = "non-finite weights or optimizer state"
    LEAP = "weights that grew many times over at once"
    FIRST_SPIKE = "a first gradient far above those that followed"


BAD_STEPS = (Step.WILD, Step.OUTLIER, Step.NON_FINITE)
BAD_STATE = (Step.CORRUPT, Step.LEAP, Step.FIRST_SPIKE)


class Level(NamedTuple):
    """A stretch of steps.

    Attributes:
        loss: The median.
        noise: Its standard deviation.
        norm: The median gradient norm.
        high_norm: Its upper quantile, which moves first when norms turn erratic.
        rate: The last learning rate.
        mobility: The update size, on the first weights, for each unit of the rate. 0 if unknown.
        growth: The size of the weights, over their first.
    """

    loss: float = 0.0
    noise: float = 0.0
    norm: float = 0.0
    high_norm: float = 0.0
    rate: float = 0.0
    mobility: float = 0.0
    growth: float = 1.0


UNKNOWN = Level()


class Assessment(NamedTuple):
    """One optimizer's run as it stands.

    Attributes:
        age: Updates so far.
        has_loss: Whether the loss is known. Without it, every figure of the loss is zero.
        latest: The median loss of the last few steps.
        recent: The last window.
        earlier: The median loss of the window before it.
        best: The window with the lowest loss since the last re-baseline.
        untrained: The first loss.
        gain: How far the loss has fallen from it.
        signed: The loss was negative from the start, as a policy gradient's surrogate is.
        top_rate: The highest rate at which the loss has been at its best.
        steady_rate: The same, among rates that were not rising; or else the first of those.
        tried_rate: The highest rate until `CLIMB` steps ago.
        risk: The chance that the run, left alone, visibly fails within the risk's horizon.
        signals: What that is estimated from.
    """

    age: int = 0
    has_loss: bool = False
    latest: float = 0.0
    recent: Level = UNKNOWN
    earlier: float = 0.0
    best: Level = UNKNOWN
    untrained: float = 0.0
    gain: float = 0.0
    signed: bool = False
    top_rate: float = 0.0
    steady_rate: float = 0.0
    tried_rate: float = 0.0
    risk: float = 0.0
    signals: Mapping[str, float] = {}

    @property
    def unit(self) -> float:
        """What damage is a share of: the gain, or where that is small, the loss's own size."""
        return max(self.gain, abs(self.best.loss) / 2, STREAK * self.best.noise)

    @property
    def update_size(self) -> float:
        """Of the last updates, as a share of the first weights. Zero if it was not measured."""
        return self.recent.mobility * self.recent.rate

    @property
    def rise(self) -> float:
        return self.recent.loss - self.best.loss

    @property
    def loss(self) -> float:
        """Less noisy than the last few losses, and less late than the window."""
        return self.latest / 2 + self.recent.loss / 2

    @property
    def climb(self) -> float:
        """The decades by which the rate has passed all earlier ones, of late."""
        return decades(self.recent.rate, self.tried_rate)

    @property
    def past_steady(self) -> float:
        """A climbing rate over the steady one that it has left. Zero for any other rate."""
        return self.recent.rate / self.steady_rate if self.climb and self.steady_rate else 0.0

    @property
    def is_high(self) -> bool:
        """The loss has risen by more than noise, and by enough to matter."""
        return self.rise > self._margin or self.latest - self.best.loss > STREAK * self._margin

    @property
    def has_jumped(self) -> bool:
        """The last few losses stand far above the window, or in the first steps, above the best."""
        usual = self.recent.loss if self.age > WINDOW // 2 else self.best.loss + self.unit / 2
        return self.latest - usual > max(2 * self._margin, STREAK * self.recent.noise)

    def stands_out(self, loss: float | None) -> bool:
        known = loss is not None and self.age > SHORT_WINDOW
        return known and (loss or 0.0) - self.recent.loss > STREAK * self.recent.noise

    @property
    def has_healed(self) -> bool:
        return not self.is_high and self.rise < self._margin / 2

    @property
    def _margin(self) -> float:
        return max(DAMAGE * self.unit, self.best.noise)

    @property
    def is_at_best(self) -> bool:
        return not self.is_high and self.rise <= max(self.best.noise, DAMAGE * self.unit / 4)

    @property
    def is_falling(self) -> bool:
        return self.earlier - self.recent.loss > self.recent.noise / 2

    @property
    def has_learnt(self) -> bool:
        return self.gain > max(self.best.noise, LEARNT * abs(self.untrained))

    @property
    def is_poor(self) -> bool:
        return self.recent.loss > POOR * self.untrained

    @property
    def is_untrained(self) -> bool:
        """The loss is about what an untrained model gives."""
        return abs(self.recent.loss - self.untrained) < self.unit / 4
