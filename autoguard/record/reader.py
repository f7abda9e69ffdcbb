"""Reads a log back as typed records."""

import dataclasses
import os
import time
from collections.abc import Iterable, Iterator
from typing import Any

from autoguard.record.format import LogError
from autoguard.record.locate import find_log
from autoguard.record.parser import LineParser, Record
from autoguard.record.types import Decision, Metrics

POLL_SECONDS = 0.2  # feels immediate, and costs nothing

_DECISION_FIELDS = [field.name for field in dataclasses.fields(Decision)]
_METRICS_FIELDS = [field.name for field in dataclasses.fields(Metrics)]


def read_log(path: str | os.PathLike[str]) -> list[Decision]:
    """Return the decisions of a log in the order they were made; none for a healthy run.

    Args:
        path: The log, or a run's folder that holds one `decisions.jsonl`.

    Raises:
        LogError: The log is missing, empty, damaged, or from a newer release. A last line
            that was cut off is not an error, and is left out.
    """
    return [to_decision(record) for record in read_records(path) if record["kind"] == "decision"]


def read_metrics(path: str | os.PathLike[str]) -> list[Metrics]:
    """Return the logged metrics, sorted by run, segment and step.

    Takes the same paths and raises the same errors as `read_log`.
    """
    return sort_metrics(
        to_metrics(record) for record in read_records(path) if record["kind"] == "metrics"
    )


def read_records(path: str | os.PathLike[str]) -> Iterator[Record]:
    """Yield the records of every kind as dicts, in file order."""
    log = find_log(path)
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


def follow_records(path: str | os.PathLike[str]) -> Iterator[Record | None]:
    """Yield records as they are appended, for ever, and None each time before it waits."""
    log = find_log(path)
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


def to_decision(record: Record) -> Decision:
    """Build a `Decision` from a record, leaving out the fields of later releases."""
    return Decision(**_known(record, _DECISION_FIELDS))


def to_metrics(record: Record) -> Metrics:
    """Build a `Metrics` from a record, leaving out the fields of later releases."""
    return Metrics(**_known(record, _METRICS_FIELDS))


def sort_metrics(metrics: Iterable[Metrics]) -> list[Metrics]:
    """Sort by run (in order of appearance), segment and step."""
    runs: dict[str, int] = {}
    return sorted(metrics, key=lambda m: (runs.setdefault(m.run_id, len(runs)), m.segment, m.step))


def _known(record: Record, names: list[str]) -> dict[str, Any]:
    return {name: record[name] for name in names if record.get(name) is not None}
