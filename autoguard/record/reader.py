"""Finds a run's logs, checks their lines, and reads them back as typed records."""

import codecs
import contextlib
import dataclasses
import json
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from autoguard.record.format import (
    DEFAULT_NAME,
    OWN_FOLDER,
    RESUMING_KINDS,
    VERSION,
    LogError,
    encode,
    from_strict,
)
from autoguard.record.types import Decision, Metrics

Record = dict[str, Any]
T = TypeVar("T", Decision, Metrics)

SEARCH_DEPTH = 3  # folders; reaches logs/experiment/version_0 without walking a data set
NAMES_SHOWN = 5  # logs that an error lists
POLL_SECONDS = 0.2  # feels immediate, and costs nothing
POLLS_PER_SEARCH = 25  # a search for the next folder of a resumed run is slow on a shared disk

_TEXT = ("text", (str,))
_WHOLE = ("a whole number", (int,))
_NUMBER = ("a number", (int, float))
_OBJECT = ("an object", (dict,))
_FLAG = ("true or false", (bool,))

_OWNER = {"run_id": _TEXT, "segment": _WHOLE, "step": _WHOLE, "time": _NUMBER}
_FIELDS: dict[str, dict[str, tuple[str, tuple[type, ...]]]] = {
    "start": {**_OWNER, "mode": _TEXT, "config": _OBJECT},
    "decision": {
        **_OWNER,
        **dict.fromkeys(("action", "reason", "message"), _TEXT),
        **dict.fromkeys(("batch", "epoch", "rank"), _WHOLE),
        **dict.fromkeys(("lr_before", "lr_after", "clip_before", "clip_after"), _NUMBER),
        "evidence": _OBJECT,
        "applied": _FLAG,
    },
    "metrics": {
        **_OWNER,
        **dict.fromkeys(("loss", "grad_norm", "risk", "lr", "clip_norm"), _NUMBER),
    },
    "summary": {
        **_OWNER,
        **dict.fromkeys(("outcome", "message"), _TEXT),
        **dict.fromkeys(("steps", "applied", "skipped", "discarded"), _WHOLE),
        "actions": _OBJECT,
    },
}
_REQUIRED = {"decision": ("step", "action", "reason", "message"), "metrics": ("step",)}

_RESUMING_PREFIXES = [encode(kind, {}).removesuffix("}") for kind in RESUMING_KINDS]
_FOREIGN_FILES = {
    b"\x1f\x8b": "it is compressed; unpack it first",
    b"PK\x03\x04": "it is a zip archive or a checkpoint",
    codecs.BOM_UTF16_LE: "it is UTF-16 text; save it as UTF-8",
    codecs.BOM_UTF16_BE: "it is UTF-16 text; save it as UTF-8",
}


def read_log(path: str | os.PathLike[str]) -> list[Decision]:
    """Return the decisions of a log in the order they were made; none for a healthy run.

    Args:
        path: The log, or a folder with one run's logs in or below it. The logs of a resumed
            run (`version_0`, `version_1` and so on) read as one.

    Raises:
        LogError: The log is missing, empty, damaged, or from a newer release. A last line
            that was cut off is not an error, and is left out.
    """
    return [typed(Decision, each) for each in read_records(path) if each["kind"] == "decision"]


def read_metrics(path: str | os.PathLike[str]) -> list[Metrics]:
    """Return the logged metrics, sorted by run, segment and step.

    Takes the same paths and raises the same errors as `read_log`.
    """
    metrics = (typed(Metrics, each) for each in read_records(path) if each["kind"] == "metrics")
    runs: dict[str, int] = {}  # in order of appearance
    return sorted(metrics, key=lambda m: (runs.setdefault(m.run_id, len(runs)), m.segment, m.step))


def read_records(path: str | os.PathLike[str], run_id: str | None = None) -> Iterator[Record]:
    """Yield the records of every kind as dicts, in the order of writing."""
    joiner = _Joiner(run_id)
    for log in find_logs(path, run_id):
        yield from joiner.continued(_read(log))
    if run_id is not None and not joiner.highest:
        raise LogError(f"{path}: holds no run {run_id!r}")


