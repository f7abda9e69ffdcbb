"""A run's records in order: its segments, from one resume to the next, and its loss over them."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from statistics import median, median_low
from typing import Any

from autoguard.record.reader import Record, to_decision, to_metrics
from autoguard.record.text import number
from autoguard.record.types import Decision, Metrics

LEVEL_ROWS = 20  # logged steps whose median is the level of the loss, whatever single batches do
DEAD_ROWS = 3  # last logged losses; one or two that are not finite may be bad batches
OPENING_ROWS = 3  # first logged losses; their median is where the run began
NOISE_MULTIPLE = 2  # of the usual change between rows; the level wanders less than this
RUN_SETBACK = 0.2  # of the loss's scale; the lowest of many levels is a lucky one, so this is wide


@dataclass
class Segment:
    """What is known of one segment.

    Attributes:
        run_id: As in `Decision`.
        index: The `segment` field of its records.
        mode: From the start record.
        summary: The summary record; None while the run goes on, or if it was killed.
        decisions: In the order they were made.
        rows: The logged metrics, not always in step order.
        last_step: The highest step with a decision or with metrics.
    """

    run_id: str
    index: int
    mode: str | None = None
    summary: Mapping[str, Any] | None = None
    decisions: list[Decision] = field(default_factory=list)
    rows: list[Metrics] = field(default_factory=list)
    last_step: int | None = None

    def last_rebaseline(self, until: float = math.inf) -> int:
        """Return the step of the last change of data or weights, or -1."""
        changes = (d.step for d in self.decisions if d.action == "rebaseline" and d.applied)
        return max((step for step in changes if step <= until), default=-1)

    def add(self, record: Decision | Metrics) -> None:
        if isinstance(record, Decision):
            self.decisions.append(record)
        else:
            self.rows.append(record)
        if self.last_step is None or record.step > self.last_step:
            self.last_step = record.step


class Segments:
    """The segments of a log, in order of first appearance."""

    def __init__(self) -> None:
        self._segments: dict[tuple[str, int], Segment] = {}

    @classmethod
    def of(
        cls,
        decisions: Iterable[Decision],
        metrics: Iterable[Metrics] = (),
        summaries: Iterable[Mapping[str, Any]] = (),
    ) -> "Segments":
        """Build them from records that are already in memory."""
        segments = cls()
        records: list[Decision | Metrics] = [*metrics, *decisions]
        for record in records:
            segments._get(record.run_id, record.segment).add(record)
        for summary in summaries:
            segments.add({**summary, "kind": "summary"})
        return segments

    def add(self, record: Record) -> None:
        """Take the next record of a log."""
        kind = record["kind"]
        if kind not in ("start", "decision", "metrics", "summary"):
            return
        segment = self._get(record.get("run_id") or "", record.get("segment") or 0)
        if kind == "metrics":
            segment.add(to_metrics(record))
        elif kind == "decision":
            segment.add(to_decision(record))
        elif kind == "summary":
            segment.summary = record
        else:
            segment.mode, segment.summary = record.get("mode"), None

    def by_run(self) -> list[list[Segment]]:
        """Return each run's segments in order."""
        runs: dict[str, list[Segment]] = {}
        for segment in self._segments.values():
            runs.setdefault(segment.run_id, []).append(segment)
        return [sorted(run, key=lambda segment: segment.index) for run in runs.values()]

    def _get(self, run_id: str, index: int) -> Segment:
        if (run_id, index) not in self._segments:
            self._segments[run_id, index] = Segment(run_id, index)
        return self._segments[run_id, index]


def lasting_rows(run: Sequence[Segment]) -> list[Metrics]:
    """Return the metrics in step order, without those that a resume did again."""
    lasting: list[Metrics] = []
    for segment in run:
        for row in sorted(segment.rows, key=lambda row: row.step):
            while lasting and lasting[-1].step >= row.step:
                lasting.pop()
            lasting.append(row)
    return lasting


class LossCurve:
    """The level of the logged loss, and whether one level is worse than another."""

    def __init__(self, rows: Sequence[Metrics]) -> None:
        known = [(row.step, row.loss) for row in rows if row.loss is not None]
        self._steps = [step for step, _ in known]
        self._losses = [loss if math.isfinite(loss) else math.inf for _, loss in known]

    def level(self, after: int, until: int) -> float | None:
        """Return the level at the end of these steps, if a loss was logged in them."""
        losses = self._between(after, until)[-LEVEL_ROWS:]
        return median_low(losses) if losses else None

    def levels(self, after: int, until: int | None = None) -> list[float]:
        """Return the successive levels over these steps. The last one ends where they do."""
        losses = self._between(after, until)
        ends = range(len(losses), LEVEL_ROWS - 1, -LEVEL_ROWS)[::-1] or [len(losses)]
        return [median_low(losses[max(end - LEVEL_ROWS, 0) : end]) for end in ends if end]

    def is_worse(self, now: float, then: float, share: float) -> bool:
        """Whether the loss rose by more than its noise, and by more than `share` of its scale."""
        if not math.isfinite(now):
            return True
        # Near zero the loss is no scale for itself, but what the run had gained is one.
        gain = median_low(self._losses[:LEVEL_ROWS]) - then
        scale = max(abs(then), gain / 2 if math.isfinite(gain) else 0)
        return now - then > max(NOISE_MULTIPLE * self._noise, share * scale)

    def setback(self, after: int) -> str:
        """Say how the loss ended above its best level since this step, if it did."""
        levels = self.levels(after)
        if not levels:
            return ""
        end = levels[-1]
        if not math.isfinite(max(end, min(self._losses[-DEAD_ROWS:]))):
            return "the loss was not finite at the end"
        return (above := self.above(end, after)) and f"the loss ended at {number(end)}, {above}"

    def above(self, loss: float, after: int, until: int | None = None) -> str:
        """Name the level of these steps that `loss` is clearly worse than, if there is one."""
        levels = self.levels(after, until)
        if not levels:
            return ""
        if self.is_worse(loss, min(levels), RUN_SETBACK):
            return f"above its best of {number(min(levels))}"
        # A run can blow up within its first level. So few rows are noisy, so the margin is wider.
        opening = median_low(self._between(after, until)[:OPENING_ROWS])
        if math.isfinite(opening) and self.is_worse((opening + loss) / 2, opening, RUN_SETBACK):
            return f"above the {number(opening)} where it began"
        return ""

    def has_fallen(self, since: int) -> bool:
        """Whether the loss ended clearly below its level at this step."""
        then, later = self.level(-1, since), self.levels(since)
        return then is not None and bool(later) and self.is_worse(then, later[-1], RUN_SETBACK)

    @cached_property
    def _noise(self) -> float:
        changes = (abs(after - before) for before, after in pairwise(self._losses))
        finite = [change for change in changes if math.isfinite(change)]
        return median(finite) if finite else 0.0

    def _between(self, after: int, until: int | None) -> list[float]:
        end = None if until is None else bisect_right(self._steps, until)
        return self._losses[bisect_right(self._steps, after) : end]
