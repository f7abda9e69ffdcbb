"""Sorts records into segments: the stretches of a run between one resume and the next."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from autoguard.record.parser import Record
from autoguard.record.reader import to_decision
from autoguard.record.types import Decision, Metrics


@dataclass
class Segment:
    """What is known of one segment.

    Attributes:
        run_id: As in `Decision`.
        index: The `segment` field of its records.
        mode: From the start record.
        summary: The summary record; None while the run goes on, or if it was killed.
        decisions: In the order they were made.
        losses: The logged loss at each step that has one.
        last_step: The highest step with a decision or with metrics.
    """

    run_id: str
    index: int
    mode: str | None = None
    summary: Mapping[str, Any] | None = None
    decisions: list[Decision] = field(default_factory=list)
    losses: dict[int, float] = field(default_factory=dict)
    last_step: int | None = None

    def add_decision(self, decision: Decision) -> None:
        self.decisions.append(decision)
        self.add_step(decision.step, None)

    def add_step(self, step: int, loss: float | None) -> None:
        if self.last_step is None or step > self.last_step:
            self.last_step = step
        if loss is not None:
            self.losses[step] = loss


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
        for row in metrics:
            segments._get(row.run_id, row.segment).add_step(row.step, row.loss)
        for decision in decisions:
            segments._get(decision.run_id, decision.segment).add_decision(decision)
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
            segment.add_step(record["step"], record.get("loss"))
        elif kind == "decision":
            segment.add_decision(to_decision(record))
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
