"""Tell a log's format from its content, and read it into a `Table`."""

from pathlib import Path

from autoguard.record.format import InputError
from autoguard.replay.formats import delimited, events, json_logs, limits
from autoguard.replay.formats.folder import logs_in
from autoguard.replay.formats.text import to_utf8
from autoguard.replay.table import Table, Wanted


def read_table(path: Path, wanted: Wanted) -> Table:
    paths = logs_in(path) if path.is_dir() else [path]
    limits.check_bytes(sum(each.stat().st_size for each in paths))
    if len(paths) > 1:
        return events.read(((each.name, _content(each)) for each in paths), wanted)

    data = _content(paths[0])
    if events.recognises(data):
        return events.read([(paths[0].name, data)], wanted)
    data = to_utf8(data)
    if not data or data.isspace():
        raise InputError("the file is empty")
    if json_logs.recognises(data):
        return json_logs.read(data, wanted)
    return delimited.read(data, wanted)


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        # A pipe does not tell its size beforehand.
        data = file.read() if path.is_file() else file.read(limits.MAX_BYTES + 1)
    limits.check_bytes(len(data))
    return data
