"""Every remedy has a budget, so that no run goes on as a zombie."""

from dataclasses import dataclass, field

SKIP_WINDOW = 200  # steps
# Updates beyond the furthest that the run had come, which earn back one remedy.
PROGRESS_PER_ROLLBACK, PROGRESS_PER_CUT = 40, 200


@dataclass(slots=True)
class Budgets:
    """What has been spent.

    Attributes:
        skips: The recent steps that were skipped.
        rollbacks: Spent, less what progress has earned back.
        cuts: The same.
        depth: The updates that the current weights have had. A rollback lowers it.
        furthest: The greatest depth so far.
    """

    skips: list[int] = field(default_factory=list)
    rollbacks: float = 0.0
    cuts: float = 0.0
    depth: int = 0
    furthest: int = 0

    def skip(self, step: int) -> None:
        self.skips = [*self.recent_skips(step), step]

    def recent_skips(self, step: int) -> list[int]:
        return [skipped for skipped in self.skips if step - skipped < SKIP_WINDOW]

    def advance(self) -> None:
        self.depth += 1
        if self.depth > self.furthest:
            self.furthest = self.depth
            if self.rollbacks or self.cuts:
                self.rollbacks = max(self.rollbacks - 1 / PROGRESS_PER_ROLLBACK, 0.0)
                self.cuts = max(self.cuts - 1 / PROGRESS_PER_CUT, 0.0)
