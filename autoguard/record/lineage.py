"""Which steps the final weights descend from, and which remedies were kept."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from autoguard.record.evidence import blames_data, whole
from autoguard.record.segments import Segment, lasting_decisions, lasting_rows
from autoguard.record.types import Decision, Metrics


class Stretch(NamedTuple):
    """Steps whose updates were thrown away, from `start` up to `end`, where that was decided."""

    start: int
    end: int
    restored: bool = False  # by an `undo_rollback`


def standing_remedies(decisions: Sequence[Decision]) -> list[Decision]:
    """The rollbacks and rate cuts that were not taken back."""
    standing: list[Decision] = []
    for index, decision in enumerate(decisions):
        if decision.action in ("rollback", "lower_lr"):
            standing.append(decision)
        elif decision.action == "undo_rollback" and (undone := _undone(decision, standing)):
            del standing[standing.index(undone) :]
        elif decision.action == "relax" and decision.reason == "no_better":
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
    lost = {d.step for d in decisions if d.applied and d.action in ("skip", "rollback")}
    for start, end, restored in discarded_stretches(decisions):
        lost.update(() if restored else range(start, end + 1))
    return lost


def surviving_rows(run: Sequence[Segment]) -> list[Metrics]:
    """The metrics of the final weights' past: not discarded, done again, or of bad data."""
    decisions = lasting_decisions(run)
    gone = {d.step for d in decisions if d.action == "skip" and d.applied and blames_data(d)}
    for start, end, restored in discarded_stretches(decisions):
        gone.update(() if restored else range(start, end + 1))
    return [row for row in lasting_rows(run) if row.step not in gone]


def surviving_rates(run: Sequence[Segment]) -> Iterator[float]:
    """The rate of each update that made the final weights. Between logged steps it is linear."""
    rows = lasting_rows(run)
    overflows = {row.step for row in rows if not math.isfinite(row.grad_norm or 0.0)}
    lost = lost_steps(lasting_decisions(run)) | overflows  # a loss scaler's skip is no decision
    known = [(row.step, row.lr) for row in rows if row.lr is not None]
    known += [(step + 1, rate) for step, rate in known[-1:]]
    for (first, low), (last, high) in pairwise(known):
        steps = (step for step in range(first, last) if step not in lost)
        yield from (low + (high - low) * (step - first) / (last - first) for step in steps)


def _undone(undo: Decision, earlier: Sequence[Decision]) -> Decision | None:
    """The rollback that was undone. If a trial went through several rates, it is the first."""
    rollbacks = [decision for decision in earlier if decision.action == "rollback"]
    restored = whole(undo, "restored_steps")
    matches = [each for each in rollbacks if whole(each, "discarded_steps") == restored]
    return (matches or rollbacks)[-1] if rollbacks else None
