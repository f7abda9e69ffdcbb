"""Groups decisions into incidents: what rose, what was done, whether it worked, what it cost."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from autoguard.record.curve import LossCurve
from autoguard.record.evidence import grown_modules, growth, is_notice, measure, size
from autoguard.record.lineage import lost_steps
from autoguard.record.segments import Segment, lasting_rows
from autoguard.record.text import count, number
from autoguard.record.types import Decision

CALM_STEPS = 50  # steps without a decision that end an incident; their metrics are all logged
SETBACK = 0.05  # of the loss's scale; a loss that stays this far above its old level is worse
NORM_RISE = 1.5  # times the typical norm; less is step-to-step noise
LOSS_RISE = 0.1  # of the typical loss; likewise
RISK_RISE = 0.25  # likewise
MODULES_NAMED = 3

EASINGS = ("relax", "loosen_clip")
INTENDED = ("expected_change", "weights_edited")  # the user changed the loss or the weights
_RESULTS = {
    "stopped": "the guard stopped the run",
    "observed": "nothing was changed: these decisions were not applied",
    "undone": "the rollback did not help, so it was undone",
    "data changed": "the data changed: older weights did no better on the same batches",
    "unexplained": "the loss stayed higher, and the guard could not tell why",
}


@dataclass
class Incident:
    """Decisions of one segment that follow each other closely.

    Attributes:
        curve: The loss over the segment.
        until: The step of the next incident or intended change, if the segment has one.
    """

    number: int
    segment: Segment = field(repr=False)
    curve: LossCurve = field(repr=False)
    decisions: list[Decision]
    until: int | None = None

    @property
    def first_step(self) -> int:
        return self.decisions[0].step

    @property
    def last_step(self) -> int:
        return self.decisions[-1].step

    @cached_property
    def cost(self) -> int:
        """The steps that left no trace in the weights."""
        return len(lost_steps(self.decisions))

    @cached_property
    def outcome(self) -> str:
        """A key of `_RESULTS`, or else `open`, `worse` or `settled`."""
        if any(d.action == "stop" and d.applied for d in self.decisions):
            return "stopped"
        if not all(decision.applied for decision in self.decisions):
            return "observed"
        heavy = ("rollback", "undo_rollback", "rebaseline")
        last = next((d for d in reversed(self.decisions) if d.action in heavy), None)
        if last and last.action == "rebaseline":
            return "data changed" if last.reason == "data_changed" else "unexplained"
        if last and last.action == "undo_rollback":
            return "undone"
        if not self.is_over:
            return "open"
        return "worse" if self.stayed_worse else "settled"

    @property
    def is_over(self) -> bool:
        """Whether the run has gone on for long enough to judge the incident."""
        return (self.segment.last_step or 0) - self.last_step > CALM_STEPS

    @cached_property
    def stayed_worse(self) -> str:
        """Says how the loss stayed above its earlier level, if it did."""
        levels = self.curve.levels(self.last_step, self.until)
        if not levels:
            return ""
        # The next incident may have begun long before its first decision, so it is enough that
        # the loss came back in between.
        loss = levels[-1] if self.until is None else min(levels)
        if self.curve.is_worse(later := min(levels[len(levels) // 2 :]), levels[0], SETBACK):
            return f"the loss climbed on, from {number(levels[0])} to {number(max(later, loss))}"
        if self._before is not None and self.curve.is_worse(loss, self._before, SETBACK):
            return f"the loss stayed at {number(loss)} (before: {number(self._before)})"
        # A slow failure has already moved the usual loss by the time of its first decision.
        since = self.segment.last_rebaseline(self.last_step)
        above = self.curve.above(loss, since, None if self.until is None else self.first_step)
        return above and f"the loss stayed at {number(loss)}, {above}"

    def describe(self) -> list[tuple[str, str]]:
        """The account of the incident, as pairs of a label and its text."""
        modules = grown_modules(self.decisions)[:MODULES_NAMED]
        actions = Counter(decision.action for decision in self.decisions).items()
        done = ", ".join(name if n == 1 else f"{name} x{n:,}" for name, n in actions)
        rows = [
            ("Rose", self._rose()),
            ("Modules", ", ".join(f"{name} ({growth(factor)})" for name, factor in modules)),
            ("Proposed" if self.outcome == "observed" else "Done", done),
            ("Result", _RESULTS.get(self.outcome) or self._result()),
            ("Cost", count(self.cost, "step") if self.cost else ""),
        ]
        return [(label, text) for label, text in rows if text]

    def _rose(self) -> str:
        parts = []
        norm, typical = self._peak("grad_norm")
        if norm is not None and not math.isfinite(norm):
            parts.append(f"gradient norm to {number(norm)}")
        elif norm is not None and typical and norm > NORM_RISE * typical:
            parts.append(f"gradient norm to {number(norm)} ({growth(norm / typical)} the usual)")
        loss, typical = self._peak("loss")
        if loss is not None and not math.isfinite(loss):
            parts.append(f"loss to {number(loss)}")
        elif loss is not None and typical is not None and loss - typical > LOSS_RISE * abs(typical):
            parts.append(f"loss to {number(loss)} (usually {number(typical)})")
        risk, _ = self._peak("risk")
        if risk is not None and risk >= RISK_RISE:
            parts.append(f"risk to {risk:.2f}")
        return ", ".join(parts)

    def _peak(self, key: str) -> tuple[float | None, float | None]:
        """The worst value, and the typical one from before the trouble could move it."""
        values = [v for d in self.decisions if (v := measure(d, key)) is not None]
        typical = (v for d in self.decisions if (v := measure(d, f"typical_{key}")) is not None)
        return max(values, key=size, default=None), next(typical, None)

    def _result(self) -> str:
        if self.outcome == "worse":
            return f"worse: no more decisions, but {self.stayed_worse}"
        if self.outcome == "open":
            return f"too early to tell: the log ends within {CALM_STEPS} steps"
        text = f"settled: no decision in the next {CALM_STEPS} steps"
        if levels := self.curve.levels(self.last_step, self.until):
            text += f", and the loss came to {number(min(levels))}"
            text += "" if self._before is None else f" (before: {number(self._before)})"
        return text

    @cached_property
    def _before(self) -> float | None:
        """The usual loss before the incident."""
        typical = self._peak("loss")[1]
        return self.curve.level(-1, self.first_step - 1) if typical is None else typical


def find_incidents(run: Sequence[Segment]) -> list[Incident]:
    """Numbered from 1. None spans a resume, or holds a notice, an easing or an intended change."""
    incidents: list[Incident] = []
    for segment in run:
        curve = LossCurve(lasting_rows([segment]))
        current: Incident | None = None
        for decision in segment.decisions:
            intended = decision.reason in INTENDED
            if not intended and (decision.action in EASINGS or is_notice(decision)):
                continue
            if current and current.until is None:
                current.until = decision.step
            if intended:
                continue
            close = current is not None and 0 <= decision.step - current.last_step <= CALM_STEPS
            if decision.action == "undo_rollback":  # a trial is one incident, however long it is
                tried = (
                    i for i in incidents[::-1] if "rollback" in {d.action for d in i.decisions}
                )
                if (began := next(tried, None)) and began.segment is segment:
                    began.decisions += [d for i in incidents[began.number :] for d in i.decisions]
                    del incidents[began.number :]
                    current, close = began, True
            if current is None or not close:
                current = Incident(len(incidents) + 1, segment, curve, [])
                incidents.append(current)
            current.decisions.append(decision)
            current.until = None
    return incidents
