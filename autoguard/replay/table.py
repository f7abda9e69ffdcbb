"""What every format is read into, and how its cells become numbers, however they were spelled."""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from autoguard.record.format import InputError

MAX_ROWS = 5_000_000  # a million steps, even with each value on a row of its own; all in memory
KEPT_AS_TEXT = 1000  # cells of a column; enough to show how the file writes its numbers
NAMES_SHOWN = 12  # keeps a message to a few lines of a terminal
CHARACTERS_SHOWN = 80  # likewise

Column = dict[int, Any]  # the cells that are not empty, by their row's place in the file

_MISSING = {"", "none", "null", "undefined", "na", "n/a", "#n/a", "<na>", "-", "--", "\u2014"}
_WRAPPED = re.compile(r"[a-z][\w.]{4,9}\(\[?([^,\])]+).*\)|\[([^,]*)\]|'(.*)|=?\"(.*)\"")
_SPELLING = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u221e": "inf"} | dict.fromkeys(" \xa0\u202f'\u2019", "")
)
# 1,234 and 1.234: the mark may set off decimals or thousands.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PLAIN = re.compile(r"-?\d{1,15}(?:\.\d+)?(?:e[-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d*)?")
_SURELY_DECIMAL = {
    mark: re.compile(rf"^(?![-+]?[1-9]\d{{0,2}}[.,]\d{{3}}$)[-+\d{other}]*\{mark}[-+\deE]+$", re.M)
    for mark, other in ((".", ","), (",", "."))
}


@dataclass
class Table:
    """A log before any column is chosen or any cell is parsed."""

    wanted: Callable[[str], bool]  # whether to keep a column's cells; a log can have thousands
    unit: str = "line"  # what the keys of a column count, for messages
    names: dict[str, None] = field(default_factory=dict)  # of every column, wanted or not
    columns: dict[str, Column] = field(default_factory=dict)
    comma_is_decimal: bool = False  # the layout says that 1,234 is a little over one
    notes: list[str] = field(default_factory=list)

    def column(self, name: str) -> Column | None:
        """Return the column to fill, or None if it is not wanted."""
        if name not in self.names:
            self.names[name] = None
            if self.wanted(name):
                self.columns[name] = {}
        return self.columns.get(name)

    def add_row(self, row: int, cells: Iterable[tuple[str, Any]]) -> None:
        for name, cell in cells:
            if (column := self.column(name)) is not None and cell is not None:
                column[row] = cell if len(column) < KEPT_AS_TEXT else _compact(cell)
                if len(column) > MAX_ROWS:
                    raise InputError(f"longer than the limit of {MAX_ROWS:,} rows; replay a part")


def _compact(cell: Any) -> Any:
    """A number that can be read in only one way takes half the memory as a float."""
    is_plain = type(cell) is str and _PLAIN.fullmatch(cell) and not _EITHER.fullmatch(cell)
    return float(cell) if is_plain else cell


def decimal_marks(columns: Iterable[Column], comma_is_decimal: bool) -> str:
    """Return the marks that set off decimals in this file: none, one, or both."""
    text = "\n".join(c.strip() for column in columns for c in column.values() if type(c) is str)
    marks = "".join(m for m, sure in _SURELY_DECIMAL.items() if m in text and sure.search(text))
    return marks or ("," if comma_is_decimal and "," in text else "")


def parse(cell: Any, marks: str) -> float | None:
    """Return None for a cell that says "not logged"; a ValueError says what else is wrong."""
    if cell is None or type(cell) is float:
        return cell
    text = str(cell).strip()  # by way of text, a huge integer is infinite and no error
    if marks != ",":
        try:  # the common spelling, kept fast
            return float(text)
        except ValueError:
            pass
    if text.lower() in _MISSING:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        text = "".join(wrapped.groups(""))
    text = text.translate(_SPELLING)
    if grouped := _GROUPED.fullmatch(text):
        mark, either = grouped[1], _EITHER.fullmatch(text)
        if either and not marks and mark == ",":
            raise ValueError("may have a decimal or a thousands comma; use a decimal point")
        if not (either and mark in (marks or ".")):
            text = text.replace(mark, "")
    with suppress(ValueError):
        return float(text.replace(",", "."))
    raise ValueError("is not a number; correct it or leave it empty")


def is_number(cell: Any) -> bool:
    try:
        return parse(cell, ".,") is not None
    except ValueError:
        return False


def quote(value: object) -> str:
    """Show text from the file: cut short, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= CHARACTERS_SHOWN else text[:CHARACTERS_SHOWN] + "...")


def listing(names: Iterable[object]) -> str:
    every = list(dict.fromkeys(names))
    shown = ", ".join(map(quote, every[:NAMES_SHOWN]))
    hidden = len(every) - NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
