"""Counts the steps that the decisions of one incident cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoguard.record.evidence import whole
from autoguard.record.text import count
from autoguard.record.types import Decision

_ENDS_A_HOLD = ("undo_rollback", "rebaseline", "lower_lr", "rollback", "stop")


@dataclass
class Stretch:
    """Steps whose updates were thrown away: from `start` up to `end`, where it was decided.

    Attributes:
        steps: How many, by the guard's own count.
        restored: True when `undo_rollback` brought them back.
    """

    start: int
    end: int
    steps: int
    restored: bool = False


@dataclass(frozen=True)
class Cost:
    """Steps that left no trace in the weights.

    Attributes:
        exact: False when a hold may have ended earlier than the log can show.
    """

    skipped: int
    discarded: int
    held: int
    exact: bool

    @property
    def total(self) -> int:
        return self.skipped + self.discarded + self.held

    def __str__(self) -> str:
        if not self.total:
            return "no steps"
        parts = {"discarded": self.discarded, "skipped": self.skipped, "held": self.held}
        detail = ", ".join(
            name if steps == self.total else f"{steps:,} {name}"
            for name, steps in parts.items()
            if steps
        )
        return f"{'' if self.exact else 'up to '}{count(self.total, 'step')} ({detail})"


def discarded_stretches(decisions: Sequence[Decision]) -> list[Stretch]:
    """Return the stretches that these decisions of one segment threw away."""
    stretches: list[Stretch] = []
    for decision in decisions:
        if not decision.applied:
            continue
        if decision.action == "undo_rollback" and stretches:
            stretches[-1].restored = True
        elif decision.action in ("rollback", "stop"):
            start, steps = whole(decision, "to_step"), whole(decision, "discarded_steps")
            if start is None:
                start = decision.step - (steps or 0)
            if start < decision.step:
                steps = decision.step - start if steps is None else steps
                stretches.append(Stretch(start, decision.step, steps))
    return stretches


def cost_of(decisions: Sequence[Decision]) -> Cost:
    """Add up the applied decisions of one incident."""
    applied = [decision for decision in decisions if decision.applied]
    lost = [stretch for stretch in discarded_stretches(applied) if not stretch.restored]
    # Where the guard's count covers a whole stretch, its skips and holds must not count again.
    counted = [range(s.start, s.end) for s in lost if s.steps >= s.end - s.start]
    skipped = held = 0
    exact = True
    for index, decision in enumerate(applied):
        if any(decision.step in stretch for stretch in counted):
            continue
        if decision.action == "skip":
            skipped += 1
        elif decision.action == "rollback":
            held += 1  # its own step
        elif decision.action == "hold":
            steps = whole(decision, "steps") or 0
            later = applied[index + 1 :]
            ends = [d.step - decision.step for d in later if d.action in _ENDS_A_HOLD]
            end = next((end for end in ends if 0 < end <= steps), None)
            held += steps if end is None else end
            exact = exact and end is not None
    return Cost(skipped, sum(stretch.steps for stretch in lost), held, exact)
