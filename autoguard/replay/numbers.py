"""Turn cells into numbers, however the logger or the spreadsheet spelled them."""

import re
from collections.abc import Iterable
from typing import Any

from autoguard.replay.table import Column

_MISSING = {"", "none", "null", "undefined", "na", "n/a", "#n/a", "<na>", "-", "--", "\u2014"}
_WRAPPED = re.compile(r"(?:tensor|array|np\.float\d+)\(\[?([^,\])]+).*\)|\[(.*)\]|'(.*)|=?\"(.*)\"")
_SPELLING = str.maketrans(
    {"\u2212": "-", "\u2013": "-", "\u221e": "inf"} | dict.fromkeys(" \xa0\u202f'\u2019", "")
)
# 1,234 and 1.234: the mark may set off decimals or thousands.
_EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])(?:\d{2,3}\1)*\d{3}(?:(?!\1)[.,]\d*)?")
_SURELY_DECIMAL = {
    mark: re.compile(rf"^(?![-+]?[1-9]\d{{0,2}}[.,]\d{{3}}$)[-+\d{other}]*\{mark}[-+\deE]+$", re.M)
    for mark, other in ((".", ","), (",", "."))
}


class AmbiguousNumberError(ValueError):
    """Nothing in the file says whether the cell's comma sets off decimals or thousands."""


def decimal_marks(columns: Iterable[Column], comma_is_decimal: bool) -> str:
    """Return the marks that set off decimals in this file: none, one, or both."""
    text = "\n".join(c.strip() for column in columns for c in column.values() if type(c) is str)
    marks = "".join(m for m, sure in _SURELY_DECIMAL.items() if m in text and sure.search(text))
    return marks or ("," if comma_is_decimal and "," in text else "")


def parse(cell: Any, marks: str) -> float | None:
    """Return None for a cell that says "not logged"; raise ValueError if it is no number."""
    kind = type(cell)
    if kind is str:
        try:  # The common spellings, kept fast.
            if marks != ",":
                return float(cell)
            if "." not in cell:
                return float(cell.replace(",", "."))
        except ValueError:
            pass
        return _parse_text(cell.strip(), marks)
    if kind is float:
        return cell
    if kind is int:
        return float(str(cell))  # By way of text, a huge one is infinite and no error.
    if kind is list and len(cell) == 1:
        return parse(cell[0], marks)
    raise ValueError(cell)


def parse_plain(cells: list[Any], marks: str) -> list[float | None] | None:
    """Parse a column as a program writes it, several times faster. Return None for any other."""
    if marks == "," or bool in set(map(type, cells)):
        return None
    try:
        return [None if cell is None else float(cell) for cell in cells]
    except (ValueError, TypeError, OverflowError):
        return None


def is_number(cell: Any) -> bool:
    try:
        return parse(cell, ".,") is not None
    except ValueError:
        return False


def _parse_text(text: str, marks: str) -> float | None:
    if text.lower() in _MISSING:
        return None
    if wrapped := _WRAPPED.fullmatch(text):
        text = "".join(wrapped.groups(""))
    text = text.translate(_SPELLING)
    if grouped := _GROUPED.fullmatch(text):
        mark, either = grouped[1], _EITHER.fullmatch(text)
        if either and not marks and mark == ",":
            raise AmbiguousNumberError(text)
        if not (either and mark in (marks or ".")):
            text = text.replace(mark, "")
    return float(text.replace(",", "."))
