"""JSON Lines, and JSON documents such as `trainer_state.json`."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from autoguard.record.format import InputError
from autoguard.record.text import count
from autoguard.replay.formats.limits import check_rows
from autoguard.replay.table import Column, Table, Wanted

_SAMPLE_BYTES = 1 << 16
_OPENING = re.compile(rb'^\s*(\{\s*["}]|\[\s*[\]{])', re.MULTILINE)
_RECORD_LINE = re.compile(rb"^[ \t]*\{.*\}[ \t]*$", re.MULTILINE)

Records = Iterable[tuple[int, dict[str, Any]]]


def recognises(data: bytes) -> bool:
    return _OPENING.search(data, 0, _SAMPLE_BYTES) is not None


def read(data: bytes, wanted: Wanted) -> Table:
    entries = _document_entries(data)
    if entries is None:
        table = Table()
        _fill(table, _line_records(data, table.notes), wanted)
    else:
        check_rows(len(entries))
        table = Table(unit="entry")
        records = ((n, entry) for n, entry in enumerate(entries, 1) if isinstance(entry, dict))
        _fill(table, records, wanted)
    return table


def _document_entries(data: bytes) -> list[Any] | None:
    """Return the entries of a file that is one JSON document, or None for JSON Lines."""
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        if _RECORD_LINE.search(data) and b'"log_history"' not in data[:_SAMPLE_BYTES]:
            return None
        raise InputError(f"not valid JSON ({error})") from error
    if isinstance(document, dict):
        document = document.get("log_history", [document])
    if not isinstance(document, list):
        raise InputError("expected a list of log entries, at the top or under 'log_history'")
    return document


def _line_records(data: bytes, notes: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    check_rows(data.count(b"\n"))
    decode = json.JSONDecoder().decode
    broken = []
    for line, text in enumerate(io.BytesIO(data), 1):
        try:
            record = decode(text.decode())
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            yield line, record
        elif text.strip():
            # A run that is killed leaves half a line, and the resumed run writes on after it.
            broken.append(line)
    if broken:
        lines = count(len(broken), "line")
        notes.append(f"Left out {lines} with no valid JSON object, first at line {broken[0]}.")


def _fill(table: Table, records: Records, wanted: Wanted) -> None:
    columns: dict[str, Column | None] = {}
    for row, record in records:
        pending = [("", record)]
        for prefix, fields in pending:
            for key, value in fields.items():
                name = prefix + key
                if type(value) is dict:
                    pending.append((name + "/", value))
                    continue
                if name not in columns:
                    columns[name] = table.add_column(name, wanted)
                column = columns[name]
                if column is not None and value is not None:
                    column[row] = value
