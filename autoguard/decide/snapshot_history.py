"""Which snapshots exist, which are trusted, and which to go back to. It holds no tensors."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from autoguard.predict.predictor import Predictor
from autoguard.thresholds import FORGIVE_STEPS, SLOTS


@dataclass(slots=True, eq=False)
class Snapshot:
    """One saved state.

    Attributes:
        key: Names the tensors in the store.
        step: The state is from before this step.
        updates: Those that its weights have had.
        predictors: The statistics as they were, for each optimizer.
        probation: The steps with no fault that it still needs to be trusted.
        good: The loss was at its best around it.
        abandoned: The run has left it behind. It is kept for a stop, as the best so far.
        on_old_data: The data has changed since, so its loss cannot be set against today's.
    """

    key: int
    step: int
    updates: int
    predictors: list[Predictor]
    probation: int = 0
    good: bool = False
    abandoned: bool = False
    on_old_data: bool = False


@dataclass
class SnapshotHistory:
    """`snapshots` are oldest first. `stash` is the live state that an experiment set aside."""

    slots: int = SLOTS
    snapshots: list[Snapshot] = field(default_factory=list)
    stash: Snapshot | None = None
    last_key: int = 0

    def keys(self) -> set[int]:
        return {snapshot.key for snapshot in (*self.snapshots, self.stash) if snapshot is not None}

    def usable(self) -> list[Snapshot]:
        """Those that the run may go back to. With one slot, even one on probation has no rival."""
        own = [snapshot for snapshot in self.snapshots if not snapshot.abandoned]
        return [snapshot for snapshot in own if not snapshot.probation] or own

    def newest_trusted_key(self) -> int | None:
        return usable[-1].key if (usable := self.usable()) else None

    def best(self) -> Snapshot | None:
        """The newest from a time when the loss was at its best."""
        usable = self.usable()
        return next((each for each in reversed(usable) if each.good), usable[0] if usable else None)

    def best_ever(self) -> Snapshot | None:
        """The same, unless the run has left a better one behind."""
        return next((each for each in self.snapshots if each.abandoned), self.best())

    def on_probation(self) -> Snapshot | None:
        return self.snapshots[-1] if self.snapshots and self.snapshots[-1].probation else None

    def add(
        self, step: int, updates: int, predictors: list[Predictor], keep: Snapshot | None = None
    ) -> Snapshot | None:
        """Makes room for one more, if there can be any. The caller files it, or stashes it."""
        while len(self.keys()) >= self.slots:
            if not (others := [each for each in self.snapshots if each is not keep]):
                return None
            self.snapshots.remove(min(others, key=lambda each: self._worth(each, updates)))
        self.last_key += 1
        return Snapshot(self.last_key, step, updates, [each.copy() for each in predictors])

    def trust(self, snapshot: Snapshot, good: bool) -> None:
        snapshot.good = good
        if good:
            self.snapshots = [s for s in self.snapshots if not _is_surpassed(s, snapshot)]

    def go_back_to(self, target: Snapshot) -> None:
        """Forgets all that came after it, except the best."""
        best, step = self.best_ever(), target.step
        if best is not None and best.step > step:
            best.abandoned = True
        self.snapshots = [each for each in self.snapshots if each.step <= step or each is best]

    def leave_best_behind(self) -> None:
        """The run goes on at a level that says nothing of its weights."""
        if (best := self.best_ever()) is not None and len(self.usable()) > 1:
            best.abandoned = True

    def note_new_data(self) -> None:
        for each in self.snapshots:
            each.on_old_data = True

    def bring_back(self, stash: Snapshot) -> None:
        """A rollback is undone. What the run made since then is forgotten."""
        self.snapshots = [each for each in self.snapshots if each.step <= stash.step]
        for each in self.snapshots:
            each.abandoned = False
        stash.good = True
        self.snapshots.append(stash)

    def lose(self, keys: Collection[int]) -> None:
        self.snapshots = [each for each in self.snapshots if each.key not in keys]
        self.stash = None if self.stash is None or self.stash.key in keys else self.stash

    def _worth(self, snapshot: Snapshot, updates: int) -> tuple[int, float]:
        usable = self.usable()
        if snapshot is self.best():
            return 5, 0.0
        if snapshot.abandoned:
            return 3, 0.0
        if snapshot not in usable:
            return 0, 0.0
        if snapshot is usable[-1]:
            return 4, 0.0
        if snapshot is usable[0]:
            return 2, 0.0
        # The gap that its loss would leave, by ratio of ages: that spaces them geometrically.
        index = usable.index(snapshot)
        older, newer = usable[index - 1], usable[index + 1]
        return 1, math.log((updates - older.updates + 1) / (max(updates - newer.updates, 0) + 1))


def _is_surpassed(old: Snapshot, new: Snapshot) -> bool:
    """An abandoned snapshot is kept until the run has a lower loss, or has come twice as far."""
    if not old.abandoned:
        return False
    before, now = (each.predictors[0].assessment.recent.loss for each in (old, new))
    return now <= before or new.updates > old.updates + max(old.updates, FORGIVE_STEPS)
