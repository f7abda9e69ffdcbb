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
from dataclasses import asdict, dataclass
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
GOLDEN = (5**0.5 - 1) / 2  # its multiples fall evenly between whole numbers, and never repeat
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


@dataclass
class _Budget:
    """The names are those of a checkpoint."""

    seen: int = 0  # rows added, in all segments of the run
    regular: int = 0  # rows written because their turn came
    next_regular: int = 1  # the value of `seen` at the next such turn
    credit: int = MAX_CREDIT  # rows that incidents may still use
    credited_at: int = 0  # the value of `seen` up to which credit was paid
    following: int = 0  # rows still to write after the last decision


class MetricsThinner:
    """Passes some rows on to `emit`: each at most once, not always in step order."""

    def __init__(self, emit: Callable[[Row], None]) -> None:
        self._emit, self._budget = emit, _Budget()
        self._unwritten: deque[Row] = deque(maxlen=CONTEXT)

    def add(self, row: Row) -> None:
        """A step that overflowed is kept too: nothing else tells that it made no update."""
        budget, overflowed = self._budget, not math.isfinite(row[2] or 0.0)
        budget.seen += 1
        if budget.seen >= budget.next_regular:
            budget.regular += 1
            budget.next_regular += _gap_after(budget.regular)
            self._emit(row)
        elif (budget.following or overflowed) and budget.credit:
            budget.credit -= 1
            self._emit(row)
        else:
            self._unwritten.append(row)
        if budget.following:
            budget.following -= 1

    def incident(self) -> None:
        """Write the recent rows and the next ones. Call it before `add` for the same step."""
        budget = self._budget
        earned = (budget.seen - budget.credited_at) // STEPS_PER_CREDIT
        budget.credited_at += earned * STEPS_PER_CREDIT
        budget.credit = min(budget.credit + earned, MAX_CREDIT)
        # When credit is short, half is kept for the decision's own step and those after it.
        count = min(len(self._unwritten), budget.credit // 2)
        budget.credit -= count
        budget.following = CONTEXT + 1
        self.flush(count)

    def flush(self, count: int = LAST_ROWS) -> None:
        """Write the last rows that are waiting, and forget the rest."""
        for row in list(self._unwritten)[max(len(self._unwritten) - count, 0) :]:
            self._emit(row)
        self._unwritten.clear()

    def state_dict(self) -> dict[str, int]:
        """Rows that wait in memory are not part of it."""
        return asdict(self._budget)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._budget = _Budget(**{name: state[name] for name in vars(self._budget)})
        self._unwritten.clear()


def _gap_after(rows: int) -> int:
    """Uneven, or data that comes in a fixed order would show the same few batches for ever."""
    stride = min(1 << (rows // ROWS_PER_STRIDE), MAX_STRIDE)
    return stride + round(stride * (rows * GOLDEN % 1 - 0.5))
