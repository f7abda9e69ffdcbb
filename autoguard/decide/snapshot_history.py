"""Which snapshots exist, which are trusted, and which to go back to. It holds no tensors."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from autoguard import thresholds as t
from autoguard.predict.progress import Block, Progress
from autoguard.predict.recent import Recent


@dataclass(slots=True, eq=False)
class Snapshot:
    """One saved state.

    Attributes:
        key: Names the tensors in the store.
        step: The state is from before this step.
        updates: Those that its weights have had.
        recents: The statistics as they were, for each objective.
        progress: The same.
        probation: The steps with no fault that it still needs to be trusted.
        block: The one around it.
        good: The loss was at its best around it.
        is_loaded: It is the state of a resume, which may hold damage that had yet to show.
    """

    key: int
    step: int
    updates: int
    recents: dict[int, Recent]
    progress: Progress
    probation: int = 0
    block: Block | None = None
    good: bool = False
    is_loaded: bool = False


@dataclass
class SnapshotHistory:
    """`snapshots` are oldest first. A trial sets the `pre_rollback_state` aside."""

    slots: int = field(default_factory=lambda: t.SLOTS)
    snapshots: list[Snapshot] = field(default_factory=list)
    pre_rollback_state: Snapshot | None = None
    last_key: int = 0

    def keys(self) -> set[int]:
        return {
            snapshot.key
            for snapshot in (*self.snapshots, self.pre_rollback_state)
            if snapshot is not None
        }

    def usable(self) -> list[Snapshot]:
        """Those that the run may go back to. With one slot, even one on probation has no equal."""
        return [snapshot for snapshot in self.snapshots if not snapshot.probation] or self.snapshots

    def newest(self) -> Snapshot | None:
        return next(reversed(self.usable()), None)

    def best(self) -> Snapshot | None:
        """The newest from a time when the loss was at its best."""
        usable = self.usable()
        return next((each for each in reversed(usable) if each.good), usable[0] if usable else None)

    def on_probation(self) -> Snapshot | None:
        return self.snapshots[-1] if self.snapshots and self.snapshots[-1].probation else None

    def new_key(self, updates: int, keep: Snapshot | None = None) -> int | None:
        """Makes room for one more, if there can be any."""
        while len(self.keys()) >= self.slots:
            if not (others := [each for each in self.snapshots if each is not keep]):
                return None
            self.snapshots.remove(min(others, key=lambda each: self._worth(each, updates)))
        self.last_key += 1
        return self.last_key

    def forget_after(self, target: Snapshot) -> None:
        self.snapshots = [each for each in self.snapshots if each.step <= target.step]

    def lose(self, keys: Collection[int]) -> None:
        self.snapshots = [each for each in self.snapshots if each.key not in keys]
        if self.pre_rollback_state is not None and self.pre_rollback_state.key in keys:
            self.pre_rollback_state = None

    def _worth(self, snapshot: Snapshot, updates: int) -> tuple[int, float]:
        usable = self.usable()
        if snapshot not in usable:
            return 0, 0.0
        for worth, kept in ((4, self.best()), (3, usable[-1]), (2, usable[0])):
            if snapshot is kept:
                return worth, 0.0
        # The gap that its loss would leave, by ratio of ages: that spaces them geometrically.
        index = usable.index(snapshot)
        older, newer = usable[index - 1], usable[index + 1]
        return 1, math.log((updates - older.updates + 1) / (max(updates - newer.updates, 0) + 1))
