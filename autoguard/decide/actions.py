"""What the gate and the phases ask for. Asking changes nothing: `respond` carries it out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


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
class Clip:
    finding: Finding
    limit: float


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
class UndoDamage:
    """Roll back weights that are worse than older ones, as a trial."""

    finding: Finding


@dataclass(frozen=True)
class TryLowerRate:
    """Roll back and cut. It is a trial if the loss can `judge` one."""

    finding: Finding
    judge: bool = True


@dataclass(frozen=True)
class Restart:
    """The run has collapsed: begin again, at a far lower learning rate."""

    finding: Finding


@dataclass(frozen=True)
class KeepRemedy:
    """The trial is over. `won` is false if there was nothing to compare."""

    won: bool


@dataclass(frozen=True)
class UndoRemedy:
    """The trial is lost, so what it replaced comes back."""


@dataclass(frozen=True)
class RaiseCap:
    """Ease the cut of the learning rate."""


Action = (
    Log
    | Skip
    | LeaveToScaler
    | Clip
    | Stop
    | Investigate
    | DropSuspicion
    | Rebaseline
    | AcceptRise
    | UndoFault
    | UndoDamage
    | TryLowerRate
    | Restart
    | KeepRemedy
    | UndoRemedy
    | RaiseCap
)


def notice(reason: str, message: str, action: str = "warn", **evidence: Any) -> Log:
    """Of something that is no incident."""
    return Log(action, Finding(reason, message), {"notice": True, **evidence})
