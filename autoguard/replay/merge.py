"""Merge rows into one point a step: sparse rows, doubled rows, and restarts."""

from collections import defaultdict
from dataclasses import dataclass, field

from autoguard.record.text import count
from autoguard.replay.history import Point

_MOST_RESTART_NOTES = 5


@dataclass(eq=False)
class _Series:
    """One column's values by step. Steps rise in the order of insertion."""

    values: dict[int, float] = field(default_factory=dict)
    rivals: defaultdict[int, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Other values that were logged earlier at the same step."""
    last: float = float("-inf")

    def has(self, step: int, value: float) -> bool:
        known = self.values.get(step)
        return known == value or (known != known and value != value)  # NaN doubles NaN.

    def add(self, step: int, value: float) -> None:
        if step <= self.last:
            if self.has(step, value):
                return
            self.rivals[step].append(self.values[step])
        self.values[step] = value
        self.last = step

    def drop_from(self, step: int) -> list[int]:
        dropped = []
        while self.last >= step:
            dropped.append(self.values.popitem()[0])
            self.rivals.pop(dropped[-1], None)
            self.last = next(reversed(self.values), float("-inf"))
        return dropped


def merge(rows: list[Point], notes: list[str]) -> list[Point]:
    # Each column has its own clock, since a logger may write one of them late.
    every = losses, norms, rates = _Series(), _Series(), _Series()
    restarts = []
    for row in rows:
        step = row.step
        logged = [(s, value) for s, value in zip(every, row[1:], strict=True) if value is not None]
        for series, value in logged:
            if step < series.last and not series.has(step, value):
                restarts.append(_restart(every, step, [s for s, _ in logged]))
                break
        for series, value in logged:
            series.add(step, value)

    notes += restarts[:_MOST_RESTART_NOTES]
    if len(restarts) > _MOST_RESTART_NOTES:
        notes.append(f"The step goes back {len(restarts):,} times in all; is --step right?")
    _settle_rivals(every, notes)
    return _points(losses.values, norms.values, rates.values)


def _restart(every: tuple[_Series, ...], step: int, replaced: list[_Series]) -> str:
    """Drop the abandoned attempt, and return a note on it."""
    from_scratch = step <= min(next(iter(series.values), step) for series in replaced)
    # Another column may already hold the new attempt's value for this very step.
    dropped = {s for series in every for s in series.drop_from(step + (series not in replaced))}
    cause = "a new run" if from_scratch else "a resume"
    return (
        f"The step goes back from {max(dropped)} to {step}. Took that for {cause}, and left out "
        f"the earlier attempt's {count(len(dropped), 'logged step')}; to replay those, cut the "
        "log there."
    )


def _settle_rivals(every: tuple[_Series, ...], notes: list[str]) -> None:
    steps = {step for series in every for step in series.rivals}
    if not steps:
        return
    # As a habit they are micro-batches or ranks. Now and then, they are a resume of one step.
    habit = any(len(series.rivals) * 2 > len(series.values) for series in every)
    if habit:
        for series in every:
            for step, earlier in series.rivals.items():
                series.values[step] = (sum(earlier) + series.values[step]) / (len(earlier) + 1)
    notes.append(
        f"Found different values for the same step at {count(len(steps), 'step')}, first at "
        f"{min(steps)}, and took {'their mean' if habit else 'the last'}."
    )


def _points(
    losses: dict[int, float], norms: dict[int, float], rates: dict[int, float]
) -> list[Point]:
    points = []
    lr = None
    for step in sorted({**losses, **norms, **rates}):
        # A rate that was logged between two points goes with the next one.
        lr = rates.get(step, lr)
        if step in losses or step in norms:
            points.append(Point(step, losses.get(step), norms.get(step), lr))
            lr = None
    return points