def follow_records(
    path: str | os.PathLike[str], run_id: str | None = None
) -> Iterator[Record | None]:
    """Yield records as they are appended, for ever, and None each time before it waits."""
    joiner = _Joiner(run_id)
    logs = find_logs(path, run_id)
    for log in logs:  # the list grows when the run resumes in another folder
        idle = 0
        for record in joiner.continued(_read(log) if log != logs[-1] else _follow(log)):
            yield record
            idle = 0 if record else idle + 1
            if idle and idle % POLLS_PER_SEARCH == 0:
                found = _runs_below(Path(path).expanduser()).get(joiner.latest_run, [])
                logs += found[found.index(log) + 1 :] if log in found else []
            if record is None and log != logs[-1]:
                break


def find_logs(path: str | os.PathLike[str], run_id: str | None = None) -> list[Path]:
    """Return `path` if it is a file, or else the logs of one run in that folder, oldest first."""
    given = Path(os.path.expanduser(path))
    if not given.exists():
        raise LogError(f"{given}: no such file or folder; give a log or the folder of a run")
    if not given.is_dir():
        return [given]
    places = given / DEFAULT_NAME, given / OWN_FOLDER / DEFAULT_NAME
    if own := [log for log in places if log.is_file()]:
        return own
    runs = _runs_below(given)
    if not runs:
        raise LogError(
            f"{given}: this folder holds no {DEFAULT_NAME}; give the log file itself, or the "
            "run's folder (under Lightning, one like lightning_logs/version_0)"
        )
    if run_id in runs:
        return runs[run_id]
    if len(runs) == 1:
        return runs.popitem()[1]
    names = [
        ", ".join(map(str, logs)) + (f" (together: --run {run})" if len(logs) > 1 else "")
        for run, logs in reversed(runs.items())
    ]
    raise LogError(
        f"{given}: this folder holds {sum(map(len, runs.values()))} logs of {len(runs)} runs; "
        f"give one of them (newest first): {'; '.join(names[:NAMES_SHOWN])}"
        + ("; ..." if len(names) > NAMES_SHOWN else "")
    )


def _runs_below(folder: Path) -> dict[str, list[Path]]:
    """Group the logs by the run that they continue. Runs and their logs come oldest first."""
    names = DEFAULT_NAME, f"{OWN_FOLDER}/{DEFAULT_NAME}"
    patterns = ("*/" * depth + name for depth in range(1, SEARCH_DEPTH + 1) for name in names)
    # By the real path, so that a link such as `latest` does not count twice.
    logs = {log.resolve(): log for pattern in patterns for log in folder.glob(pattern)}
    starts = [(_last_start(log), log) for log in logs.values()]
    runs: dict[str, list[Path]] = {}
    dated = [(start.get("time") or 0, log, start) for start, log in starts if start]
    for _, log, start in sorted(dated):
        run = start.get("run_id") or str(log)
        if run in runs and not start.get("segment"):  # a copy, since it resumes nothing
            run = str(log)
        runs[run] = [*runs.pop(run, []), log]
    # A job that was killed as it began leaves a log with no start, which is no run of its own.
    return runs or {str(log): [log] for log in sorted(logs.values())}


def _last_start(log: Path) -> Record:
    start: Record = {}
    with contextlib.suppress(OSError), log.open("rb") as file:
        for line in file:
            if b'"start"' in line:
                with contextlib.suppress(LogError):  # reported when the log is read
                    record = LineParser(log).parse(line)
                    start = record if record and record["kind"] == "start" else start
    return start


class _Joiner:
    """Numbers segments on from one log to the next.

    Two jobs that resume from one checkpoint, each in its own folder, take the same number.
    """

    def __init__(self, only_run: str | None) -> None:
        self.highest: dict[str, int] = {}  # segment, by run
        self.latest_run = ""
        self._only_run = only_run

    def continued(self, records: Iterable[Any]) -> Iterator[Any]:
        shifts: dict[str, int] = {}
        for record in records:
            if record is not None and record["kind"] in _FIELDS:
                run, segment = record.get("run_id") or "", record.get("segment") or 0
                if self._only_run not in (None, run):
                    continue
                highest = self.highest.get(run, -1)
                if shift := shifts.setdefault(run, max(highest + 1 - segment, 0)):
                    record["segment"] = segment + shift
                self.highest[run], self.latest_run = max(highest, segment + shift), run
            yield record


def _read(log: Path) -> Iterator[Record]:
    parser = LineParser(log)
    try:
        with log.open("rb") as file:
            for line in file:
                if (record := parser.parse(line)) is not None:
                    yield record
                if not line.endswith(b"\n"):
                    break  # a live run may finish this line, and its rest is not a new one
    except OSError as error:
        raise LogError(f"{log}: cannot be read: {error.strerror}") from error
    parser.finish()


