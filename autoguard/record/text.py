"""Small helpers for showing a log's values to people."""

import math
from typing import Any


def printable(text: object) -> str:
    """Spell out control characters, so that a log cannot move the cursor or forge a line."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float) -> str:
    """Show three significant digits."""
    if math.isnan(value):
        return "NaN"
    if math.isinf(value):
        return "infinity" if value > 0 else "-infinity"
    return f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:.3g}"


def count(amount: int, noun: str) -> str:
    """Return "1 step" or "1,200 steps"."""
    return f"{amount:,} {noun}" + ("" if amount == 1 else "s")


def capital(text: str) -> str:
    """Unlike `str.capitalize`, it leaves the rest as it is."""
    return text[:1].upper() + text[1:]


def plain(value: Any) -> str:
    """Show a value of any JSON type without the brackets and quotes. Empty parts are left out."""
    if isinstance(value, float):
        return number(value)
    if isinstance(value, list | tuple):
        separator = ", " if all(isinstance(item, int | float) for item in value) else "; "
        return separator.join(filter(None, map(plain, value)))
    if isinstance(value, dict):
        return "; ".join(f"{key} = {text}" for key, item in value.items() if (text := plain(item)))
    return "" if value is None else str(value)


def describe_error(error: BaseException) -> str:
    """One line, without the tensor that such messages often go on to print."""
    words = str(error).strip().partition("\n")[0][:200].rstrip(": ")
    return f"{type(error).__name__}: {words}" if words else type(error).__name__
