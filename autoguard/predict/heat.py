"""Watches the size of the updates, which shows a rate that is too high before the loss does."""

from dataclasses import dataclass, field

from autoguard.predict import stats
from autoguard.predict.baseline import FIRST_STEPS, Baseline
from autoguard.predict.observation import Observation

# Sizes are |change| / |weights| for one step, so they have no unit. Small models at their best
# rates settle at 1% to 2%, and large ones far lower.
HOT = 0.03
SAFE = 0.02
# Adam's first update is its largest. SGD's grow with the gradient and the momentum.
SAFE_AT_FIRST, SAFE_AT_FIRST_SGD = 0.05, 0.015
COOL = 0.02
VIOLENT = 0.2  # leaves little of the initialisation
SWAMPING = 2.0  # times the first weights; at their best rates small models stay below a half
HARMED = 1.5  # times the first loss
WARM = 0.001  # a sound fine-tune stays below this
SAMPLES = 3  # their median is the size
EVERY_STEP_UNTIL = 8
TOLERATED_STEPS = 48
YOUNG_STEPS = 256
YOUNG_STRIDE, STRIDE = 4, 16  # steps between samples


@dataclass(slots=True)
class Heat:
    """How large the updates are, and since when they have been too large.

    Attributes:
        sizes: The last samples.
        since: The step at which updates grew hot. None once the loss has improved on cool ones.
        onset_rate: The rate that they had then.
        first: The size of the first update, for each unit of the rate.
        safe_rate: The rate that would have kept them cool then.
        has_scale: `first` holds for any rate, as under Adam, and the weights did not begin at
            next to nothing. It then says how large a step is beside sound weights.
        rate: The rate of the last update, which is the one that the next sample measures.
    """

    sizes: list[float] = field(default_factory=list)
    since: int | None = None
    safe_rate: float = 0.0
    onset_rate: float = 0.0
    first: float = 0.0
    has_scale: bool = False
    rate: float = 0.0

    @property
    def size(self) -> float:
        return stats.quantile(self.sizes, 0.49) if self.sizes else 0.0

    @property
    def exceeds_weights(self) -> bool:
        """One update is larger than the weights that it changes."""
        return self.size > 1

    def follow(self, seen: Observation, rate: float, base: Baseline) -> None:
        if seen.update_size is not None and self.rate > 0:
            self._add(seen.step, seen.update_size, seen.proportional)
        if self.sizes and base.count <= FIRST_STEPS and not seen.proportional:
            # An update larger than the weights that does no harm only shows that they were tiny.
            harmed = seen.loss is not None and seen.loss > HARMED * abs(base.start_loss)
            self.has_scale |= harmed or (len(self.sizes) == 1 and self.size < 1)
        self.rate = rate

    def is_swamping(self, caution: float = 1.0) -> bool:
        """Such steps swell the weights so fast that they soon look cool."""
        return self.has_scale and self.first * self.rate > caution * SWAMPING

    def _add(self, step: int, size: float, proportional: bool) -> None:
        first = not self.sizes
        self.first = size / self.rate if first else self.first
        self.sizes = [*self.sizes[1 - SAMPLES :], size]
        if self.since is None and self.size > HOT:
            self.since = max(step - (1 if first else YOUNG_STRIDE * SAMPLES), 0)
            safe = SAFE if not first else SAFE_AT_FIRST_SGD if proportional else SAFE_AT_FIRST
            self.onset_rate, self.safe_rate = self.rate, self.rate * min(safe / self.size, 1.0)

    def note_progress(self, step: int, rate: float) -> None:
        """Heat is forgiven once it has passed, or has long done no harm at a steady rate."""
        if self.since is not None and not (self.is_swamping() and step - self.since < YOUNG_STEPS):
            steady = step - self.since > TOLERATED_STEPS and rate <= self.onset_rate
            self.since = None if self.size <= COOL or steady else self.since


def sample_due(count: int) -> bool:
    return (
        count <= EVERY_STEP_UNTIL or count % (YOUNG_STRIDE if count < YOUNG_STEPS else STRIDE) == 0
    )
