"""Turns rows that may be shuffled, repeated, counted by epoch or resumed into one point a step."""

import math
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from autoguard.record.text import count

SHUFFLED_SHARE = 0.25  # of moves that go back; a shuffle has half, and restarts next to none
RANK_ROWS = 1.5  # rows a step; more than resumes give, so several ranks are printing
EDGE_ROWS = 5  # losses that stand for the start or the end of an epoch; few, since it falls fast
NOISE_MULTIPLE = 3  # of the usual change between rows; a smaller move of the loss says nothing
SAME_LENGTH = 0.1  # relative; a progress bar does not show the same steps in each epoch
RESTARTS_NOTED = 5

Series = dict[int, list[float]]  # a column's different values at each step, in rising order


class Point(NamedTuple):
    """One logged step. `None` means not logged here; NaN and infinity are observations."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None


def untangled(rows: list[Point], epochs: list[int | None], notes: list[str]) -> list[Point]:
    """Return points with strictly rising steps. Each has a loss, a norm or both."""
    # Most logs are in order with one row a step, and checking is far cheaper than merging.
    is_tidy = all(before.step < after.step for before, after in pairwise(rows))
    if is_tidy and not any(row.loss is None and row.grad_norm is None for row in rows):
        return rows
    dated = [(e, row.step) for e, row in zip(epochs, rows, strict=True) if e is not None]
    resets = [new[1] < old[1] for old, new in pairwise(dated) if new[0] > old[0]]
    # A resume with another batch size can also raise the epoch and lower the step, but once.
    if sum(resets) * 2 > len(resets):
        notes.append("The step starts again with each epoch, so it is counted on across epochs.")
        return _merged(_in_training_order(_counted_on(rows, epochs), notes), notes)
    rows = _in_training_order(rows, notes)
    if passes := _equal_passes(rows):
        notes.append(
            f"The step starts again at a regular interval. Took the {len(passes):,} passes for "
            "epochs, and counted steps on across them; if they are separate runs, split the file."
        )
        rows = _counted_on(rows, [epoch for epoch, each in enumerate(passes) for _ in each])
    return _merged(rows, notes)


def _counted_on(rows: list[Point], epochs: list[int | None]) -> list[Point]:
    # Offsets go by epoch, so that a resume from an earlier epoch still shows as a step back.
    epoch = next(epoch for epoch in epochs if epoch is not None)
    offsets, highest, joined = {epoch: 0}, -1, []
    for row, own_epoch in zip(rows, epochs, strict=True):
        epoch = epoch if own_epoch is None else own_epoch
        step = row.step + offsets.setdefault(epoch, highest + max(0, 1 - row.step))
        joined.append(Point(step, *row[1:]))
        highest = max(highest, step)
    return joined


def _leading(rows: list[Point]) -> list[tuple[int, int, float]]:
    """Return the place, step and value of each loss, or else norm. Other columns may lag."""
    losses = [(i, r.step, r.loss) for i, r in enumerate(rows) if r.loss is not None]
    norms = ((i, r.step, r.grad_norm) for i, r in enumerate(rows) if r.grad_norm is not None)
    return losses or list(norms)


def _in_training_order(rows: list[Point], notes: list[str]) -> list[Point]:
    steps = [step for _, step, _ in _leading(rows)]
    moves = [after - before for before, after in pairwise(steps) if after != before]
    back = [-move for move in moves if move < 0]
    if not back:
        return rows
    distinct = sorted(set(steps))
    if len(distinct) == len(moves) + 1:  # a restart repeats steps, or logs between earlier ones
        closest = min(after - before for before, after in pairwise(distinct))
        if len(back) > SHUFFLED_SHARE * len(moves) or closest >= median(map(abs, moves)):
            notes.append("The rows are not in the order of their steps, so they were sorted.")
            return sorted(rows, key=lambda row: row.step)
    if len(back) > (1 - SHUFFLED_SHARE) * len(moves):
        notes.append("The newest rows come first, so the file was read from its end.")
        return rows[::-1]
    # Ranks that print in turn fall a little behind each other, again and again.
    lags = len(back) > 1 and max(back) < SHUFFLED_SHARE * (distinct[-1] - distinct[0])
    if lags and len(steps) >= RANK_ROWS * len(distinct):
        return sorted(rows, key=lambda row: row.step)
    return rows


def _equal_passes(rows: list[Point]) -> list[list[Point]]:
    """Split the rows where the step starts again, if that is a new epoch and not a second run.

    Epochs are equally long, and the loss carries on from one to the next.
    """
    leading = _leading(rows)
    first, starts = leading[0][1], [0]
    for (_, before, _), (start, step, _) in pairwise(leading):
        if step - first <= SAME_LENGTH * (before - first) and step < before:
            while rows[start - 1].step <= step:  # the step's other values may come first
                start -= 1
            starts.append(start)
    passes = [rows[start:end] for start, end in pairwise([*starts, len(rows)])]
    if len(passes) == 1 or not all(passes):
        return []
    *whole, last = (max(row.step for row in each) for each in passes)
    if min(whole) < (1 - SAME_LENGTH) * max(*whole, last):
        return []
    one, two = ([v for _, _, v in _leading(each) if math.isfinite(v)] for each in passes[:2])
    if len(one) < 2 or not two or one[:EDGE_ROWS] == two[:EDGE_ROWS]:
        return []
    begun, ended, then = median(one[:EDGE_ROWS]), median(one[-EDGE_ROWS:]), median(two[:EDGE_ROWS])
    noise = median(abs(after - before) for before, after in pairwise(one))
    return passes if abs(then - ended) <= max(abs(then - begun), NOISE_MULTIPLE * noise) else []


def _merged(rows: list[Point], notes: list[str]) -> list[Point]:
    # Each column has its own clock, since a logger may write one of them late.
    every: list[Series] = [{}, {}, {}]
    restarts = []
    for row in rows:
        step = row.step
        # With one object for every NaN, `in` finds a doubled one.
        logged = {i: v if v == v else math.nan for i, v in enumerate(row[1:]) if v is not None}
        new = [every[i] for i, value in logged.items() if value not in every[i].get(step, ())]
        if any(series and step < next(reversed(series)) for series in new):
            restarts.append(_restart(every, step, list(logged)))
        for i, value in logged.items():
            if value not in every[i].setdefault(step, []):
                every[i][step].append(value)
    notes += restarts[:RESTARTS_NOTED]
    if len(restarts) > RESTARTS_NOTED:
        notes.append(f"The step goes back {len(restarts):,} times in all; is --step right?")

    several = [[step for step, values in series.items() if len(values) > 1] for series in every]
    # As a habit they are micro-batches or ranks. Now and then, they are a resume of one step.
    habit = any(len(steps) * 2 > len(s) for steps, s in zip(several, every, strict=True))
    if steps := set().union(*several):
        notes.append(
            f"Found different values for the same step at {count(len(steps), 'step')}, first at "
            f"{min(steps)}, and took {'their mean' if habit else 'the last'}."
        )
    losses, norms, rates = (
        {step: sum(v) / len(v) if habit else v[-1] for step, v in s.items()} for s in every
    )
    points, lr = [], None
    for step in sorted(losses | norms | rates):
        lr = rates.get(step, lr)  # a rate that was logged between two points goes with the next
        if step in losses or step in norms:
            points.append(Point(step, losses.get(step), norms.get(step), lr))
            lr = None
    return points


def _restart(every: list[Series], step: int, replaced: list[int]) -> str:
    """Drop the abandoned attempt, and return a note on it."""
    from_scratch = all(step <= next(iter(every[i]), step) for i in replaced)
    dropped = set()
    for i, series in enumerate(every):
        # Another column may already hold the new attempt's value for this very step.
        while series and next(reversed(series)) >= step + (i not in replaced):
            dropped.add(series.popitem()[0])
    cause = "a new run" if from_scratch else "a resume"
    return (
        f"The step goes back from {max(dropped)} to {step}. Took that for {cause}, and left out "
        f"the earlier attempt's {count(len(dropped), 'logged step')}; cut the log to replay those."
    )
