"""Put right a file that was sorted some other way than by training."""

from itertools import pairwise
from statistics import median

from autoguard.replay.history import Point

_SHUFFLED_SHARE = 0.25  # Of moves that go back. A shuffle has half; restarts have next to none.


def in_training_order(rows: list[Point], notes: list[str]) -> list[Point]:
    steps = [row.step for row in rows if row.loss is not None]
    steps = steps or [row.step for row in rows if row.grad_norm is not None]
    moves = [after - before for before, after in pairwise(steps) if after != before]
    back = sum(move < 0 for move in moves)
    if not back:
        return rows
    # A restart repeats steps, or logs between those of the abandoned attempt.
    if len(set(steps)) == len(moves) + 1:
        closest = min(after - before for before, after in pairwise(sorted(set(steps))))
        if back > _SHUFFLED_SHARE * len(moves) or closest >= median(map(abs, moves)):
            notes.append("The rows are not in the order of their steps, so they were sorted.")
            return sorted(rows, key=lambda row: row.step)
    if back > (1 - _SHUFFLED_SHARE) * len(moves):
        notes.append("The newest rows come first, so the file was read from its end.")
        return rows[::-1]
    return rows
