"""Read the log of a past run: file, table, chosen columns, rows, points."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from os import PathLike
from pathlib import Path

from autoguard.record.format import InputError
from autoguard.replay import columns, numbers
from autoguard.replay.formats import read_table
from autoguard.replay.history import History, Point
from autoguard.replay.merge import merge
from autoguard.replay.order import in_training_order
from autoguard.replay.resets import join_epochs
from autoguard.replay.rows import training_rows
from autoguard.replay.steps import number_rows
from autoguard.replay.wording import listing


def read_history(
    path: str | PathLike[str],
    *,
    step: str | None = None,
    loss: str | None = None,
    grad_norm: str | None = None,
    lr: str | None = None,
) -> History:
    """Read a CSV, TSV, JSON Lines, `trainer_state.json` or TensorBoard log.

    Each keyword names a column, or is "none" to do without it. Columns that are not named are
    found by their usual names.

    Raises:
        InputError: The file is unreadable, ambiguous, too large, or has nothing to replay.
    """
    overrides = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr}
    try:
        with _no_cycle_collection():
            rows, chosen, notes = _read_rows(Path(path), overrides)
            points = _untangled(rows, notes)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return History(points, chosen, notes)


def _read_rows(
    path: Path, overrides: columns.Overrides
) -> tuple[list[Point], dict[str, str], list[str]]:
    table = read_table(path, columns.wanted_by(overrides))
    chosen = columns.choose_values(table, overrides)
    cells = (table.columns[name] for name in chosen.values())
    marks = numbers.decimal_marks(cells, table.comma_is_decimal)
    values = training_rows(table, chosen, marks)
    if all(loss is None and norm is None for loss, norm, _ in values.values()):
        raise InputError(f"found no training values under {listing(chosen.values())}")
    step, rows = number_rows(table, values, chosen, overrides["step"], marks)
    return rows, chosen if step is None else {"step": step, **chosen}, table.notes


def _untangled(rows: list[Point], notes: list[str]) -> list[Point]:
    # Most logs are in order with one row a step, and checking is far cheaper than merging.
    is_tidy = all(before.step < after.step for before, after in pairwise(rows))
    if is_tidy and not any(row.loss is None and row.grad_norm is None for row in rows):
        return rows
    return merge(join_epochs(in_training_order(rows, notes), notes), notes)


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Reading makes millions of tuples and no cycles; looking for some would slow it a lot."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
