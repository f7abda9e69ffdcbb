"""Which snapshots exist, which are trusted, and which to go back to. It holds no tensors."""

import math
from dataclasses import dataclass, field
from functools import partial

from autoguard.predict.predictor import Predictor

SLOTS = 5
PROBATION = 8  # calm steps before a snapshot is trusted


@dataclass(slots=True, eq=False)
class Entry:
    """One snapshot.

    Attributes:
        key: Names the tensors in the store.
        step: The state is from before this step.
        depth: The updates that its weights have had.
        predictors: The statistics as they were, for each channel.
        rates: The effective rates as they were, for each channel and group.
        losses: The first losses on these weights, for each channel.
        calm: Calm steps since it was taken.
    """

    key: int
    step: int
    depth: int
    predictors: list[Predictor]
    rates: list[list[float]]
    trusted: bool = False
    losses: dict[int, list[float]] = field(default_factory=dict)
    calm: int = 0

    def loss(self, channel: int) -> float | None:
        losses = sorted(self.losses.get(channel, ()))
        return losses[len(losses) // 2] if losses else None


@dataclass
class Ledger:
    """`entries` are oldest first. `stash` is the key of the state that a rollback set aside."""

    max_age: int
    slots: int = SLOTS
    entries: list[Entry] = field(default_factory=list)
    stash: int | None = None
    _next_key: int = 0

    def keys(self) -> set[int]:
        return {entry.key for entry in self.entries} | ({self.stash} - {None})  # type: ignore[return-value]

    def trusted(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.trusted]

    def newest_trusted_key(self) -> int | None:
        return next((entry.key for entry in reversed(self.entries) if entry.trusted), None)

    def new_key(self, step: int, keep: Entry | None = None) -> int | None:
        """Makes room for one more snapshot, if there can be any."""
        while len(self.entries) >= self.slots:
            others = [entry for entry in self.entries if entry is not keep]
            if not others:
                return None
            self.entries.remove(min(others, key=partial(self._worth, step, self.best())))
        self._next_key += 1
        return self._next_key

    def before(self, onset: int, step: int) -> Entry | None:
        """The newest trusted snapshot from before the trouble, or the oldest if none is."""
        # With one slot a snapshot has no rival, so it serves even while on probation.
        usable = self.trusted() or self.entries
        usable = [entry for entry in usable if step - entry.step <= self.max_age] or usable[-1:]
        earlier = [entry for entry in usable if entry.step <= onset]
        return earlier[-1] if earlier else next(iter(usable), None)

    def best(self) -> Entry | None:
        """The newest trusted snapshot whose loss is within noise of the lowest."""
        usable = self.trusted() or self.entries
        scored = [(loss, entry) for entry in usable if (loss := entry.loss(0)) is not None]
        if not scored or any(p.adversarial for p in scored[-1][1].predictors):
            return usable[-1] if usable else None
        lowest, entry = min(scored, key=lambda pair: pair[0])
        noise = entry.predictors[0].baseline.best.noise if entry.predictors else 0.0
        return [entry for loss, entry in scored if loss <= lowest + noise][-1]

    def drop_after(self, kept: Entry) -> None:
        self.entries = [entry for entry in self.entries if entry.step <= kept.step]

    def lose(self, keys: set[int]) -> str:
        """These did not fit in memory, so no more than the rest will. Returns the warning."""
        self.entries = [entry for entry in self.entries if entry.key not in keys]
        self.stash = None if self.stash in keys else self.stash
        self.slots = len(self.entries)
        left = f"at most {self.slots} will be kept" if self.slots else "there will be no rollback"
        return f"a snapshot does not fit in memory, so {left}; snapshot_memory_gb sets the budget"

    def _worth(self, step: int, best: Entry | None, entry: Entry) -> float:
        """The gap that its loss would leave, by ratio of ages: that spaces them geometrically."""
        if not entry.trusted:
            return -1.0
        trusted = self.trusted()
        index = trusted.index(entry)
        if entry is trusted[-1]:
            return math.inf
        if entry is best:
            return 1e9
        if step - entry.step > self.max_age:
            return 0.0
        if index == 0:
            return 1e6
        return (step - trusted[index - 1].step) / (step - trusted[index + 1].step + 1)
