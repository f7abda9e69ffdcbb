"""What the gate and the phases ask for. Asking changes nothing: `respond` carries it out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from autoguard.decide.snapshot_history import Snapshot


class Finding(NamedTuple):
    """What was seen: a `reason` for programs, and a clause for people."""

    reason: str
    text: str

    def adding(self, more: str, reason: str | None = None) -> "Finding":
        return Finding(reason or self.reason, self.text + more)


@dataclass(frozen=True)
class Log:
    """A decision that leaves the model alone."""

    action: str
    finding: Finding
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Skip:
    finding: Finding


@dataclass(frozen=True)
class LeaveToScaler:
    """The gradient overflowed, so the loss scaler skips the step and lowers its scale."""


@dataclass(frozen=True)
class TightenClip:
    """The risk is high: the objective is at risk from now on."""

    limit: float


@dataclass(frozen=True)
class Clip:
    """This step's gradient. There is a `finding` when a new limit first changes one."""

    limit: float
    finding: Finding | None = None
    evidence: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoosenClip:
    """To this limit. None lets go of it."""

    finding: Finding
    limit: float | None


@dataclass(frozen=True)
class Stop:
    """`cause` is given where floats can tell it."""

    finding: Finding
    cause: str | None = None


@dataclass(frozen=True)
class Investigate:
    """The loss is high, so the run becomes suspect."""


@dataclass(frozen=True)
class DropSuspicion:
    """The loss has healed."""


@dataclass(frozen=True)
class Rebaseline:
    """Whatever level the loss has now is normal."""


@dataclass(frozen=True)
class AcceptRise:
    """The same, for a rise that the weights do not explain. It is logged."""

    finding: Finding
    old_loss: float
    size: float


@dataclass(frozen=True)
class UndoFault:
    """Roll back what is not finite, or absurd. If that is `untested`, the next batch tests it."""

    finding: Finding
    untested: bool = False


@dataclass(frozen=True)
class UndoDivergence:
    """Roll back with a cut, to this snapshot or an older one."""

    finding: Finding
    snapshot: Snapshot


@dataclass(frozen=True)
class UndoDamage:
    """Roll back weights that are worse than older ones, as a trial."""

    finding: Finding


@dataclass(frozen=True)
class TryLowerRate:
    """Roll back and cut. It is a trial if the loss can `judge` one."""

    finding: Finding
    judge: bool = True


@dataclass(frozen=True)
class TryDeeperCut:
    """Begin again at a still lower learning rate, as a trial."""


@dataclass(frozen=True)
class Restart:
    """The run has collapsed: begin again, at a far lower learning rate."""

    finding: Finding
    has_learnt: bool


@dataclass(frozen=True)
class KeepRemedy:
    """The trial is over. `won` is false if there was nothing to compare.

    It `settles` the depth of the cut if no deeper one is worth a trial.
    """

    won: bool
    settles: bool = False


@dataclass(frozen=True)
class UndoRemedy:
    """The trial is lost, so what it replaced comes back."""


@dataclass(frozen=True)
class RaiseCap:
    """Ease the cut of the learning rate: after a calm wait, or `early`, as a trial has shown."""

    early: bool = False


Action = (
    Log
    | Skip
    | LeaveToScaler
    | TightenClip
    | Clip
    | LoosenClip
    | Stop
    | Investigate
    | DropSuspicion
    | Rebaseline
    | AcceptRise
    | UndoFault
    | UndoDivergence
    | UndoDamage
    | TryLowerRate
    | TryDeeperCut
    | Restart
    | KeepRemedy
    | UndoRemedy
    | RaiseCap
)


def notice(reason: str, message: str, action: str = "warn", **evidence: Any) -> Log:
    """Of something that is no incident."""
    return Log(action, Finding(reason, message), {"notice": True, **evidence})
