"""What a training log comes down to, whatever its format."""

from dataclasses import dataclass
from typing import NamedTuple


class Point(NamedTuple):
    """One logged step. `None` means not logged here; NaN and infinity are observations."""

    step: int
    loss: float | None
    grad_norm: float | None
    lr: float | None


@dataclass(frozen=True)
class History:
    """A past run, cleaned up."""

    points: list[Point]
    """In training order, with strictly rising steps. Each has a loss, a norm or both."""
    columns: dict[str, str]
    """The file's name for each field of `Point` that it has."""
    notes: list[str]
    """What the user should know: whatever was assumed, renumbered or left out."""
