"""Give each row its step."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from autoguard.record.format import InputError
from autoguard.record.text import count
from autoguard.replay import columns, names, numbers
from autoguard.replay.history import Point
from autoguard.replay.rows import Values
from autoguard.replay.table import Table
from autoguard.replay.wording import quote

_LARGEST_STEP = 2**53  # Past it, floats no longer tell whole numbers apart.


def number_rows(
    table: Table, rows: dict[int, Values], chosen: Mapping[str, str], asked: str | None, marks: str
) -> tuple[str | None, list[Point]]:
    """Return the step column, if there is one, and the rows as points in the file's order."""
    candidates = columns.step_candidates(table, chosen)
    named = columns.named_column(table, "step", asked)
    for name in candidates if asked is None else filter(None, [named]):
        steps = _parsed(table, name, rows, marks)
        if named or _counts_steps(name, steps, rows):
            _check_gaps(table, name, steps, rows)
            epoch = next((c for c in candidates if names.is_epoch(c) and c != name), None)
            if epoch is not None:
                steps = _across_epochs(steps, _parsed(table, epoch, rows, marks), table.notes)
            return name, [Point(step, *rows[row]) for row, step in steps.items()]
    table.notes.append("No column counts the steps, so they are numbered from 0; see --step.")
    return None, _counted(rows)


def _parsed(table: Table, name: str, rows: dict[int, Values], marks: str) -> dict[int, int]:
    cells = list(map(table.columns[name].get, rows))
    # 1,000 is a thousand, and so is 1.000 in a file with decimal commas.
    mark = "," if "," in marks else "."
    counts = numbers.parse_plain(cells, mark) or [_count(cell, mark) for cell in cells]
    return {
        row: int(number)
        for row, number in zip(rows, counts, strict=True)
        if number is not None and number.is_integer() and abs(number) <= _LARGEST_STEP
    }


def _count(cell: Any, mark: str) -> float | None:
    if type(cell) is str and "/" in cell:
        cell = cell.partition("/")[0]  # "120/5000"
    try:
        return None if cell is None else numbers.parse(cell, mark)
    except ValueError:
        return None


def _counts_steps(name: str, steps: dict[int, int], rows: dict[int, Values]) -> bool:
    if len(steps) * 2 <= len(rows):
        return False
    distinct = len(set(steps.values()))
    if names.is_epoch(name):
        return distinct == len(rows)
    return distinct > 1 or len(rows) <= len(Point._fields)  # A constant is a setting.


def _check_gaps(table: Table, name: str, steps: dict[int, int], rows: dict[int, Values]) -> None:
    """Report the rows that have a loss or a norm but no step, such as a row of totals."""
    gaps = [row for row in rows if row not in steps and rows[row][:2] != (None, None)]
    if not gaps:
        return
    where = f"{table.unit} {gaps[0]}"
    if len(gaps) >= len(steps):
        cell = quote(table.columns[name].get(gaps[0], ""))
        raise InputError(
            f"{where}, column {quote(name)}: {cell} is not a whole number; "
            "choose another column with --step, or count the rows with --step none"
        )
    table.notes.append(
        f"Left out {count(len(gaps), 'row')} with no whole number under {quote(name)}, "
        f"first at {where}."
    )


def _across_epochs(
    steps: dict[int, int], epochs: dict[int, int], notes: list[str]
) -> dict[int, int]:
    """Make a counter that starts again with each epoch count on."""
    dated = [row for row in steps if row in epochs]
    turns = [(a, b) for a, b in pairwise(dated) if epochs[b] > epochs[a]]
    resets = {b: a for a, b in turns if steps[b] < steps[a]}
    # A resume with another batch size can also raise the epoch and lower the step, but once.
    if len(resets) * 2 <= len(turns):
        return steps
    # Offsets go by epoch, so that a resume from an earlier epoch still shows as a step back.
    offsets: dict[int, int] = {}
    joined = {}
    epoch, highest = epochs[dated[0]], -1
    for row, step in steps.items():
        epoch = epochs.get(row, epoch)
        if epoch not in offsets:
            offsets[epoch] = offset_after(highest, step) if offsets else 0
        joined[row] = step + offsets[epoch]
        highest = max(highest, joined[row])
    notes.append("The step starts again with each epoch, so steps are counted on across epochs.")
    return joined


def offset_after(last_step: int, first_step: int) -> int:
    """Return what to add to an epoch's steps to make them follow the epoch before."""
    return last_step + max(0, 1 - first_step)


def _counted(rows: dict[int, Values]) -> list[Point]:
    """Start a new step at each row with a value that the current step already has."""
    points = []
    step, filled = 0, set[int]()
    for values in rows.values():
        present = {index for index, value in enumerate(values) if value is not None}
        if filled & present:
            step, filled = step + 1, set()
        filled |= present
        points.append(Point(step, *values))
    return points
