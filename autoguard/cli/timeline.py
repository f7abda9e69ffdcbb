"""Prints decisions as a timeline of incidents."""

import shutil
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from autoguard.record.advice import advise
from autoguard.record.evidence import diagnosis_rows, is_notice, whereabouts
from autoguard.record.incidents import Incident, find_incidents
from autoguard.record.segments import Segment, Segments
from autoguard.record.text import count, printable
from autoguard.record.types import Decision
from autoguard.record.verdict import how_it_ended

ACTION_WIDTH = len("undo_rollback")
LABEL_WIDTH = len("Suspected:")
NOT_IN_DECISIONS = ("Result", "Cost")  # the rest of an account would repeat the lines above it
MIN_WIDTH = 60  # columns; narrower wrapping is harder to read than none


@dataclass(frozen=True)
class Selection:
    """The decisions to show. No actions means all of them."""

    actions: frozenset[str] = frozenset()
    steps: range | None = None

    def __contains__(self, decision: Decision) -> bool:
        if self.actions and decision.action not in self.actions:
            return False
        return self.steps is None or decision.step in self.steps


class Timeline:
    """Prints each part of a growing log once.

    Incidents are found before the selection is applied, so a filter changes neither their
    numbers nor their results.
    """

    def __init__(self, segments: Segments, selection: Selection) -> None:
        self._segments = segments
        self._selection = selection
        self._printed: set[tuple[str, int]] = set()
        self._started = False
        self._after_account = False
        # Only a terminal gets wrapped lines, so that grep sees a decision as one.
        columns = shutil.get_terminal_size().columns if sys.stdout.isatty() else 0
        self._width = columns if columns >= MIN_WIDTH else None

    def print_new(self, *, final: bool = False) -> None:
        """Print what later records cannot change; with `final`, everything."""
        runs = self._segments.by_run()
        for run in runs:
            incident_of = {id(d): found for found in find_incidents(run) for d in found.decisions}
            for segment in run:
                resumed = segment is not run[-1]
                self._print_segment(segment, incident_of, final or resumed)
                if final or resumed or segment.summary is not None:
                    self._print_ending(segment, resumed)
            if final and run is not runs[-1]:
                self._print_notes(advise(run).notes)

    def print_rest(self, all_clear: str = "the guard saw no reason to intervene") -> None:
        """Print whatever is left, for a log that will not grow."""
        self.print_new(final=True)
        runs = self._segments.by_run()
        notes = advise(runs[-1]).notes if runs else []
        decisions = [d for run in runs for s in run for d in s.decisions]
        if not decisions:
            remark = "." if notes else f": {all_clear}."
            self._print_block(f"No decisions{remark}")
        elif not any(decision in self._selection for decision in decisions):
            actions = ", ".join(sorted({decision.action for decision in decisions}))
            steps = [decision.step for decision in decisions]
            self._print_block(
                f"No decision matches. The log has {count(len(decisions), 'decision')} "
                f"from step {min(steps)} to {max(steps)}: {actions}."
            )
        self._print_notes(notes)

    def _print_segment(
        self, segment: Segment, incident_of: dict[int, Incident], final: bool
    ) -> None:
        final = final or segment.summary is not None
        if segment.run_id and self._is_new("heading", segment):
            resumed = f", resumed (segment {segment.index})" if segment.index else ""
            mode = f", {segment.mode} mode" if segment.mode else ""
            self._print_block(f"Run {segment.run_id}{resumed}{mode}")
        shown: set[int] = set()  # numbers of the incidents with a selected decision
        for decision in segment.decisions:
            incident = incident_of.get(id(decision))
            if decision in self._selection:
                if incident is not None and incident.number not in shown:
                    shown.add(incident.number)
                    self._print_heading(incident)
                self._print_decision(decision)
            if incident is None or decision is not incident.decisions[-1]:
                continue
            # While the loss is still high it may yet come back, so that account waits.
            judged = incident.until is not None or (incident.is_over and not incident.stayed_worse)
            if incident.number in shown and (final or judged):
                self._print_account(incident)

    def _print_heading(self, incident: Incident) -> None:
        if self._is_new("heading", incident.decisions[0]):
            self._print_block(f"Incident {incident.number}, from step {incident.first_step}")

    def _print_decision(self, decision: Decision) -> None:
        if not self._is_new("decision", decision):
            return
        if self._after_account:
            self._after_account = False
            print()
        action = "notice" if is_notice(decision) else decision.action
        remark = "" if decision.applied or is_notice(decision) else " [not applied]"
        head = f"  step {decision.step:<6} {action:<{ACTION_WIDTH}} "
        self._print_row(head, decision.message + whereabouts(decision) + remark)

    def _print_account(self, incident: Incident) -> None:
        if not self._is_new("account", incident.decisions[-1]):
            return
        rows = [row for row in incident.describe() if row[0] in NOT_IN_DECISIONS]
        self._print_labelled("    ", rows + diagnosis_rows(incident.decisions[-1]))
        self._after_account = True

    def _print_notes(self, notes: Sequence[tuple[str, str]]) -> None:
        if notes:
            self._print_block("For the next run")
            self._print_labelled("  ", notes)

    def _print_labelled(self, indent: str, rows: Sequence[tuple[str, str]]) -> None:
        for label, text in rows:
            self._print_row(f"{indent}{label + ':':<{LABEL_WIDTH}} ", text)

    def _print_ending(self, segment: Segment, resumed: bool) -> None:
        if segment.summary is not None:
            if self._is_new("summary", segment):
                self._print_block(_describe_summary(segment.summary))
        elif segment.mode is not None and self._is_new("no summary", segment):
            where = "" if segment.last_step is None else f" after step {segment.last_step}"
            fate = "was killed" if resumed else "is still going, or it was killed"
            self._print_block(f"No summary{where}: the run {fate}.")

    def _print_block(self, text: str) -> None:
        if self._started:
            print()
        self._after_account = False
        self._print_row("", text)

    def _print_row(self, head: str, text: str) -> None:
        self._started = True
        head, text = printable(head), printable(text)
        if self._width is None or not text.strip():
            print(head + text)
            return
        indent = " " * min(len(head), self._width // 2)
        wrapper = textwrap.TextWrapper(
            self._width, head, indent, break_long_words=False, break_on_hyphens=False
        )
        print(wrapper.fill(text))

    def _is_new(self, part: str, owner: object) -> bool:
        """Return True the first time that it is asked about this part of this object."""
        key = (part, id(owner))
        new = key not in self._printed
        self._printed.add(key)
        return new


def _describe_summary(summary: Mapping[str, Any]) -> str:
    outcome = str(summary.get("outcome") or "ended").capitalize() + how_it_ended(summary)
    return f"{outcome}: {summary['message']}" if summary.get("message") else f"{outcome}."
