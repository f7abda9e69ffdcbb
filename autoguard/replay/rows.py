"""Parse the chosen columns, and keep the rows that describe a training step."""

import math
from collections.abc import Mapping

from autoguard.record.format import InputError
from autoguard.record.text import count
from autoguard.replay import names, numbers, own_log
from autoguard.replay.table import Table
from autoguard.replay.wording import quote

Values = tuple[float | None, float | None, float | None]
"""Loss, gradient norm and learning rate."""

Cells = list[float | None]


def training_rows(table: Table, chosen: Mapping[str, str], marks: str) -> dict[int, Values]:
    """Return the values of each row that has any, by its place in the file."""
    columns = [table.columns[name] for name in chosen.values()]
    rows = sorted(set().union(*columns) - _evaluation_rows(table))
    if own_log.recognises(table):
        rows = own_log.metric_rows(table, rows)
    losses, norms, rates = (
        _parsed(table, chosen.get(field), rows, marks) for field in ("loss", "grad_norm", "lr")
    )
    if any(map(_is_nan, rates)):
        _clear_padding(losses, norms, rates, table.notes)
    every = zip(rows, zip(losses, norms, rates, strict=True), strict=True)
    return {row: values for row, values in every if values != (None, None, None)}


def _evaluation_rows(table: Table) -> set[int]:
    rows: set[int] = set()
    for name, column in table.columns.items():
        if names.is_split(name):
            labels = set(filter(names.is_evaluation, set(map(str, column.values()))))
            rows.update(row for row, label in column.items() if str(label) in labels)
    if rows:
        table.notes.append(f"Left out {count(len(rows), 'row')} marked as evaluation.")
    return rows


def _parsed(table: Table, name: str | None, rows: list[int], marks: str) -> Cells:
    if name is None:
        return [None] * len(rows)
    cells = list(map(table.columns[name].get, rows))
    if plain := numbers.parse_plain(cells, marks):
        return plain
    values = []
    for row, cell in zip(rows, cells, strict=True):
        try:
            values.append(None if cell is None else numbers.parse(cell, marks))
        except ValueError as error:
            problem = (
                "may have a decimal or a thousands comma; write it with a decimal point"
                if isinstance(error, numbers.AmbiguousNumberError)
                else "is not a number; correct it or leave it empty"
            )
            where = f"{table.unit} {row}, column {quote(name)}"
            raise InputError(f"{where}: {quote(cell)} {problem}") from error
    return values


def _clear_padding(losses: Cells, norms: Cells, rates: Cells, notes: list[str]) -> None:
    """Undo a data frame's NaN for "not logged", which shows in the rate: no schedule gives NaN."""
    blank = [index for index, lr in enumerate(rates) if _is_nan(lr)]
    for index in blank:
        rates[index] = None
    cleared = 0
    for column in (losses, norms):
        # If real values come without a rate too, a NaN among them may be the divergence itself.
        if all(column[index] is None or _is_nan(column[index]) for index in blank) and any(rates):
            for index in blank:
                cleared += column[index] is not None
                column[index] = None
    if cleared:
        notes.append(
            f"Took {count(cleared, 'NaN')} for 'not logged', since the learning rate is NaN "
            "there too; --lr none keeps them."
        )


def _is_nan(value: float | None) -> bool:
    return value is not None and math.isnan(value)
