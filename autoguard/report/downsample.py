"""Shortens long series so that a browser can draw them, without losing a spike."""

import math
from collections.abc import Container, Sequence
from typing import TypeVar

Point = tuple[int, float]  # step, value; the value is NaN where the line has a gap
T = TypeVar("T")


def keep_extremes(points: Sequence[Point], limit: int, keep: Container[int] = ()) -> list[Point]:
    """Return the ends, the steps in `keep`, and the lowest and highest of `limit / 2` buckets."""
    if len(points) <= limit:
        return list(points)
    width = math.ceil(2 * len(points) / limit)
    kept = {0, len(points) - 1} | {i for i, (step, _) in enumerate(points) if step in keep}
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
