"""Chooses the steps whose metrics are logged: all around an incident, fewer and fewer elsewhere.

A million steps give at most 14,000 regular rows and 45,000 around incidents. A line is under
300 bytes, so that is under 18 MB.
"""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

# step, loss, grad_norm, risk, lr, clip_norm
Row = tuple[int, float | None, float | None, float, float | None, float | None]

ROWS_PER_STRIDE = 1024  # rows before the stride doubles; a short run is logged in full
MAX_STRIDE = 128  # steps; keeps the chart of a long run alive
CONTEXT = 100  # rows on each side of a decision; enough to show the onset and the recovery
MAX_CREDIT = 20_000  # rows that a burst of incidents may use: 100 of them with full context
STEPS_PER_CREDIT = 40  # steps that earn one more such row


class MetricsThinner:
    """Passes some rows on to `emit`: each at most once, not always in step order."""

    def __init__(self, emit: Callable[[Row], None]) -> None:
        self._emit = emit
        self._unwritten: deque[Row] = deque(maxlen=CONTEXT)
        self._newest: Row | None = None
        self._seen = 0  # rows added, in all segments of the run
        self._regular = 0  # rows written because their turn came
        self._next_regular = 1  # the value of `_seen` at the next such turn
        self._credit = MAX_CREDIT  # rows that incidents may still use
        self._credited_at = 0  # the value of `_seen` up to which credit was paid
        self._following = 0  # rows still to write after the last decision

    def add(self, row: Row) -> None:
        """Take the row of one step."""
        self._seen += 1
        self._newest = row
        if self._seen >= self._next_regular:
            self._regular += 1
            self._next_regular += min(1 << (self._regular // ROWS_PER_STRIDE), MAX_STRIDE)
            self._emit(row)
        elif self._following and self._credit:
            self._credit -= 1
            self._emit(row)
        else:
            self._unwritten.append(row)
        if self._following:
            self._following -= 1

    def incident(self) -> None:
        """Write the recent rows and the next ones. Call it before `add` for the same step."""
        earned = (self._seen - self._credited_at) // STEPS_PER_CREDIT
        self._credited_at += earned * STEPS_PER_CREDIT
        self._credit = min(self._credit + earned, MAX_CREDIT)
        # When credit is short, half is kept for the decision's own step and those after it.
        count = min(len(self._unwritten), self._credit // 2)
        self._credit -= count
        for row in list(self._unwritten)[len(self._unwritten) - count :]:
            self._emit(row)
        self._unwritten.clear()
        self._following = CONTEXT + 1

    def flush(self) -> None:
        """Write the last row, so that a chart ends where the run did."""
        if self._unwritten and self._unwritten[-1] is self._newest:
            self._emit(self._unwritten.pop())

    def state_dict(self) -> dict[str, int]:
        """Return the budget, for a checkpoint. Rows that wait in memory are not part of it."""
        return {
            "seen": self._seen,
            "regular": self._regular,
            "next_regular": self._next_regular,
            "credit": self._credit,
            "credited_at": self._credited_at,
            "following": self._following,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Carry on with a saved budget."""
        self._seen = state["seen"]
        self._regular = state["regular"]
        self._next_regular = state["next_regular"]
        self._credit = state["credit"]
        self._credited_at = state["credited_at"]
        self._following = state["following"]
        self._unwritten.clear()
