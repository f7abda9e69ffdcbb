"""Reads the log of a past run: file, table, chosen columns, rows, points."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from os import PathLike
from pathlib import Path
from statistics import median
from typing import Any

from autoguard.record.format import InputError, LogError
from autoguard.record.text import count
from autoguard.replay import columns
from autoguard.replay.history import EDGE_ROWS, Point, untangled
from autoguard.replay.sources import read_table
from autoguard.replay.table import AmbiguousNumberError, Table, decimal_marks, listing, parse, quote

LARGEST_STEP = 2**53  # past it, floats no longer tell whole numbers apart
ROUNDS_TO_ZERO = 0.01  # a loss below this can fall to a printed 0 by itself

Cells = list[float | None]
Rows = dict[int, tuple[float | None, ...]]  # loss, norm and rate, by the row's place in the file


@dataclass(frozen=True)
class History:
    """A past run, cleaned up.

    Attributes:
        points: In training order, with strictly rising steps. Each has a loss, a norm or both.
        columns: The file's name for each field of `Point` that it has.
        notes: What the user should know: whatever was assumed, renumbered or left out.
    """

    points: list[Point]
    columns: dict[str, str]
    notes: list[str]


def read_history(
    path: str | PathLike[str],
    *,
    step: str | None = None,
    loss: str | None = None,
    grad_norm: str | None = None,
    lr: str | None = None,
) -> History:
    """Read console output, CSV, JSON Lines, `trainer_state.json` or TensorBoard events.

    Each keyword names a column, or is "none" to do without it. Columns that are not named are
    found by their usual names.

    Raises:
        InputError: The file is unreadable, ambiguous, too large, or has nothing to replay.
    """
    options = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr}
    try:
        table = read_table(Path(path), options)
        chosen = columns.choose_values(table, options)
        marks = decimal_marks(
            map(table.columns.__getitem__, chosen.values()), table.comma_is_decimal
        )
        rows = _training_rows(table, chosen, marks)
        counter, steps, epochs = _steps(table, rows, chosen, options, marks)
    except LogError:
        raise
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    points = [Point(number, *rows[row]) for row, number in steps.items()]
    points = untangled(points, list(map(epochs.get, steps)), table.notes)
    return History(_with_hidden_nans(points, table.notes), counter | chosen, table.notes)


def _training_rows(table: Table, chosen: Mapping[str, str], marks: str) -> Rows:
    evaluated: set[int] = set()
    for name, column in table.columns.items():
        if name.lower() in columns.SPLITS:
            labels = set(filter(columns.evaluation_words, set(map(str, column.values()))))
            evaluated.update(row for row, label in column.items() if str(label) in labels)
    if evaluated:
        table.notes.append(f"Left out {count(len(evaluated), 'row')} marked as evaluation.")
    places = sorted(set().union(*(table.columns[name] for name in chosen.values())) - evaluated)
    losses, norms, rates = (_parsed(table, chosen.get(f), places, marks) for f in Point._fields[1:])
    _clear_padding(losses, norms, rates, table.notes)
    every = zip(places, zip(losses, norms, rates, strict=True), strict=True)
    rows: Rows = {place: values for place, values in every if values != (None, None, None)}
    if all(values[:2] == (None, None) for values in rows.values()):
        raise InputError(f"found no training values under {listing(chosen.values())}")
    return rows


def _parsed(table: Table, name: str | None, places: list[int], marks: str) -> Cells:
    column, values = table.columns[name] if name else {}, []
    try:
        for place in places:
            values.append(parse(column.get(place), marks))
    except ValueError as error:
        problem = "is not a number; correct it or leave it empty"
        if isinstance(error, AmbiguousNumberError):
            problem = "may have a decimal or a thousands comma; write it with a decimal point"
        where = f"{table.unit} {place}, column {quote(name)}"
        raise InputError(f"{where}: {quote(column[place])} {problem}") from error
    return values


def _clear_padding(losses: Cells, norms: Cells, rates: Cells, notes: list[str]) -> None:
    """Undo a data frame's NaN for "not logged", which shows in the rate: no schedule gives NaN."""
    blank = [index for index, lr in enumerate(rates) if lr != lr]
    for index in blank:
        rates[index] = None
    cleared = 0
    for column in (losses, norms):
        # If real values come without a rate too, a NaN among them may be the divergence itself.
        if all(cell is None or cell != cell for cell in map(column.__getitem__, blank)) and any(
            rates
        ):
            for index in blank:
                cleared += column[index] is not None
                column[index] = None
    if cleared:
        notes.append(
            f"Took {count(cleared, 'NaN')} for 'not logged', since the learning rate is NaN "
            "there too; --lr none keeps them."
        )


