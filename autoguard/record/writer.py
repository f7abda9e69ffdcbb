"""Writes the log. A failure to do so never ends the training.

Metrics are thinned: all steps around an incident, fewer and fewer elsewhere. A million steps give
at most 14,000 regular rows and 45,000 around incidents, which is under 18 MB.
"""

import contextlib
import io
import json
import logging
import math
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from autoguard.record.format import DEFAULT_NAME, RESUMING_KINDS, encode

logger = logging.getLogger("autoguard")

# step, loss, grad_norm, risk, lr, clip_norm
Row = tuple[int, float | None, float | None, float, float | None, float | None]

ROWS_PER_STRIDE = 1024  # rows before the stride doubles; a short run is logged in full
MAX_STRIDE = 128  # steps; keeps the chart of a long run alive
CONTEXT = 100  # rows on each side of a decision; enough to show the onset and the recovery
MAX_CREDIT = 20_000  # rows that a burst of incidents may use: 100 of them with full context
STEPS_PER_CREDIT = 40  # steps that earn one more such row
LAST_ROWS = 20  # rows that close a segment; enough to tell the level at which the loss ended


class LogWriter:
    """Appends to the log at `path`, or to `decisions.jsonl` in it if it is a folder.

    The file is opened at the first write. A copy or an unpickled writer opens its own handle.
    """

    _file: io.FileIO | None = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Absolute, so that a later change of directory does not split the log in two.
        self._target = Path(os.path.expanduser(path)).absolute()
        self._warned = False

    @property
    def path(self) -> Path:
        """The file that is written."""
        return self._target / DEFAULT_NAME if os.path.isdir(self._target) else self._target

    def write(self, kind: str, fields: Mapping[str, Any]) -> None:
        """Hand one record to the operating system. Warns of the first failure; never raises."""
        try:
            text = encode(kind, fields) + "\n"
            if self._file is None:
                text = self._mend_cut_line(kind, fields) + text
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._file = io.FileIO(self.path, "a")
                # Not `__del__`: in a cycle the collector may come to the file first, and warn.
                weakref.finalize(self, self._file.close).atexit = False
            data = text.encode("ascii")
            while data:  # a filling disk takes part of a line before it refuses the rest
                data = data[os.write(self._file.fileno(), data) :]
        except Exception as error:
            self.close()  # the next record tries afresh: the disk may have room by then
            self._warn_once(error)

    def close(self) -> None:
        """Release the file. A later write opens it again."""
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def next_segment(self, run_id: str) -> int:
        """Return 1 + the highest segment of this run in the file, or 0. Never raises."""
        highest = -1
        if not os.path.isfile(self.path):  # reading a pipe or a device could block for ever
            return 0
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
                    record = json.loads(line)
                    if record["run_id"] == run_id and isinstance(record["segment"], int):
                        highest = max(highest, record["segment"])
        return highest + 1

    def _mend_cut_line(self, kind: str, fields: Mapping[str, Any]) -> str:
        """Return what must go before this record if the file's last record is not whole."""
        if not os.path.isfile(self.path):
            return ""
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 2, 0))
            tail = file.read()
        if tail in (b"", b"}\n"):
            return ""
        line_break = "" if tail.endswith(b"\n") else "\n"
        if kind in RESUMING_KINDS:
            return line_break
        owner = {"run_id": fields.get("run_id", ""), "segment": fields.get("segment", 0)}
        return line_break + encode("gap", owner) + "\n"

    def _warn_once(self, error: Exception) -> None:
        if self._warned:
            return
        self._warned = True
        message = (
            f"autoguard cannot write its log {self.path} ({error}). Training goes on and is "
            "still guarded, but records are lost for as long as the file cannot be written."
        )
        logger.warning(message)
        with contextlib.suppress(Warning):  # under `-W error` a warning is raised
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_file": None}


class MetricsThinner:
    """Passes some rows on to `emit`: each at most once, not always in step order."""

    def __init__(self, emit: Callable[[Row], None]) -> None:
        self._emit = emit
        self._unwritten: deque[Row] = deque(maxlen=CONTEXT)
        self._seen = 0  # rows added, in all segments of the run
        self._regular = 0  # rows written because their turn came
        self._next_regular = 1  # the value of `_seen` at the next such turn
        self._credit = MAX_CREDIT  # rows that incidents may still use
        self._credited_at = 0  # the value of `_seen` up to which credit was paid
        self._following = 0  # rows still to write after the last decision

    def add(self, row: Row) -> None:
        """A step that overflowed is kept too: nothing else tells that it made no update."""
        self._seen += 1
        overflowed = not math.isfinite(row[2] or 0.0)
        if self._seen >= self._next_regular:
            self._regular += 1
            self._next_regular += min(1 << (self._regular // ROWS_PER_STRIDE), MAX_STRIDE)
            self._emit(row)
        elif (self._following or overflowed) and self._credit:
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
        """Write the last rows, so that the log shows how the run ended."""
        for row in list(self._unwritten)[-LAST_ROWS:]:
            self._emit(row)
        self._unwritten.clear()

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
