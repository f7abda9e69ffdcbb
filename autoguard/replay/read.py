"""Reads the log of a past run: file, table, chosen columns, rows, points."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import merge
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
from autoguard.replay.table import Table, decimal_marks, listing, parse, quote

LARGEST_STEP = 2**53  # past it, floats no longer tell whole numbers apart
ROUNDS_TO_ZERO = 0.01  # a loss below this can fall to a printed 0 by itself

Cells = list[float | None]
Rows = dict[int, tuple[float | None, ...]]  # loss, norm and rate, by the row's place in the file


@dataclass(frozen=True)
class History:
    """A past run, cleaned up."""

    points: list[Point]  # with strictly rising steps; each has a loss, a norm or both
    columns: dict[str, str]  # the file's name for each field of `Point` that it has
    notes: list[str]  # whatever was assumed, renumbered or left out


def read_history(
    path: str | PathLike[str],
    *,
    step: str | None = None,
    loss: str | None = None,
    grad_norm: str | None = None,
    lr: str | None = None,
) -> History:
    """Read console output, CSV, JSON Lines, `trainer_state.json` or TensorBoard events.

    Each keyword names a column, or is "none" to do without it; the rest go by their usual names.
    Raises `InputError` for a file that is unreadable, ambiguous, too large, or has no values.
    """
    options = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr}
    try:
        table = read_table(Path(path), options)
        chosen = columns.choose_values(table, options)
        marks = decimal_marks((table.columns[n] for n in chosen.values()), table.comma_is_decimal)
        rows = _training_rows(table, chosen, marks)
        counter, steps, epochs = _steps(table, rows, chosen, options, marks)
    except LogError:
        raise
    except (InputError, OSError, RecursionError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from error
    table.columns.clear()
    points = [Point(number, *rows.pop(row)) for row, number in steps.items()]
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
    filled = merge(*(sorted(table.columns[name]) for name in chosen.values()))
    places = [place for place, _ in groupby(filled) if place not in evaluated]
    losses, norms, rates = (_parsed(table, chosen.get(f), places, marks) for f in Point._fields[1:])
    for name in chosen.values():  # a long log's text takes more memory than its numbers
        table.columns[name] = {}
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
        where = f"{table.unit} {place}, column {quote(name)}"
        raise InputError(f"{where}: {quote(column[place])} {error}") from error
    return values


def _clear_padding(losses: Cells, norms: Cells, rates: Cells, notes: list[str]) -> None:
    """Undo a data frame's NaN for "not logged", which shows in the rate: no schedule gives NaN."""
    blank = [index for index, lr in enumerate(rates) if lr != lr]
    cleared = 0
    for column in (losses, norms):
        cells = [cell for index in blank if (cell := column[index]) is not None]
        # If real values come without a rate too, a NaN among them may be the divergence itself.
        if all(map(math.isnan, cells)) and any(lr and lr == lr for lr in rates):
            cleared += len(cells)
            for index in blank:
                column[index] = None
    for index in blank:
        rates[index] = None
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
            gaps = [row for row in rows if row not in steps and rows[row][:2] != (None, None)]
            if gaps:  # such as a row of totals
                where = f"{table.unit} {gaps[0]}, column {quote(name)}"
                if len(gaps) >= len(steps):
                    raise InputError(f"{where}: not a whole number; --step none counts the rows")
                table.notes.append(f"Left out {count(len(gaps), 'row')} with no step: see {where}.")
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


def _with_hidden_nans(points: list[Point], notes: list[str]) -> list[Point]:
    """transformers leaves non-finite losses out of its mean, and logs 0 when all of them were."""
    hidden: list[int] = []
    places = [index for index, point in enumerate(points) if point.loss is not None]
    losses = [points[index].loss or 0.0 for index in places]
    stretches = [list(g) for loss, g in groupby(range(len(places)), losses.__getitem__) if not loss]
    for stretch in stretches:
        norms = [points[places[i]].grad_norm or 0.0 for i in stretch]
        before = losses[max(stretch[0] - EDGE_ROWS, 0) : stretch[0]]
        # A loss that is truly 0 comes down gradually, or has gradients that vary.
        is_sudden = len(stretches) == 1 and median(before or [0]) > ROUNDS_TO_ZERO
        is_final = len(stretch) > 1 and stretch[-1] == len(places) - 1
        is_frozen = len({norm for norm in norms if 0 < norm < math.inf}) <= 1
        if is_frozen and (not all(map(math.isfinite, norms)) or (is_sudden and is_final)):
            hidden += (places[i] for i in stretch)
    for index in hidden:
        points[index] = points[index]._replace(loss=math.nan)
    if hidden:
        notes.append(
            f"Took a loss of exactly 0 for NaN at {count(len(hidden), 'step')}, first at "
            f"{points[hidden[0]].step}: transformers logs a NaN loss as 0."
        )
    return points
