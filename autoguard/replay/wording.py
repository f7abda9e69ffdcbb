"""Pieces of the readers' messages."""

from collections.abc import Iterable

_MOST_NAMES = 12  # Keeps a message to a few lines of a terminal.
_MOST_CHARACTERS = 80


def quote(value: object) -> str:
    """Show text from the file: cut short, with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "...")


def listing(names: Iterable[object]) -> str:
    every = list(dict.fromkeys(names))
    shown = ", ".join(map(quote, every[:_MOST_NAMES]))
    hidden = len(every) - _MOST_NAMES
    return f"{shown} and {hidden} more" if hidden > 0 else shown


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
