"""CSV and TSV, as loggers write them and as spreadsheets save them."""

import csv
import io
from collections import Counter
from itertools import islice

from autoguard.record.format import InputError
from autoguard.replay.formats.limits import check_rows
from autoguard.replay.numbers import is_number
from autoguard.replay.table import Column, Table, Wanted

_DELIMITERS = ",;\t|"
_HEAD_LINES = 100  # How far down the header may be, under titles and comments.
_MOST_LINE_BYTES = 1 << 20  # Bounds the search for a header in a file that is no table.


def read(data: bytes, wanted: Wanted) -> Table:
    check_rows(data.count(b"\n") - 1)
    delimiter, header_line, header = _find_header(data, wanted)
    table = Table(comma_is_decimal=delimiter == ";")
    targets = _targets(header, table, wanted)
    unfinished_line = None if data.endswith(b"\n") else data.count(b"\n") + 1

    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", errors="replace")
    body = islice(lines, header_line, None)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line
    try:
        for cells in reader:
            line = header_line + reader.line_num
            if not cells or (cells[0].startswith("#") and _is_comment(cells, header)):
                continue
            if cells[0] in header and _is_header(cells) and any(map(wanted, cells)):
                # A resumed logger writes its header again, not always in the same order.
                header, targets = cells, _targets(cells, table, wanted)
                continue
            if len(cells) < len(header):
                if line == unfinished_line:
                    table.notes.append(f"Left out line {line}, which is cut short.")
                    continue
                cells += [""] * (len(header) - len(cells))
            elif len(cells) > len(header) and any(map(str.strip, cells[len(header) :])):
                raise InputError(
                    f"line {line} has {len(cells)} cells, but the header has {len(header)}; "
                    f"quote any cell that contains {delimiter!r}"
                )
            for index, column in targets:
                if cell := cells[index]:
                    column[line] = cell
    except csv.Error as error:
        if line + 1 != unfinished_line:
            raise InputError(f"line {line + 1} is not valid CSV ({error})") from error
        table.notes.append(f"Left out line {line + 1}, which is cut short.")
    return table


def _find_header(data: bytes, wanted: Wanted) -> tuple[str, int, list[str]]:
    """Return the delimiter, and the number and the cells of the line most like a header."""
    file = io.BytesIO(data)
    head = [file.readline(_MOST_LINE_BYTES).decode(errors="replace") for _ in range(_HEAD_LINES)]
    best, best_score = None, (0, False, 0)
    for delimiter in _DELIMITERS:
        rows = [(n, _split(line, delimiter)) for n, line in enumerate(head, 1) if line.strip()]
        rows = [(n, cells) for n, cells in rows if any(cells)]
        for (line, cells), (_, below) in zip(rows, [*rows[1:], (0, [])], strict=False):
            if not _is_header(cells):
                continue
            cells[0] = cells[0].lstrip("# ")  # NumPy writes the header as a comment.
            above_data = not _is_header(below)
            score = (sum(map(wanted, cells)), above_data, len(cells))
            if score > best_score and (score[0] or above_data):
                best, best_score = (delimiter, line, cells), score
            if above_data and score[0] > 1:
                break  # Any later header belongs to a resume.
    if best is None:
        raise InputError("found no header; add a first line with names, such as 'step,loss'")
    return best


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _is_header(cells: list[str]) -> bool:
    return not any(map(is_number, cells))


def _is_comment(cells: list[str], header: list[str]) -> bool:
    # A full row that starts with a spreadsheet's #N/A is data.
    return cells[0].startswith("# ") or len(cells) != len(header)


def _targets(header: list[str], table: Table, wanted: Wanted) -> list[tuple[int, Column]]:
    """Pair the place of each wanted cell in a row with the column that collects it."""
    seen: Counter[str] = Counter()
    targets = []
    for index, name in enumerate(map(str.strip, header)):
        if not name:
            continue
        seen[name] += 1
        column = table.add_column(name if seen[name] == 1 else f"{name}#{seen[name]}", wanted)
        if column is not None:
            targets.append((index, column))
    return targets
