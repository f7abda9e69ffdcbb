"""The phases of a run. Each keeps its own state, looks at a step, and returns actions.

| phase    | entered when                         | does                                |
|----------|--------------------------------------|-------------------------------------|
| healthy  |                                      | watches the loss and the updates    |
| at risk  | the risk passes its threshold        | clips the gradient until it is calm |
| suspect  | the loss is high                     | evaluates batches on older weights  |
| trial    | a rollback has replaced the weights  | compares the new ones with those    |
| cooldown | a remedy was kept, or lost its trial | waits, and then eases a cut         |

A remedy can itself go wrong, so a run may be at risk or suspect in a trial or a cooldown.
"""

from dataclasses import dataclass, field

from autoguard.decide.divergence import DivergenceCheck
from autoguard.decide.phases.at_risk import AtRisk
from autoguard.decide.phases.cooldown import Cooldown
from autoguard.decide.phases.healthy import Healthy
from autoguard.decide.phases.suspect import Suspect
from autoguard.decide.phases.trial import Trial
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory


@dataclass(slots=True)
class Phases:
    """Where the run is. `healthy` and `cooldown` remember things from one turn to their next."""

    healthy: Healthy = field(default_factory=Healthy)
    at_risk: dict[int, AtRisk] = field(default_factory=dict)  # by the optimizer's index
    suspect: Suspect | None = None
    trial: Trial | None = None
    cooldown: Cooldown = field(default_factory=Cooldown)
    divergence: DivergenceCheck = field(default_factory=DivergenceCheck)

    def clip_limit(self, optimizer: int) -> float | None:
        """None unless the guard's clip has changed a gradient."""
        return self.at_risk[optimizer].logged if optimizer in self.at_risk else None

    def end_suspicion(self) -> None:
        self.suspect, self.healthy.too_fast = None, False

    def end_trial(self, history: SnapshotHistory) -> None:
        self.trial = history.pre_rollback_state = None

    def sound_snapshot(self, history: SnapshotHistory) -> Snapshot | None:
        """The one to answer a fault from. While the loss is high, the newest may be spoilt too."""
        return history.best() if self.suspect else history.newest()
