"""Which steps the final weights descend from, and which remedies were kept."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from autoguard.record.curve import LossCurve
from autoguard.record.evidence import blames_data, whole
from autoguard.record.segments import Segment, lasting_decisions, lasting_rows
from autoguard.record.types import Decision


class Stretch(NamedTuple):
    """Steps whose updates were thrown away, from `start` up to `end`, where that was decided."""

    start: int
    end: int
    restored: bool = False  # by an `undo_rollback`


class Lineage:
    """What a run's final weights descend from. Nothing that a resume did again is part of it.

    Attributes:
        remedies: The rollbacks and rate cuts that were not taken back.
        last_remedy: The step of the last of those, or -1.
        last_rebaseline: The same for a change of data or weights.
        lost: The steps that left no trace in the weights.
        logged: The metrics, in step order.
        rows: Those of them that were neither discarded nor of bad data.
        curve: Their loss.
    """

    def __init__(self, run: Sequence[Segment]) -> None:
        self.run, self.decisions = run, lasting_decisions(run)
        self.remedies = standing_remedies(self.decisions)
        self.last_remedy = max((decision.step for decision in self.remedies), default=-1)
        self.last_rebaseline = max(segment.last_rebaseline() for segment in run)
        self.lost = lost_steps(self.decisions)
        self.logged = lasting_rows(run)
        skips = (d for d in self.decisions if d.action == "skip" and d.applied)
        gone = _discarded_steps(self.decisions) | {d.step for d in skips if blames_data(d)}
        self.rows = [row for row in self.logged if row.step not in gone]
        self.curve = LossCurve(self.rows)

    def rates(self) -> Iterator[float]:
        """That of each update that made the final weights. Between logged steps it is linear."""
        # A loss scaler's skip is no decision.
        lost = self.lost | {r.step for r in self.logged if not math.isfinite(r.grad_norm or 0.0)}
        known = [(row.step, row.lr) for row in self.logged if row.lr is not None]
        known += [(step + 1, rate) for step, rate in known[-1:]]
        for (first, low), (last, high) in pairwise(known):
            steps = (step for step in range(first, last) if step not in lost)
            yield from (low + (high - low) * (step - first) / (last - first) for step in steps)


def standing_remedies(decisions: Sequence[Decision]) -> list[Decision]:
    """The rollbacks and rate cuts that were not taken back."""
    standing: list[Decision] = []
    for index, decision in enumerate(decisions):
        if decision.action in ("rollback", "lower_lr"):
            standing.append(decision)
        elif decision.action == "undo_rollback" and (undone := _undone(decision, standing)):
            del standing[standing.index(undone) :]
        elif decision.action == "relax" and decision.reason in ("no_better", "deep_enough"):
            is_gone = decisions[index - 1].action == "undo_rollback"  # with its rollback
            if not is_gone and standing and standing[-1].action == "lower_lr":
                standing.pop()
    return standing


def discarded_stretches(decisions: Sequence[Decision]) -> list[Stretch]:
    stretches: list[Stretch] = []
    rollbacks: list[Decision] = []
    for decision in (each for each in decisions if each.applied):
        if (start := whole(decision, "to_step")) is not None:
            stretches.append(Stretch(start, decision.step))
            rollbacks.append(decision)
        elif decision.action == "undo_rollback" and (undone := _undone(decision, rollbacks)):
            # What the trial itself discarded lies within its own stretch.
            first = rollbacks.index(undone)
            del rollbacks[first:]
            place = next(i for i, each in enumerate(stretches) if each.end == undone.step)
            back = stretches[place]._replace(restored=True)
            stretches[place:] = [back, Stretch(undone.step, decision.step)]
    return [stretch for stretch in stretches if stretch.start < stretch.end]


def lost_steps(decisions: Sequence[Decision]) -> set[int]:
    """Those that left no trace in the weights: discarded, skipped, or spent on a rollback."""
    idle = {d.step for d in decisions if d.applied and d.action in ("skip", "rollback")}
    for hold in (d for d in decisions if d.applied and d.action == "hold"):  # in older logs
        idle.update(range(hold.step, hold.step + (whole(hold, "steps") or 0)))
    return idle | _discarded_steps(decisions)


def _discarded_steps(decisions: Sequence[Decision]) -> set[int]:
    gone = (stretch for stretch in discarded_stretches(decisions) if not stretch.restored)
    return {step for stretch in gone for step in range(stretch.start, stretch.end + 1)}


def _undone(undo: Decision, earlier: Sequence[Decision]) -> Decision | None:
    """The rollback that was undone. If a trial went through several rates, it is the first."""
    rollbacks = [decision for decision in earlier if decision.action == "rollback"]
    restored = whole(undo, "restored_steps")
    matches = [each for each in rollbacks if whole(each, "discarded_steps") == restored]
    return (matches or rollbacks)[-1] if rollbacks else None
