"""A run's records in order: its segments, from one resume to the next."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from autoguard.record.reader import Record, typed
from autoguard.record.types import Decision, Metrics


@dataclass
class Segment:
    """What is known of one segment.

    Attributes:
        run_id: As in `Decision`.
        index: The `segment` field of its records.
        mode: From the start record.
        config: Likewise.
        launch: Likewise.
        summary: The summary record; None while the run goes on, or if it was killed.
        decisions: In the order they were made.
        rows: The logged metrics, not always in step order.
        first_step: Where it began: by its start record, since its first steps may not be logged.
        last_step: The highest step with a decision or with metrics.
    """

    run_id: str
    index: int
    mode: str | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    summary: Mapping[str, Any] | None = None
    decisions: list[Decision] = field(default_factory=list)
    rows: list[Metrics] = field(default_factory=list)
    first_step: float = math.inf
    last_step: int | None = None
    launch: str | None = None

    def last_rebaseline(self, until: float = math.inf) -> int:
        """Return the step of the last change of data or weights, or -1."""
        changes = (d.step for d in self.decisions if d.action == "rebaseline" and d.applied)
        return max((step for step in changes if step <= until), default=-1)

    def add(self, record: Decision | Metrics) -> None:
        if isinstance(record, Decision):
            self.decisions.append(record)
        else:
            self.rows.append(record)
        self.first_step = min(self.first_step, record.step)
        if self.last_step is None or record.step > self.last_step:
            self.last_step = record.step


class Segments:
    """The segments of a log, in order of first appearance."""

    def __init__(self) -> None:
        self._segments: dict[tuple[str, int], Segment] = {}

    @classmethod
    def of(cls, records: Iterable[Record | Decision | Metrics]) -> "Segments":
        segments = cls()
        for record in records:
            segments.add(record)
        return segments

    def add(self, record: Record | Decision | Metrics) -> None:
        """Takes the next record of a log, or of a replay."""
        if not isinstance(record, dict):
            self._get(record.run_id, record.segment).add(record)
            return
        kind = record["kind"]
        if kind not in ("start", "decision", "metrics", "summary"):
            return
        segment = self._get(record.get("run_id") or "", record.get("segment") or 0)
        if kind == "metrics":
            segment.add(typed(Metrics, record))
        elif kind == "decision":
            segment.add(typed(Decision, record))
        elif kind == "summary":
            segment.summary = record
        else:
            segment.mode, segment.summary = record.get("mode"), None
            segment.config, segment.launch = record.get("config") or {}, record.get("launch")
            if record.get("step") is not None:
                segment.first_step = min(segment.first_step, record["step"])

    def by_run(self) -> list[list[Segment]]:
        runs: dict[str, list[Segment]] = {}
        for segment in self._segments.values():
            runs.setdefault(segment.run_id, []).append(segment)
        return [sorted(run, key=lambda segment: segment.index) for run in runs.values()]

    def _get(self, run_id: str, index: int) -> Segment:
        if (run_id, index) not in self._segments:
            self._segments[run_id, index] = Segment(run_id, index)
        return self._segments[run_id, index]


def lasting_rows(run: Sequence[Segment]) -> list[Metrics]:
    """The metrics in step order, without those that a resume did again."""
    rows = {row.step: row for each, end in _ends(run) for row in each.rows if row.step < end}
    return [rows[step] for step in sorted(rows)]


def lasting_decisions(run: Sequence[Segment]) -> list[Decision]:
    """The same for the decisions."""
    return [d for each, end in _ends(run) for d in each.decisions if d.step < end]


def _ends(run: Sequence[Segment]) -> Iterator[tuple[Segment, float]]:
    """Each segment, with the step from which a later one took over."""
    for index, segment in enumerate(run):
        yield segment, min((later.first_step for later in run[index + 1 :]), default=math.inf)
