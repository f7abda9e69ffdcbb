"""Appends records to the log, and never lets a failure to do so end the training."""

import contextlib
import io
import json
import logging
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autoguard.record.format import DEFAULT_NAME, RESUMING_KINDS, encode

logger = logging.getLogger("autoguard")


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

    def __del__(self) -> None:
        self.close()
