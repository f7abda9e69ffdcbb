"""What the policy remembers. It lives outside the snapshots, so that no retry is the same twice."""

from dataclasses import dataclass, field
from operator import mul

from autoguard import thresholds as t
from autoguard.decide.budgets import Backoff, Budgets
from autoguard.decide.ceiling import Ceiling
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory
from autoguard.predict.progress import Progress
from autoguard.predict.recent import Recent


@dataclass(slots=True)
class Incident:
    """A high loss that is being given time to heal.

    Attributes:
        since: The step at which it was noticed.
        sudden: The loss jumped, and did not creep up.
        gaps: At each look, by how much the live weights were worse than the best snapshot.
        peak: The largest rise of the loss in the meantime.
        is_damage: Shown to be so, with no remedy to be had.
    """

    since: int
    sudden: bool = False
    gaps: list[float] = field(default_factory=list)
    peak: float = 0.0
    is_damage: bool = False


@dataclass(slots=True)
class Trial:
    """A remedy that must beat the state that it replaced, which is the history's `rival`.

    Attributes:
        began: The count of updates of the weights that it began from.
        ends: The same, at its verdict.
        ceiling: The rates before it.
        ahead: As far as is known, the remedy is the better of the two.
        edited: The rival holds an edit that no snapshot does.
        leads: At its last steps, by how much.
    """

    began: int
    ends: int
    ceiling: Ceiling
    ahead: bool
    edited: bool = False
    leads: list[float] = field(default_factory=list)


@dataclass(slots=True)
class RunState:
    """All of it.

    Attributes:
        recents: For each objective, by the index of its optimizer.
        last_turns: The same: the step at which it last had one.
        lead: The objective whose progress is followed.
        slopes: The readings that tell whether the loss can judge. None for one that is not clean.
        cannot_judge: The last verdict on that.
        too_fast: The weights have moved far for nothing, and that has yet to be answered.
        outliers: The recent steps that had one.
        swing: A rise of the loss that the data keeps causing. It halves over the run's age.
        repeats: Rollbacks in a row that led to no progress.
        mobility: Each group's move for one unit of its rate, as the run's start shows it.
        decay: The last sum of the weight decays.
        weight_norm: The size of all the weights at the last check, and their age then.
        next_snapshot: The count of updates at which one is due.
        edit_pending: The user has edited the model, and no usable step has followed yet.
        expects_change: The same, for a change that they have announced.
        dead: In `observe` mode, the run went non-finite and has not come back.
        tried: How often each action was taken since the last long calm.
        said: What has happened at least once, of the things that count only the first time.
    """

    recents: dict[int, Recent] = field(default_factory=dict)
    last_turns: dict[int, int] = field(default_factory=dict)
    lead: int = 0
    progress: Progress = field(default_factory=Progress)
    ceiling: Ceiling = field(default_factory=Ceiling)
    budgets: Budgets = field(default_factory=Budgets)
    backoff: Backoff = field(default_factory=Backoff)
    history: SnapshotHistory = field(default_factory=SnapshotHistory)
    incident: Incident | None = None
    trial: Trial | None = None
    slopes: list[float | None] = field(default_factory=list)
    cannot_judge: bool = False
    too_fast: bool = False
    outliers: list[int] = field(default_factory=list)
    swing: float = 0.0
    repeats: int = 0
    mobility: list[float] = field(default_factory=list)
    decay: float | None = None
    weight_norm: tuple[float, int] = (0.0, 0)
    next_snapshot: int = 0
    edit_pending: bool = False
    expects_change: bool = False
    dead: bool = False
    risk: float = 0.0
    tried: dict[str, int] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)

    @property
    def expected_move(self) -> float:
        """At the present rates, going by the run's start."""
        return max(map(mul, self.ceiling.rates, self.mobility), default=0.0)

    def has_several_losses(self, step: int) -> bool:
        """That take turns, as in a GAN."""
        return sum(step - turn < t.HISTORY for turn in self.last_turns.values()) > 1

    def sound_snapshot(self) -> Snapshot | None:
        """The one to answer a fault from. While the loss is high, the newest may be spoilt too."""
        return self.history.best() if self.incident else self.history.newest()

    def first_time(self, event: str) -> bool:
        if is_new := event not in self.said:
            self.said.append(event)
        return is_new

    def new_snapshot(
        self, step: int, updates: int, keep: Snapshot | None = None
    ) -> Snapshot | None:
        """The caller files it, or makes it the rival."""
        if (key := self.history.new_key(updates, keep)) is None:
            return None
        recents = {index: recent.copy() for index, recent in self.recents.items()}
        return Snapshot(key, step, updates, recents, self.progress.copy())

    def end_suspicion(self) -> None:
        self.incident, self.too_fast = None, False

    def end_trial(self) -> None:
        self.trial = self.history.rival = None
