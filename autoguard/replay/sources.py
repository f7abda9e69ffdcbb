"""Finds a log, tells its format from its content, and reads it into a `Table`."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice, pairwise, product
from pathlib import Path
from tempfile import TemporaryDirectory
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
RECORD_OVERHEAD = 16  # bytes that an event file spends on each event, besides the event itself

_EVENT_FILES = "*tfevents*"
_USUAL_FILES = ("trainer_state.json", "metrics.csv", DEFAULT_NAME)


def read_table(path: Path, options: Options) -> Table:
    table = Table(partial(is_wanted, options))
    paths = _logs_in(path, table.notes) if path.is_dir() else [path]
    contents = list(map(_content, paths))
    if len(paths) > 1 or b"brain.Event:" in contents[0][:64]:  # the first event names the format
        _read_events(dict(zip(paths, contents, strict=True)), table)
        return table
    text = _text(contents.pop())
    head = [line.removesuffix("\n") for line in islice(_lines(text), HEAD_LINES)]
    filled = [line.lstrip() for line in head if line.strip()]
    if text.startswith('{"version":1,"kind":'):
        _read_own_log(path, text, table)
    elif re.match(r"\s*[\[{]", text) and (document := _json_document(text)) is not None:
        _read_json(document, table, options)
    elif sum(line.startswith('{"') for line in filled) * 2 >= len(filled) > 0:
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
        notes.append(f"Read the last checkpoint, {quote(last.parent.name)}, and no later step.")
        return [last]
    if runs:
        names = listing(run.relative_to(folder) for run in runs)
        raise InputError(f"the folder holds several runs: {names}; name one of them")
    raise InputError("the folder has no event files, checkpoints or usual log; name the log file")


def _content(path: Path) -> bytes:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        try:
            data = stream.read(MAX_BYTES + 1)  # neither a pipe nor gzip tells its size beforehand
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"cannot be unpacked ({error}); zcat may save a part") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"larger than the limit of {MAX_BYTES >> 20:,} MiB; replay a part of it")
    return data


def _text(data: bytes) -> str:
    text = data.decode(json.detect_encoding(data), errors="replace")
    # A crash can leave zeros in place of lines, and joined files have a byte-order mark each.
    text = re.sub("\r\n?|\0+", "\n", text.rstrip("\0\x1a").replace("\ufeff", ""))
    if not text or text.isspace():
        raise InputError("the file is empty")
    if re.search("[\x01-\x06]", text[:1024]):
        raise InputError(
            "not text or TensorBoard events; unpack an archive, save a workbook as CSV"
        )
    return text


def _read_own_log(path: Path, text: str, table: Table) -> None:
    parser, segments = LineParser(path), Segments()
    for record in filter(None, map(parser.parse, io.BytesIO(text.encode()))):
        segments.add(record)
    runs = [run for run in segments.by_run() if any(segment.rows for segment in run)] or [[]]
    if len(runs) > 1:
        table.notes.append(f"The log holds several runs. Read the last, {runs[-1][0].run_id!r}.")
    rows = lasting_rows(runs[-1])
    if redone := sum(len(segment.rows) for segment in runs[-1]) - len(rows):
        table.notes.append(f"Left out {count(redone, 'logged step')} that a resume replaced.")
    for place, row in enumerate(rows):
        table.add_row(place, ((name, getattr(row, name)) for name in TITLES))


def _json_document(text: str) -> Any:
    """Return None for text that is no document, though it may begin with a printed one."""
    try:
        return json.loads(text, object_hook=_listed)
    except json.JSONDecodeError as error:
        is_cut = error.msg != "Extra data" and "\n" not in text[error.pos :].rstrip()
        if '"log_history"' in text or re.match(r"\s*\[\s*\{", text) or (is_cut and text[0] == "{"):
            raise InputError(f"not valid JSON ({error})") from error
        return None


def _listed(fields: dict[str, Any]) -> Any:
    """pandas writes a list as an object with the keys "0", "1" and so on.

    Sacred writes a NumPy scalar as an object too.
    """
    if "py/object" in fields and "value" in fields:
        return fields["value"]
    is_list = all(key == str(index) for index, key in enumerate(fields))
    return list(fields.values()) if is_list else fields


def _read_json(document: Any, table: Table, options: Options) -> None:
    table.unit = "entry"
    if isinstance(document, dict):
        lists = {name: cells for name, cells in _flattened(document) if type(cells) is list}
        logs = [c for n, c in lists.items() if c and type(c[0]) is dict and not evaluation_words(n)]
        document = max(logs, key=len, default=[document])
        lists = {name: cells for name, cells in lists.items() if len(cells) > len(document)}
        if _read_sacred(lists, table) or _read_columns(lists, table, options):
            return
    for place, entry in enumerate(document, 1):
        table.add_row(place, _flattened(entry) if isinstance(entry, dict) else ())


def _read_sacred(lists: dict[str, list[Any]], table: Table) -> bool:
    """Return False unless some metric has its own list of steps.

    That is `steps` beside `values` in `metrics.json`, and `loss_T` beside `loss` in `info.json`.
    """
    pairs = [(k.removesuffix("/values"), k, k.removesuffix("values") + "steps") for k in lists]
    pairs += [(key, key, f"{key}_T") for key in lists]
    place = 0
    for name, values, steps in (pair for pair in pairs if pair[2] in lists):
        for step, value in zip(lists[steps], lists[values], strict=False):
            table.add_row(place := place + 1, [("steps", step), (name, value)])
    return place > 0


def _read_columns(lists: dict[str, list[Any]], table: Table, options: Options) -> bool:
    """Read the lists that are as long as the loss, or else the norm. Return False with neither."""
    fits = [
        (field != "loss", fit, -len(lists[name]), name)
        for name, field in product(lists, ("loss", "grad_norm"))
        if (fit := rank(field, name, options[field])) is not None
    ]
    for name in (name for name in lists if fits and table.column(name) is not None):
        cells, lead = lists[name], min(fits)[-1]
        if abs(len(cells) - len(lists[lead])) > 1:  # by one, the run ended within a step
            table.notes.append(f"Left out {quote(name)}, which is not as long as {quote(lead)}.")
            continue
        for place, cell in enumerate(cells, 1):
            table.add_row(place, [(name, cell)])
    return bool(fits)


def _read_json_lines(text: str, table: Table) -> None:
    broken = []
    for place, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict):
            table.add_row(place, _flattened(record))
        elif line.strip():  # a kill leaves half a line, and the resumed run writes on after it
            broken.append(place)
    if broken:
        lines = count(len(broken), "line")
        table.notes.append(f"Left out {lines} with no JSON object, first at line {broken[0]}.")


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if type(value) is dict:
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _read_text(text: str, head: list[str], table: Table, options: Options) -> None:
    """Read CSV under the line that is most like a header, or else console output."""
    headers = [((0, False, 0), "", 0, list[str]())]
    for delimiter in ",;\t|":
        rows = [(n, row) for n, line in enumerate(head, 1) if any(row := _split(line, delimiter))]
        for (line, cells), (_, below) in pairwise([*rows, (0, [])]):
            if any(map(is_number, cells)):
                continue
            cells[0] = cells[0].lstrip("# ")  # NumPy writes the header as a comment
            known = sum(map(table.wanted, cells))
            above_data = len(below) == len(cells) and any(map(is_number, below))
            if known or above_data:
                headers.append(((known, above_data, len(cells)), delimiter, line, cells))
            if above_data and known > 1:
                break  # any later header belongs to a resume
    (_, above_data, _), delimiter, line, cells = max(headers, key=lambda header: header[0])
    # Console output has tables too, such as a model's summary, but none of a loss.
    has_loss = any(rank("loss", name, options["loss"]) is not None for name in cells)
    if not (has_loss and above_data) and console.read(text, table, options):
        return
    if table.names or not cells:
        others = f" (the lines have {listing(table.names)})" if table.names else ""
        raise InputError(
            "found no header like 'step,loss', and no lines like 'step 10 loss 2.5'; if the loss "
            f"has another name, give it with --loss{others}"
        )
    _read_delimited(text, delimiter, line, cells, table)


def _lines(text: str) -> Iterator[str]:
    """With no copy of the whole, which `io.StringIO` would make at four bytes a character."""
    return (line[0] for line in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _split(line: str, delimiter: str) -> list[str]:
    short = line[: csv.field_size_limit()]
    return next(csv.reader([short], delimiter=delimiter, skipinitialspace=True), [])


def _read_delimited(text: str, delimiter: str, start: int, header: list[str], table: Table) -> None:
    table.comma_is_decimal = delimiter == ";"
    unfinished_line = None if text.endswith("\n") else text.count("\n") + 1
    body = islice(_lines(text), start, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line, wanted = start, _wanted_places(header, table)
    try:
        for cells in reader:
            line, width = start + reader.line_num, len(cells)
            # A full row that starts with a spreadsheet's #N/A is data, and no comment.
            if not cells or cells[0].startswith("# " if width == len(header) else "#"):
                continue
            if len({*cells} & {*header}) * 2 > width and not any(map(is_number, cells)):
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
                table.add_row(line, [(name, cells[i] or None) for i, name in wanted if i < width])
    except csv.Error as error:
        if line + 1 != unfinished_line:
            raise InputError(f"line {line + 1} is not valid CSV ({error})") from error
        table.notes.append(f"Left out line {line + 1}, which is cut short.")


def _wanted_places(header: list[str], table: Table) -> list[tuple[int, str]]:
    places: dict[str, int] = {}
    for index, name in enumerate(map(str.strip, header)):
        places[f"{name}#{index + 1}" if name in places else name] = index
    return [(i, name) for name, i in places.items() if name and table.column(name) is not None]


def _read_events(files: dict[Path, bytes], table: Table) -> None:
    try:
        from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise InputError("needs the 'tensorboard' extra: pip install tensorboard") from error
    table.unit, row, step = "row", 0, None
    for path, data in files.items():
        # The loader takes only a plain file, and this may have come from gzip or a pipe.
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "events").write_bytes(data)
            records = list(RawEventFileLoader(str(Path(folder, "events"))).Load())
        if sum(len(record) + RECORD_OVERHEAD for record in records) < len(data):
            table.notes.append(f"Read {quote(path.name)} up to where it is cut short or damaged.")
        for event in map(Event.FromString, records):
            for value in event.summary.value:
                if value.tag == "step" or (column := table.column(value.tag)) is None:
                    continue
                number = value.simple_value if value.HasField("simple_value") else None
                # TensorFlow 2, and PyTorch with `new_style=True`, write a tensor of one element.
                if value.HasField("tensor") and (array := make_ndarray(value.tensor)).size == 1:
                    number = array.item()
                # Each scalar is an event of its own; those of one step make one row.
                row, step = row + (row in column or step != event.step), event.step
                table.add_row(row, [("step", step), (value.tag, number)])
