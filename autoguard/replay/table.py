"""What each file format is read into, before any column is chosen or any cell is parsed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Column = dict[int, Any]
"""The cells that are not empty, by their row's place in the file. Most logs are sparse."""

Wanted = Callable[[str], bool]
"""Says by a column's name whether to keep its cells. A log can have thousands of columns."""


@dataclass
class Table:
    unit: str = "line"
    """What the keys of a column count, for messages."""
    names: list[str] = field(default_factory=list)
    """Every column in the file."""
    columns: dict[str, Column] = field(default_factory=dict)
    """The wanted ones."""
    comma_is_decimal: bool = False
    """The file's layout says that 1,234 is a little over one."""
    notes: list[str] = field(default_factory=list)

    def add_column(self, name: str, wanted: Wanted) -> Column | None:
        """Return the column to fill, or None if it is not wanted."""
        if name not in self.columns:
            self.names.append(name)
            if wanted(name):
                self.columns[name] = {}
        return self.columns.get(name)
