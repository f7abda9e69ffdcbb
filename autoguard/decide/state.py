"""What the policy remembers. It lives outside the snapshots, and goes into checkpoints."""

from dataclasses import dataclass, field
from enum import IntEnum

from autoguard.decide.budgets import Budgets
from autoguard.decide.ceiling import Ceiling
from autoguard.predict.predictor import Predictor


class Alert(IntEnum):
    """How far up the ladder a rising risk has led."""

    CALM = 0
    WARNED = 1
    TIGHTENED = 2


@dataclass(slots=True)
class Channel:
    """One optimizer.

    Attributes:
        alert_since: The step of the last move on the ladder.
        clip_norm: The tightened clip norm, if there is one.
        waited: Steps skipped in a row since the data was found to be at fault; None otherwise.
        unusable: Overflows or empty batches in a row. Each is harmless, but not for ever.
    """

    predictor: Predictor = field(default_factory=Predictor)
    ceiling: Ceiling = field(default_factory=Ceiling)
    alert: Alert = Alert.CALM
    alert_since: int = 0
    clip_norm: float | None = None
    waited: int | None = None
    unusable: int = 0


@dataclass(slots=True)
class Trial:
    """A rollback on trial: updates are held while fresh batches meet the restored weights.

    Attributes:
        channel: Whose loss is judged.
        reason: Why the rollback was made.
        steps: The most batches that are tried.
        line: A held loss above this is as bad as before: the data has changed.
        live_loss: The loss on the weights that were set aside; None if it was not finite.
        wild: The batches were too wild to train on.
        cut_to: The rate to cut to if the weights were at fault.
        depth: The depth of the weights that were set aside.
        predictors: Their statistics.
        losses: The held losses so far.
    """

    channel: int
    reason: str
    steps: int
    line: float
    live_loss: float | None
    wild: bool
    cut_to: float | None
    depth: int
    predictors: list[Predictor]
    losses: list[float] = field(default_factory=list)


@dataclass(slots=True)
class Relapse:
    """The last rollback that stood, and how many came just before it."""

    step: int
    to_step: int
    count: int


@dataclass(slots=True)
class PolicyState:
    """Attributes:
    calm_since: The step of the last heavy remedy or relaxation.
    next_snapshot: The depth at which the next snapshot is due.
    anchor_depth: The depth at the last re-baseline; snapshots come faster soon after one.
    shifts: The loss at each of the last re-baselines, while each was above the one before.
    dead: In `observe` mode, the run went non-finite and has not come back.
    tried: How often each remedy was used since the last long calm.
    """

    channels: list[Channel] = field(default_factory=list)
    budgets: Budgets = field(default_factory=Budgets)
    trial: Trial | None = None
    relapse: Relapse | None = None
    calm_since: int = 0
    next_snapshot: int = 0
    anchor_depth: int = 0
    shifts: list[float] = field(default_factory=list)
    dead: bool = False
    tried: dict[str, int] = field(default_factory=dict)
