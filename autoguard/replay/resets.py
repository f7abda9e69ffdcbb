"""Tell what a step counter means when it goes back to its start, with no epoch to explain it.

It either counts within an epoch, or a second run was written after the first. Epochs are equally
long, and the loss carries on from one to the next.
"""

import math
from itertools import pairwise
from statistics import median

from autoguard.replay.history import Point
from autoguard.replay.steps import offset_after

_WINDOW = 5  # Losses that stand for the start or the end of a pass; few, since it falls fast.
_NOISE_MULTIPLE = 3  # Of the usual change between rows; a smaller move of the loss says nothing.


def join_epochs(rows: list[Point], notes: list[str]) -> list[Point]:
    """Count steps on if the passes are epochs. Otherwise leave them to be taken as restarts."""
    passes = _passes(rows)
    if len(passes) == 1 or not _are_epochs(passes):
        return rows
    joined = passes[0]
    for epoch in passes[1:]:
        offset = offset_after(joined[-1].step, epoch[0].step)
        joined += [Point(row.step + offset, *row[1:]) for row in epoch]
    notes.append(
        f"The step starts again at a regular interval. Took the {len(passes):,} passes for epochs, "
        "and counted steps on across them; if they are separate runs, split the file."
    )
    return joined


def _passes(rows: list[Point]) -> list[list[Point]]:
    # Only one column can tell: the others may be written late, or all at the end.
    places = [i for i, row in enumerate(rows) if row.loss is not None]
    places = places or [i for i, row in enumerate(rows) if row.grad_norm is not None]
    first = rows[places[0]].step
    starts = []
    for before, start in pairwise(places):
        if rows[start].step <= first < rows[before].step:
            while rows[start - 1].step <= first:  # The step's other values may come first.
                start -= 1
            starts.append(start)
    return [rows[start:end] for start, end in pairwise([0, *starts, len(rows)])]


def _are_epochs(passes: list[list[Point]]) -> bool:
    *whole, last = (max(row.step for row in epoch) for epoch in passes)
    if len(set(whole)) > 1 or last > whole[0]:
        return False
    first, second = _losses(passes[0]), _losses(passes[1])
    if len(first) < 2 or not second or first[:_WINDOW] == second[:_WINDOW]:
        return False
    start, end, then = median(first[:_WINDOW]), median(first[-_WINDOW:]), median(second[:_WINDOW])
    noise = median(abs(after - before) for before, after in pairwise(first))
    return abs(then - end) <= max(abs(then - start), _NOISE_MULTIPLE * noise)


def _losses(rows: list[Point]) -> list[float]:
    """Return the finite losses, or the norms of a log that has no loss."""
    values = [row.loss for row in rows if row.loss is not None]
    values = values or [row.grad_norm for row in rows if row.grad_norm is not None]
    return [value for value in values if math.isfinite(value)]
