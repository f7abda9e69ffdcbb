"""Groups decisions into incidents: what rose, what was done, whether it worked, what it cost."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from autoguard.record.cost import Cost, cost_of
from autoguard.record.evidence import grown_modules, is_notice, measure, size
from autoguard.record.segments import Segment
from autoguard.record.text import count, number
from autoguard.record.types import Decision

CALM_STEPS = 50  # steps without a decision that end an incident; their metrics are all logged
LOSS_WINDOW = 10  # steps at the end of that calm; their median is the loss afterwards
NORM_RISE = 1.5  # times the typical norm; less is step-to-step noise
LOSS_RISE = 0.1  # of the typical loss; likewise
RISK_RISE = 0.25  # likewise
MODULES_NAMED = 3


@dataclass
class Incident:
    """Decisions of one segment that follow each other closely."""

    number: int
    segment: Segment = field(repr=False)
    decisions: list[Decision]

    @property
    def first_step(self) -> int:
        return self.decisions[0].step

    @property
    def last_step(self) -> int:
        return self.decisions[-1].step

    @property
    def cost(self) -> Cost:
        return cost_of(self.decisions)

    @property
    def outcome(self) -> str:
        """`stopped`, `observed`, `data changed`, `settled`, or `open` if too little followed."""
        applied = [decision.action for decision in self.decisions if decision.applied]
        if "stop" in applied:
            return "stopped"
        if not all(decision.applied for decision in self.decisions):
            return "observed"
        verdicts = [action for action in applied if action in ("rollback", "rebaseline")]
        if verdicts[-1:] == ["rebaseline"]:
            return "data changed"
        return "settled" if self.is_over else "open"

    @property
    def is_over(self) -> bool:
        """Whether the run has gone on for so long that no further decision can join."""
        return self._steps_since() > CALM_STEPS

    def describe(self) -> list[tuple[str, str]]:
        """Return the account of the incident as pairs of a label and its text."""
        modules = grown_modules(self.decisions)[:MODULES_NAMED]
        rows = [
            ("Rose", self._rose()),
            ("Modules", ", ".join(f"{name} ({growth(factor)})" for name, factor in modules)),
            ("Proposed" if self.outcome == "observed" else "Done", self._done()),
            ("Result", self._result()),
            ("Cost", str(self.cost)),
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
        """Return the worst value, and the typical one from before the trouble could move it."""
        values = [v for d in self.decisions if (v := measure(d, key)) is not None]
        typical = (v for d in self.decisions if (v := measure(d, f"typical_{key}")) is not None)
        return max(values, key=size, default=None), next(typical, None)

    def _done(self) -> str:
        actions = Counter(decision.action for decision in self.decisions)
        return ", ".join(name if n == 1 else f"{name} x{n:,}" for name, n in actions.items())

    def _result(self) -> str:
        match self.outcome:
            case "stopped":
                return "the guard stopped the run"
            case "observed":
                return "nothing was changed: these decisions were not applied"
            case "data changed":
                return "the data changed and the weights were sound; the new level is the baseline"
            case "settled":
                return (
                    f"settled: no more trouble in the next {CALM_STEPS} steps{self._loss_after()}"
                )
        ends = "the log ends" if self.segment.summary is None else "the run ended"
        since = self._steps_since()
        return f"too early to tell: {ends} " + (
            f"{count(since, 'step')} later" if since else "here"
        )

    def _loss_after(self) -> str:
        end = self.last_step + CALM_STEPS
        window = (self.segment.losses.get(step, math.nan) for step in range(end - LOSS_WINDOW, end))
        losses = [loss for loss in window if math.isfinite(loss)]
        if not losses:
            return ""
        _, typical = self._peak("loss")
        before = "" if typical is None else f" (before: {number(typical)})"
        return f", loss then {number(statistics.median(losses))}{before}"

    def _steps_since(self) -> int:
        return (self.segment.last_step or 0) - self.last_step


def growth(factor: float) -> str:
    """Show a factor of growth."""
    return f"{number(factor)}x" if math.isfinite(factor) else "not finite"


def is_trouble(decision: Decision) -> bool:
    """False for notices and for `relax`, which stand outside incidents."""
    return decision.action != "relax" and not is_notice(decision)


def find_incidents(run: Sequence[Segment]) -> list[Incident]:
    """Return the incidents of one run, numbered from 1. None spans a resume."""
    incidents: list[Incident] = []
    for segment in run:
        current: Incident | None = None
        for decision in filter(is_trouble, segment.decisions):
            if current is None or not 0 <= decision.step - current.last_step <= CALM_STEPS:
                current = Incident(len(incidents) + 1, segment, [])
                incidents.append(current)
            current.decisions.append(decision)
    return incidents
