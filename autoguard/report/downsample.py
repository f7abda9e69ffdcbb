"""Shortens long series so that a browser can draw them, without losing a spike."""

import math
from collections.abc import Sequence
from typing import TypeVar

Point = tuple[int, float]  # step, value; the value is NaN where the line has a gap
T = TypeVar("T")


def keep_extremes(points: Sequence[Point], limit: int) -> list[Point]:
    """Return about `limit` points at most: the ends, and each bucket's lowest and highest."""
    if len(points) <= limit:
        return list(points)
    width = math.ceil(2 * len(points) / limit)
    kept = {0, len(points) - 1}
    for start in range(0, len(points), width):
        bucket = range(start, min(start + width, len(points)))
        finite = [index for index in bucket if math.isfinite(points[index][1])] or [start]
        kept.add(min(finite, key=lambda index: points[index][1]))
        kept.add(max(finite, key=lambda index: points[index][1]))
    return [points[index] for index in sorted(kept)]


def spread(items: Sequence[T], limit: int) -> list[T]:
    """Return at most `limit` items, evenly spaced, with the first and the last."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]
