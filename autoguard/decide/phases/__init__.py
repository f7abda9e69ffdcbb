"""The phases of a run. Each keeps its own state, looks at a step, and returns actions.

| phase    | entered when                         | does                                |
|----------|--------------------------------------|-------------------------------------|
| healthy  |                                      | watches the loss and the updates    |
| suspect  | the loss is high                     | evaluates batches on older weights  |
| trial    | a rollback has replaced the weights  | compares the new ones with those    |
| cooldown | a remedy was kept, or lost its trial | waits, and then eases a cut         |

A remedy can itself go wrong, so a run may be suspect during a trial or a cooldown.
"""

from dataclasses import dataclass, field

from autoguard.decide.phases.cooldown import Cooldown
from autoguard.decide.phases.healthy import Healthy
from autoguard.decide.phases.suspect import Suspect
from autoguard.decide.phases.trial import Trial
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory


@dataclass(slots=True)
class Phases:
    """Where the run is. `healthy` and `cooldown` remember things from one turn to their next."""

    healthy: Healthy = field(default_factory=Healthy)
    suspect: Suspect | None = None
    trial: Trial | None = None
    cooldown: Cooldown = field(default_factory=Cooldown)

    def end_suspicion(self) -> None:
        self.suspect, self.healthy.too_fast = None, False

    def end_trial(self, history: SnapshotHistory) -> None:
        self.trial = history.pre_rollback_state = None

    def sound_snapshot(self, history: SnapshotHistory) -> Snapshot | None:
        """The one to answer a fault from. While the loss is high, the newest may be spoilt too."""
        return history.best() if self.suspect else history.newest()