def _steps(
    table: Table, rows: Rows, chosen: Mapping[str, str], options: columns.Options, marks: str
) -> tuple[dict[str, str], dict[int, int], dict[int, int]]:
    """Return the step's column, if there is one, and the step and the epoch of each row."""

    def whole_numbers(name: str | None) -> dict[int, int]:
        column = table.columns[name] if name else {}
        # 1,000 is a thousand, and so is 1.000 in a file with decimal commas.
        found = ((row, _whole(column.get(row), "," if "," in marks else ".")) for row in rows)
        return {row: number for row, number in found if number is not None}

    candidates = columns.candidates(table, "step", chosen)
    named = columns.named_column(table, "step", options)
    for name in candidates if options["step"] is None else filter(None, [named]):
        steps = whole_numbers(name)
        distinct = len(set(steps.values()))
        # A constant is a setting, and an epoch is a step only if it has a single row.
        varies = distinct > 1 or len(rows) <= len(Point._fields)
        counts = distinct == len(rows) if columns.is_epoch(name) else varies
        if named or (counts and len(steps) * 2 > len(rows)):
            _check_gaps(table, name, steps, rows)
            epoch = next((c for c in candidates if columns.is_epoch(c) and c != name), None)
            return {"step": name}, steps, whole_numbers(epoch)
    table.notes.append("No column counts the steps, so they are numbered from 0; see --step.")
    steps, step, filled = {}, 0, set[int]()
    for row, values in rows.items():  # a value that the step already has starts the next step
        present = {index for index, value in enumerate(values) if value is not None}
        step, filled = (step + 1, present) if filled & present else (step, filled | present)
        steps[row] = step
    return {}, steps, {}


def _whole(cell: Any, mark: str) -> int | None:
    try:
        number = parse(cell.partition("/")[0] if type(cell) is str else cell, mark)  # "120/5000"
    except ValueError:
        return None
    is_whole = number is not None and number.is_integer() and abs(number) <= LARGEST_STEP
    return int(number or 0) if is_whole else None


def _check_gaps(table: Table, name: str, steps: dict[int, int], rows: Rows) -> None:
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


def _with_hidden_nans(points: list[Point], notes: list[str]) -> list[Point]:
    """transformers leaves non-finite losses out of its mean, and logs 0 when all of them were."""
    start, hidden, seen_zero = 0, [], False
    places = [index for index, point in enumerate(points) if point.loss is not None]
    for is_zero, group in groupby(places, key=lambda index: points[index].loss == 0):
        stretch = list(group)
        if is_zero:
            norms = [points[index].grad_norm or 0.0 for index in stretch]
            before = [points[i].loss or 0.0 for i in places[max(start - EDGE_ROWS, 0) : start]]
            # A loss that is truly 0 comes down gradually, or has gradients that vary.
            is_sudden = not seen_zero and bool(before) and median(before) > ROUNDS_TO_ZERO
            is_final = len(stretch) > 1 and stretch[-1] == places[-1]
            is_frozen = len({norm for norm in norms if 0 < norm < math.inf}) <= 1
            if is_frozen and (not all(map(math.isfinite, norms)) or (is_sudden and is_final)):
                hidden += stretch
            else:
                seen_zero = True
        start += len(stretch)
    for index in hidden:
        points[index] = points[index]._replace(loss=math.nan)
    if hidden:
        notes.append(
            f"Took a loss of exactly 0 for NaN at {count(len(hidden), 'step')}, first at "
            f"{points[hidden[0]].step}: transformers logs a NaN loss as 0."
        )
    return points
