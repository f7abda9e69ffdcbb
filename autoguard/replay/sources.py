"""Finds a log, tells its format from its content, and reads it into a `Table`."""

import csv
import gzip
import io
import json
import re
import struct
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from autoguard.record.format import DEFAULT_NAME, InputError
from autoguard.record.reader import LineParser
from autoguard.record.segments import Segments, lasting_rows
from autoguard.record.text import count
from autoguard.replay import console
from autoguard.replay.columns import TITLES, Options, evaluation_words, is_wanted, rank
from autoguard.replay.table import Table, is_number, listing, quote

MAX_BYTES = 1 << 30  # a million rows of a wide log; all in memory
HEAD_LINES = 100  # lines that show the format, and hold a header under any titles and comments
HEAD_CHARACTERS = 1 << 20  # bounds that search in a file that has no lines

_EVENT_FILES = "*tfevents*"
_USUAL_FILES = ("trainer_state.json", "metrics.csv", DEFAULT_NAME)
_JSON_OPENING = re.compile(r'\s*(\{\s*("|\}|$)|\[\s*([\]{]|$))')
# An event is framed by its length and a checksum before it, and another checksum after it.
_EVENT_HEAD, _EVENT_TAIL = struct.Struct("<Q4x"), struct.Struct("4x")
_PACKED_FLOATS = {1: struct.Struct("<f"), 2: struct.Struct("<d")}  # by TensorFlow's dtype number


def read_table(path: Path, options: Options) -> Table:
    table = Table(partial(is_wanted, options))
    paths = _logs_in(path, table.notes) if path.is_dir() else [path]
    contents = [_content(each, table.notes) for each in paths]
    if len(paths) > 1 or b"brain.Event:" in contents[0][:64]:  # the first event names the format
        _read_events(dict(zip(paths, contents, strict=True)), table)
        return table
    text = _decoded(contents.pop())
    head = text[:HEAD_CHARACTERS].split("\n")[:HEAD_LINES]
    filled = [line for line in head if line.strip()]
    objects = sum(line.lstrip().startswith('{"') for line in filled)
    if text.startswith('{"version":1,"kind":'):
        _read_own_log(path, text, table)
    elif _JSON_OPENING.match(text) and (entries := _json_entries(text)) is not None:
        table.unit = "entry"
        for place, entry in enumerate(entries, 1):
            table.add_row(place, _flattened(entry) if isinstance(entry, dict) else ())
    elif objects * 2 >= len(filled) > 0:
        _read_json_lines(text, table)
    else:
        _read_text(text, head, table, options)
    return table


def _logs_in(folder: Path, notes: list[str]) -> list[Path]:
    """Return one run's event files, oldest first, or else one file with a usual name."""
    # The names of event files start with the time of creation, which survives a copy.
    if events := sorted(filter(Path.is_file, folder.glob(_EVENT_FILES))):
        return events
    if usual := [folder / name for name in _USUAL_FILES if (folder / name).is_file()]:
        return usual[:1]
    runs = sorted({file.parent for file in folder.rglob(_EVENT_FILES) if file.is_file()})
    # Keras writes one run to a `train` and a `validation` folder.
    runs = [run for run in runs if not evaluation_words(run.name)] or runs
    if len(runs) == 1:
        return _logs_in(runs[0], notes)
    if states := list(folder.glob("checkpoint-*[0-9]/trainer_state.json")):
        last = max(states, key=lambda state: int(re.findall(r"\d+", state.parent.name)[-1]))
        notes.append(
            f"Read the last checkpoint, {quote(last.parent.name)}: no later step is in it."
        )
        return [last]
    if runs:
        names = listing(run.relative_to(folder) for run in runs)
        raise InputError(f"the folder holds several runs: {names}; name one of them")
    usual_names = ", ".join(_USUAL_FILES)
    raise InputError(
        f"the folder has no event files, checkpoints, {usual_names}; name the log file"
    )


