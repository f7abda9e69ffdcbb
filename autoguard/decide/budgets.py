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
