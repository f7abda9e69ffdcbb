"""Every remedy has a budget, so that no run goes on as a zombie."""

from dataclasses import dataclass, field

from autoguard import thresholds as t


@dataclass(slots=True)
class Budgets:
    """What has been spent.

    Attributes:
        skips: The recent steps that were skipped.
        rollbacks: Spent, less what progress has earned back.
        cuts: The same.
        updates: Those that the current weights have had. A rollback lowers it.
        furthest: The most that any weights of this run have had.
    """

    skips: list[int] = field(default_factory=list)
    rollbacks: float = 0.0
    cuts: float = 0.0
    updates: int = 0
    furthest: int = 0

    def skip(self, step: int) -> None:
        self.skips = [*self.recent_skips(step), step]

    def recent_skips(self, step: int) -> list[int]:
        return [skipped for skipped in self.skips if step - skipped < t.SKIP_WINDOW]

    def advance(self) -> None:
        self.updates += 1
        if self.updates > self.furthest:
            self.furthest = self.updates
            if self.rollbacks or self.cuts:
                self.rollbacks = max(self.rollbacks - 1 / t.PROGRESS_PER_ROLLBACK, 0.0)
                self.cuts = max(self.cuts - 1 / t.PROGRESS_PER_CUT, 0.0)


@dataclass(slots=True)
class Backoff:
    """The one wait after a remedy. It doubles while trouble keeps coming.

    Until it is over, new trouble counts as the same, a cut stays, and a lost trial is not repeated.

    Attributes:
        until: A step.
        wait: Its length.
        lost_at: The rate that won the last trial, if the remedy lost it.
    """

    until: int = 0
    wait: int = 0
    lost_at: float | None = None

    def begin(self, step: int, lost_at: float | None = None) -> None:
        """A wait that is still running is only renewed."""
        if step >= self.until:
            self.wait = 2 * self.wait if step < self.until + self.wait else t.WAIT
        self.until, self.lost_at = step + self.wait, lost_at

    def allows_trial(self, step: int, rate: float) -> bool:
        return step >= self.until or self.lost_at is None or rate > 2 * self.lost_at
