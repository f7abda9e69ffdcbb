"""Watches the size of the updates, which shows a rate that is too high before the loss does."""

from dataclasses import dataclass, field

from autoguard.predict import stats

# Sizes are |change| / |weights| for one step, so they have no unit. Small models at their best
# rates settle at 1% to 2%, and large ones far lower.
HOT = 0.03
SAFE = 0.025
SAFE_AT_FIRST = 0.05  # the first updates of a run are its largest
COOL = 0.02
VIOLENT = 0.2  # leaves little of the initialisation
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
    """

    sizes: list[float] = field(default_factory=list)
    since: int | None = None
    safe_rate: float = 0.0
    onset_rate: float = 0.0
    first: float = 0.0

    @property
    def size(self) -> float:
        return stats.quantile(self.sizes, 0.49) if self.sizes else 0.0

    def add(self, step: int, size: float, rate: float) -> None:
        if not self.first and rate > 0:
            self.first = size / rate
        first = not self.sizes
        self.sizes = [*self.sizes[1 - SAMPLES :], size]
        if self.since is None and self.size > HOT and rate > 0:
            self.since = max(step - (1 if first else YOUNG_STRIDE * SAMPLES), 0)
            self.onset_rate = rate
            self.safe_rate = rate * min((SAFE_AT_FIRST if first else SAFE) / self.size, 1.0)

    def note_progress(self, step: int, rate: float) -> None:
        """Heat is forgiven once it has passed, or has long done no harm at a steady rate."""
        if self.since is not None:
            steady = step - self.since > TOLERATED_STEPS and rate <= self.onset_rate
            self.since = None if self.size <= COOL or steady else self.since


def sample_due(count: int) -> bool:
    return (
        count <= EVERY_STEP_UNTIL or count % (YOUNG_STRIDE if count < YOUNG_STEPS else STRIDE) == 0
    )
