"""What the policy remembers. It lives outside the snapshots, so that no retry is the same twice."""

from dataclasses import dataclass, field
from operator import mul
from statistics import median_low

from autoguard import thresholds as t
from autoguard.decide.budgets import Budgets
from autoguard.decide.lr_cap import LRCap
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory
from autoguard.predict.progress import Progress
from autoguard.predict.recent import Recent
from autoguard.predict.trend import Trend


@dataclass(slots=True)
class RunState:
    """All that the phases share.

    Attributes:
        recents: For each objective, by the index of its optimizer.
        last_turns: The same: the step at which it last had one.
        lead: The objective whose progress is followed.
        slopes: The readings that tell whether the loss can judge. None for one that is not clean.
        cannot_judge: The last verdict on that.
        outliers: The recent steps that had one.
        hard_data_loss: A huge loss that older weights had too, on several batches in a row.
        slowdown: By how many times the clip shortened the last block's updates.
        update_per_lr: Each group's relative update for one unit of its rate, in the first steps.
        decay: The last sum of the weight decays.
        weight_norm: The size of all the weights at the last check, and their age then.
        next_snapshot: The count of updates at which one is due.
        edit_size: Of a write to the weights that no usable step has followed yet, in updates.
        harmless_writes: The sizes of the last few that did not move the loss.
        last_write: The step of the newest of those, and the loss before it.
        expects_change: The user has announced a change, and no usable step has followed yet.
        dead: In `observe` mode, the run went non-finite and has not come back.
        trend: What the risk's slow signals were last read from.
        trend_evidence: What they add to the log of its odds.
        has_warned: Of the risk, since that was last low.
        tried: How often each action was taken since the last long calm.
        said: What has happened at least once, of the things that count only the first time.
    """

    recents: dict[int, Recent] = field(default_factory=dict)
    last_turns: dict[int, int] = field(default_factory=dict)
    lead: int = 0
    progress: Progress = field(default_factory=Progress)
    lr_cap: LRCap = field(default_factory=LRCap)
    budgets: Budgets = field(default_factory=Budgets)
    history: SnapshotHistory = field(default_factory=SnapshotHistory)
    slopes: list[float | None] = field(default_factory=list)
    cannot_judge: bool = False
    outliers: list[int] = field(default_factory=list)
    hard_data_loss: float = 0.0
    slowdown: float = 1.0
    update_per_lr: list[float] = field(default_factory=list)
    decay: float | None = None
    weight_norm: tuple[float, int] = (0.0, 0)
    next_snapshot: int = 0
    edit_size: float = 0.0
    harmless_writes: list[float] = field(default_factory=list)
    last_write: tuple[int, float] | None = None
    expects_change: bool = False
    dead: bool = False
    risk: float = 0.0
    trend: Trend | None = None
    trend_evidence: float = 0.0
    has_warned: bool = False
    tried: dict[str, int] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)

    @property
    def expected_update(self) -> float:
        """At the present rates, going by the run's start."""
        return max(map(mul, self.lr_cap.rates, self.update_per_lr), default=0.0)

    @property
    def updates_left_in_block(self) -> int:
        blocks = self.progress.blocks
        return t.BLOCK - self.budgets.updates + (blocks[-1].age if blocks else 0)

    @property
    def edit_pending(self) -> bool:
        return self.edit_size > 0

    @property
    def routine_write(self) -> float:
        """In updates. Up to this size, a write is like those that keep coming, as a clamp's do."""
        if len(self.harmless_writes) < t.ROUTINE_WRITES - 1:
            return 0.0
        return t.LARGER_WRITE * max(median_low(self.harmless_writes), 1.0)

    def has_several_losses(self, step: int) -> bool:
        """That take turns, as in a GAN."""
        return sum(step - turn < t.HISTORY for turn in self.last_turns.values()) > 1

    def first_time(self, event: str) -> bool:
        if is_new := event not in self.said:
            self.said.append(event)
        return is_new

    def new_snapshot(
        self, step: int, updates: int, keep: Snapshot | None = None
    ) -> Snapshot | None:
        """The caller files it, or sets it aside for a trial."""
        if (key := self.history.new_key(updates, keep)) is None:
            return None
        recents = {index: recent.copy() for index, recent in self.recents.items()}
        return Snapshot(key, step, updates, recents, self.progress.copy())
