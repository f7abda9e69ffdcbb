"""What the policy asks of the engine at one step."""

from dataclasses import dataclass, field
from typing import Any

from autoguard.record.types import Decision


@dataclass(frozen=True)
class StopReport:
    """Why the policy gives up.

    Attributes:
        reason: The reason of the `stop` decision.
        situation: A clause that says what happened.
        tried: The remedies so far, in words.
        cause: The cause as far as floats can tell; None leaves it to the inspection.
        evidence: The evidence of the `stop` decision.
        restored_step: The step of the snapshot that is put back, if there is one.
    """

    reason: str
    situation: str
    tried: list[str]
    cause: str | None
    evidence: dict[str, Any]
    restored_step: int | None


@dataclass(slots=True)
class Plan:
    """Carried out in the order of the fields. Snapshots are named by their keys.

    Attributes:
        base: Take this snapshot first. It holds an edit, and replaces all the others.
        stash: Save the live state first, so that it can come back.
        restore: Put this snapshot back.
        is_test: Nothing shows that one to be better, so it stays out if the stash fails.
        update: Let the optimizer step.
        left_to_scaler: It may not, but only since the gradient overflowed.
        clip: Clip the gradient to this norm first.
        snapshot: Take this snapshot at the end of the step.
        stop: Then end the run.
    """

    base: int | None = None
    stash: int | None = None
    restore: int | None = None
    is_test: bool = False
    update: bool = True
    left_to_scaler: bool = False
    clip: float | None = None
    snapshot: int | None = None
    stop: StopReport | None = None
    decisions: list[Decision] = field(default_factory=list)

    @property
    def blames_batch(self) -> bool:
        return any(decision.action in ("skip", "stop") for decision in self.decisions)

    @property
    def rolls_back(self) -> bool:
        """Its `restore` is a remedy, and not the return from one."""
        return any(decision.action in ("rollback", "stop") for decision in self.decisions)
