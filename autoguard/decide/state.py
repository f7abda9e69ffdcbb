"""What the policy remembers. It lives outside the snapshots, and goes into checkpoints."""

from dataclasses import dataclass, field
from enum import IntEnum

from autoguard.decide.budgets import Budgets
from autoguard.decide.ceiling import Ceiling
from autoguard.decide.trial import Trial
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
        familiar_loss: The data has twice been the cause of a loss this high, so it is no alarm.
    """

    predictor: Predictor = field(default_factory=Predictor)
    ceiling: Ceiling = field(default_factory=Ceiling)
    alert: Alert = Alert.CALM
    alert_since: int = 0
    clip_norm: float | None = None
    waited: int | None = None
    unusable: int = 0
    familiar_loss: float | None = None


@dataclass(slots=True)
class Relapse:
    """The last rollback that stood, and how many came just before it."""

    step: int
    to_step: int
    count: int
    furthest: int  # how deep the run had come


@dataclass(slots=True)
class PolicyState:
    """All of it.

    Attributes:
        calm_since: The step of the last heavy remedy or relaxation.
        next_snapshot: The depth at which the next snapshot is due.
        anchor_depth: The depth at the last re-baseline; snapshots come faster soon after one.
        shifts: The loss at the first and the last re-baselines since the loss last recovered.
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