def _content(path: Path, notes: list[str]) -> bytes:
    data = bytearray()
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:  # in pieces, since neither a pipe nor gzip tells its size beforehand
            while max(len(data), path.stat().st_size) <= MAX_BYTES:
                if not (piece := stream.read1(1 << 22)):
                    return bytes(data)
                data += piece
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            if not data:
                raise InputError(f"cannot be unpacked: {error}") from error
            notes.append(f"Unpacked {count(len(data), 'byte')}; the rest is cut short or damaged.")
            return bytes(data[: data.rfind(b"\n") + 1])
    raise InputError(f"larger than the limit of {MAX_BYTES >> 20:,} MiB; replay a part of it")


def _decoded(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise InputError("this is an archive or a workbook; unpack it, or save it as CSV")
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:  # what Excel saves on Windows, or else cut inside a character
        text = data.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    # A crash can leave zeros in place of lines, and joined files have a byte-order mark each.
    text = re.sub("\r\n?|\0+", "\n", text.rstrip("\0\x1a").replace("\ufeff", ""))
    if not text or text.isspace():
        raise InputError("the file is empty")
    if re.search("[\x01-\x06]", text[:1024]):
        raise InputError("not a CSV, JSON or TensorBoard event file, nor any other text")
    return text


def _read_own_log(path: Path, text: str, table: Table) -> None:
    parser, segments = LineParser(path), Segments()
    for line in io.BytesIO(text.encode()):
        if record := parser.parse(line):
            segments.add(record)
    runs = [run for run in segments.by_run() if any(segment.rows for segment in run)] or [[]]
    if len(runs) > 1:
        table.notes.append(f"The log holds several runs. Read the last, {runs[-1][0].run_id!r}.")
    rows = lasting_rows(runs[-1])
    if redone := sum(len(segment.rows) for segment in runs[-1]) - len(rows):
        table.notes.append(f"Left out {count(redone, 'logged step')} that a resume replaced.")
    for place, row in enumerate(rows):
        table.add_row(place, ((name, getattr(row, name)) for name in TITLES))


def _json_entries(text: str) -> list[Any] | None:
    """Return None for text that only begins like a document, such as a printed configuration."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        if '"log_history"' in text or re.match(r"\s*\[\s*\{", text):
            raise InputError(f"not valid JSON ({error})") from error
        return None
    entries = document.get("log_history", [document]) if isinstance(document, dict) else document
    if not isinstance(entries, list):
        raise InputError("expected a list of log entries, at the top or under 'log_history'")
    return entries


def _read_json_lines(text: str, table: Table) -> None:
    broken = []
    for place, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict):
            table.add_row(place, _flattened(record))
        elif line.strip():  # a kill leaves half a line, and the resumed run writes on after it
            broken.append(place)
    if broken:
        lines = count(len(broken), "line")
        table.notes.append(
            f"Left out {lines} with no valid JSON object, first at line {broken[0]}."
        )


def _flattened(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    pending = [("", record)]
    for prefix, fields in pending:
        for key, value in fields.items():
            if type(value) is dict:
                pending.append((f"{prefix}{key}/", value))
            else:
                yield prefix + key, value


def _read_text(text: str, head: list[str], table: Table, options: Options) -> None:
    """Read CSV under the line that is most like a header, or else console output."""
    best, best_score, is_table = None, (0, False, 0), False
    for delimiter in ",;\t|":
        rows = [
            (n, cells) for n, line in enumerate(head, 1) if any(cells := _split(line, delimiter))
        ]
        for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, [])], strict=False):
            if any(map(is_number, cells)):
                continue
            cells[0] = cells[0].lstrip("# ")  # NumPy writes the header as a comment
            above_data = any(map(is_number, below))
            score = (sum(map(table.wanted, cells)), above_data, len(cells))
            if score > best_score and (score[0] or above_data):
                best, best_score = (delimiter, line, cells), score
                # Console output has tables too, such as a model's summary, but none of a loss.
                has_loss = any(rank("loss", name, options["loss"]) is not None for name in cells)
                is_table = has_loss and above_data and len(below) == len(cells)
            if above_data and score[0] > 1:
                break  # any later header belongs to a resume
    if not is_table and console.read(text, table, options):
        return
    if best is None:
        raise InputError(
            "found no header like 'step,loss', and no lines like 'step 10 loss 2.5'; if the loss "
            "has another name, give it with --loss"
        )
    _read_delimited(text, *best, table)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _read_delimited(text: str, delimiter: str, start: int, header: list[str], table: Table) -> None:
    table.comma_is_decimal = delimiter == ";"
    unfinished_line = None if text.endswith("\n") else text.count("\n") + 1
    body = islice(io.StringIO(text), start, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, wanted = start, _wanted_places(header, table)
    try:
        for cells in reader:
            line, width = start + reader.line_num, len(cells)
            # A full row that starts with a spreadsheet's #N/A is data, and no comment.
            if not cells or cells[0].startswith("# " if width == len(header) else "#"):
                continue
            if (
                cells[0] in header
                and not any(map(is_number, cells))
                and any(map(table.wanted, cells))
            ):
                # A resumed logger writes its header again, not always in the same order.
                header, wanted = cells, _wanted_places(cells, table)
            elif width < len(header) and line == unfinished_line:
                table.notes.append(f"Left out line {line}, which is cut short.")
            elif width > len(header) and any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"line {line} has {width} cells, but the header has {len(header)}; "
                    f"quote any cell that contains {delimiter!r}"
                )
            else:
                table.add_row(
                    line, [(name, cells[i]) for i, name in wanted if i < width and cells[i]]
                )
    except csv.Error as error:
        if line + 1 != unfinished_line:
            raise InputError(f"line {line + 1} is not valid CSV ({error})") from error
        table.notes.append(f"Left out line {line + 1}, which is cut short.")


def _wanted_places(header: list[str], table: Table) -> list[tuple[int, str]]:
    seen: Counter[str] = Counter()
    places = []
    for index, name in enumerate(map(str.strip, header)):
        seen[name] += 1
        unique = name if seen[name] == 1 else f"{name}#{seen[name]}"
        if name and table.column(unique) is not None:
            places.append((index, unique))
    return places


def _read_events(files: dict[Path, bytes], table: Table) -> None:
    """TensorBoard's own loader checks each checksum in pure Python, which can take minutes."""
    try:
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event
    except ImportError as error:
        raise InputError(
            "reading event files needs the 'tensorboard' extra: pip install tensorboard"
        ) from error
    table.unit, row = "row", 0
    steps = table.column("step")
    assert steps is not None
    for path, data in files.items():
        offset = 0
        with suppress(DecodeError, struct.error):
            while True:
                start = offset + _EVENT_HEAD.size
                end = start + _EVENT_HEAD.unpack_from(data, offset)[0]
                _EVENT_TAIL.unpack(data[end : end + _EVENT_TAIL.size])
                event, offset = Event.FromString(data[start:end]), end + _EVENT_TAIL.size
                # A slice, since protobuf's own iterator ends with an exception and is far slower.
                for value in event.summary.value[:]:
                    number = None if value.tag == "step" else _scalar(value)
                    if number is not None and (column := table.column(value.tag)) is not None:
                        # Each scalar is an event of its own; those of one step make one row.
                        row += row in column or steps.get(row) != event.step
                        table.add_row(row, [("step", event.step), (value.tag, number)])
        if offset < len(data):
            where = f"{quote(path.name)} up to byte {offset:,}"
            table.notes.append(f"Read {where}, where it is cut short or damaged.")


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return value.simple_value
    # TensorFlow 2, and PyTorch with `new_style=True`, write a tensor of one element.
    tensor = value.tensor
    numbers = tensor.float_val or tensor.double_val
    if len(numbers) == 1:
        return numbers[0]
    packed = _PACKED_FLOATS.get(tensor.dtype)
    if packed and len(tensor.tensor_content) == packed.size:
        return packed.unpack(tensor.tensor_content)[0]
    return None