def _follow(log: Path) -> Iterator[Record | None]:
    parser = LineParser(log)
    with log.open("rb") as file:
        line = b""
        while True:
            line += file.readline()
            if line.endswith(b"\n"):
                if (record := parser.parse(line)) is not None:
                    yield record
                line = b""
                continue
            yield None
            time.sleep(POLL_SECONDS)
            now = log.stat()
            if not os.path.samestat(now, os.fstat(file.fileno())) or (
                file.seekable() and now.st_size < file.tell()
            ):
                raise LogError(f"{log}: the log was replaced while it was being followed")


def typed(kind: type[T], record: Record) -> T:
    """Build a `Decision` or `Metrics` from a record, leaving out the fields of later releases."""
    names = (field.name for field in dataclasses.fields(kind))
    return kind(**{name: record[name] for name in names if record.get(name) is not None})


class LineParser:
    """Give it each line of one file in order, then call `finish`. Both raise `LogError`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._line = 0
        self._records = 0
        # A broken line that only a resuming record can excuse.
        self._suspect: int | None = None
        self._suspect_looks_cut = False

    def parse(self, line: bytes) -> Record | None:
        """Return the line's record, or None for a blank or cut line."""
        self._line += 1
        for magic, explanation in _FOREIGN_FILES.items():
            if self._line == 1 and line.startswith(magic):
                raise LogError(f"{self._path}: cannot be read as a log: {explanation}")
        # After a power cut, some file systems fill the lost end of a file with zeros.
        line = line.removeprefix(codecs.BOM_UTF8).lstrip(b"\0")
        if not line.strip():
            return None
        try:
            record = json.loads(line.decode())
            if b'NaN"' in line or b'Infinity"' in line:
                record = from_strict(record)
        except (ValueError, RecursionError):
            self._note_broken(line)
            return None
        self._check(record)
        if self._suspect is not None and record["kind"] not in RESUMING_KINDS:
            self._fail_broken(self._suspect)
        self._suspect = None
        self._records += 1
        return record

    def finish(self) -> None:
        """Raise if the file ended in damage or held nothing."""
        if self._suspect is not None and not self._suspect_looks_cut:
            self._fail_broken(self._suspect)
        if not self._records:
            raise LogError(f"{self._path}: the log is empty: it holds no complete record")

    def _note_broken(self, line: bytes) -> None:
        text = line.decode(errors="replace").strip().rstrip("\0")
        # A run can be killed again while it writes the record that excuses the first cut.
        resuming = any(_begins_like(text, prefix) for prefix in _RESUMING_PREFIXES)
        if self._suspect is not None and not resuming:
            self._fail_broken(self._suspect)
        if not text.startswith("{"):
            self._fail_broken(self._line)
        self._suspect = self._line if line.endswith(b"\n") else None
        # An editor, or a writer that got no further, may have put a line break after the cut.
        self._suspect_looks_cut = _begins_like(text, '{"version":') and not text.endswith("}")

    def _check(self, record: Any) -> None:
        if not isinstance(record, dict) or not {"version", "kind"} <= record.keys():
            self._fail('not an autoguard record: it has no "version" and "kind"')
        version, kind = record["version"], record["kind"]
        if type(version) is not int or version < 1 or not isinstance(kind, str):
            self._fail('not an autoguard record: its "version" or "kind" is invalid')
        if version > VERSION:
            self._fail(
                f"the log has format version {version}, and this release reads up to "
                f"{VERSION}; upgrade torch-autoguard to read it"
            )
        for name in _REQUIRED.get(kind, ()):
            if record.get(name) is None:
                self._fail(f'the log is damaged: this {kind} record has no "{name}"')
        for name, (expected, types) in _FIELDS.get(kind, {}).items():
            value = record.get(name)
            if value is not None and type(value) not in types:
                self._fail(f'the log is damaged: "{name}" should be {expected}, not {value!r:.40}')

    def _fail_broken(self, line: int) -> NoReturn:
        if self._records:
            problem = "the log is damaged: this line is not valid JSON; delete it to read the rest"
        else:
            problem = "not a line of JSON: the file is damaged, or is not an autoguard log"
        raise LogError(f"{self._path}, line {line}: {problem}")

    def _fail(self, problem: str) -> NoReturn:
        raise LogError(f"{self._path}, line {self._line}: {problem}")


def _begins_like(text: str, prefix: str) -> bool:
    return text.startswith(prefix) or prefix.startswith(text)
