"""Groups decisions into incidents: what rose, what was done, whether it worked, what it cost.

Evidence is free-form, so a key that is missing or has an unexpected type is treated as absent.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from autoguard.record.segments import LossCurve, Segment, lasting_rows
from autoguard.record.text import count, number, plain
from autoguard.record.types import Decision

CALM_STEPS = 50  # steps without a decision that end an incident; their metrics are all logged
SETBACK = 0.05  # of the loss's scale; a loss that stays this far above its old level is worse
NORM_RISE = 1.5  # times the typical norm; less is step-to-step noise
LOSS_RISE = 0.1  # of the typical loss; likewise
RISK_RISE = 0.25  # likewise
MODULES_NAMED = 3

# The user changed the loss or the weights on purpose.
_INTENDED = ("expected_change", "weights_edited")
_ENDS_A_HOLD = ("undo_rollback", "rebaseline", "lower_lr", "rollback", "stop")
_DIAGNOSIS_LABELS = {
    "cause": "Cause",
    "seen": "Seen",
    "suspected": "Suspected",
    "module": "Module",
    "tried": "Tried",
    "advice": "Next",
    "details": "Details",
    "docs": "Docs",
}


@dataclass
class Stretch:
    """Steps whose updates were thrown away: from `start` up to `end`, where it was decided.

    Attributes:
        steps: How many, by the guard's own count.
        restored: True when `undo_rollback` brought them back.
    """

    start: int
    end: int
    steps: int
    restored: bool = False


@dataclass(frozen=True)
class Cost:
    """Steps that left no trace in the weights.

    Attributes:
        exact: False when a hold may have ended earlier than the log can show.
    """

    skipped: int
    discarded: int
    held: int
    exact: bool

    @property
    def total(self) -> int:
        return self.skipped + self.discarded + self.held

    def __str__(self) -> str:
        if not self.total:
            return "no steps"
        parts = {"discarded": self.discarded, "skipped": self.skipped, "held": self.held}
        detail = ", ".join(
            name if steps == self.total else f"{steps:,} {name}"
            for name, steps in parts.items()
            if steps
        )
        return f"{'' if self.exact else 'up to '}{count(self.total, 'step')} ({detail})"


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

    @property
    def cost(self) -> Cost:
        return cost_of(self.decisions)

    @cached_property
    def outcome(self) -> str:
        """`stopped`, `observed`, `not learning`, `data changed`, `open`, `worse` or `settled`."""
        applied = [decision.action for decision in self.decisions if decision.applied]
        if "stop" in applied:
            return "stopped"
        if not all(decision.applied for decision in self.decisions):
            return "observed"
        stalls = [d.step for d in self.decisions if d.reason == "not_learning"]
        if stalls and not self.curve.has_fallen(stalls[-1]):
            return "not learning"
        verdicts = [action for action in applied if action in ("rollback", "rebaseline")]
        if verdicts[-1:] == ["rebaseline"]:
            return "data changed"
        if not self.is_over:
            return "open"
        return "worse" if self.stayed_worse else "settled"

    @property
    def is_over(self) -> bool:
        """Whether the run has gone on for long enough to judge the incident."""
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
            case "not learning":
                return "the run had not learnt"
            case "worse":
                return f"worse: no more decisions, but {self.stayed_worse}"
            case "settled":
                calm = f"settled: no more trouble in the next {CALM_STEPS} steps"
                loss = self.curve.level(self.last_step, self.last_step + CALM_STEPS)
                if loss is None:
                    return calm
                if self._before is None:
                    return f"{calm}, loss then {number(loss)}"
                late = ", and back there later" if self._is_worse(loss) else ""
                return f"{calm}, loss then {number(loss)} (before: {number(self._before)}{late})"
        ends = "the log ends" if self.segment.summary is None else "the run ended"
        since = self._steps_since()
        return f"too early to tell: {ends} " + (
            f"{count(since, 'step')} later" if since else "here"
        )

    @cached_property
    def _before(self) -> float | None:
        """The usual loss before the incident."""
        typical = self._peak("loss")[1]
        return self.curve.level(-1, self.first_step - 1) if typical is None else typical

    def _is_worse(self, loss: float) -> bool:
        return self._before is not None and self.curve.is_worse(loss, self._before, SETBACK)

    @cached_property
    def stayed_worse(self) -> str:
        """Say how the loss stayed above its earlier level, if it did."""
        levels = self.curve.levels(self.last_step, self.until)
        if not levels:
            return ""
        # The next incident may have begun long before its first decision, so it is enough that
        # the loss came back in between.
        loss = levels[-1] if self.until is None else min(levels)
        if self._before is not None and self._is_worse(loss):
            return f"the loss stayed at {number(loss)} (before: {number(self._before)})"
        # A slow failure has already moved the usual loss by the time of its first decision.
        since = self.segment.last_rebaseline(self.last_step)
        if self.until is None:
            return self.curve.setback(since)
        above = self.curve.above(loss, since, self.first_step)
        return above and f"the loss stayed at {number(loss)}, {above}"

    def _steps_since(self) -> int:
        return (self.segment.last_step or 0) - self.last_step


def growth(factor: float) -> str:
    """Show a factor of growth."""
    return f"{number(factor)}x" if math.isfinite(factor) else "not finite"


def is_trouble(decision: Decision) -> bool:
    """False for notices, `relax` and intended changes, which stand outside incidents."""
    if decision.reason == "not_learning":
        return True
    return not (decision.action == "relax" or is_notice(decision) or decision.reason in _INTENDED)


def find_incidents(run: Sequence[Segment]) -> list[Incident]:
    """Return the incidents of one run, numbered from 1. None spans a resume."""
    incidents: list[Incident] = []
    for segment in run:
        curve = LossCurve(lasting_rows([segment]))
        current: Incident | None = None
        for decision in segment.decisions:
            if not is_trouble(decision):
                if current and current.until is None and decision.reason in _INTENDED:
                    current.until = decision.step
                continue
            close = current is not None and 0 <= decision.step - current.last_step <= CALM_STEPS
            # A rollback is judged when its contest ends, however long that takes.
            if current is None or not (close or decision.action == "undo_rollback"):
                if current and current.until is None:
                    current.until = decision.step
                current = Incident(len(incidents) + 1, segment, curve, [])
                incidents.append(current)
            current.decisions.append(decision)
            current.until = None
    return incidents


def standing_remedies(decisions: Sequence[Decision]) -> list[Decision]:
    """Return the rollbacks and rate cuts that were not taken back."""
    standing: list[Decision] = []
    for index, decision in enumerate(decisions):
        if decision.action in ("rollback", "lower_lr"):
            standing.append(decision)
        elif decision.action == "undo_rollback" and (undone := _undone(decision, standing)):
            del standing[standing.index(undone) :]
        elif decision.action == "relax" and decision.reason == "no_better":
            is_gone = decisions[index - 1].action == "undo_rollback"  # with its rollback
            if not is_gone and standing and standing[-1].action == "lower_lr":
                standing.pop()
    return standing


def _undone(undo: Decision, earlier: Sequence[Decision]) -> Decision | None:
    """Return the rollback that was undone. If a contest tried several rates, it is the first."""
    rollbacks = [decision for decision in earlier if decision.action == "rollback"]
    restored = whole(undo, "restored_steps")
    matches = [each for each in rollbacks if whole(each, "discarded_steps") == restored]
    return (matches or rollbacks)[-1] if rollbacks else None


def discarded_stretches(decisions: Sequence[Decision]) -> list[Stretch]:
    """Return the stretches that these decisions of one segment threw away."""
    stretches: list[Stretch] = []
    heavy = [
        d for d in decisions if d.applied and d.action in ("rollback", "undo_rollback", "stop")
    ]
    for index, decision in enumerate(heavy):
        start, steps = whole(decision, "to_step"), whole(decision, "discarded_steps")
        if decision.action == "undo_rollback":
            undone = _undone(decision, heavy[:index])
            for stretch in stretches:
                stretch.restored |= undone is not None and stretch.end == undone.step
        if start is None:
            start = decision.step - (steps or 0)
        if start < decision.step:
            steps = decision.step - start if steps is None else steps
            stretches.append(Stretch(start, decision.step, steps))
    return stretches


def cost_of(decisions: Sequence[Decision]) -> Cost:
    """Add up the applied decisions of one incident."""
    applied = [decision for decision in decisions if decision.applied]
    lost = [stretch for stretch in discarded_stretches(applied) if not stretch.restored]
    # Where the guard's count covers a whole stretch, its skips and holds must not count again.
    counted = [range(s.start, s.end) for s in lost if s.steps >= s.end - s.start]
    skipped = held = 0
    exact = True
    for index, decision in enumerate(applied):
        if any(decision.step in stretch for stretch in counted):
            continue
        if decision.action == "skip":
            skipped += 1
        elif decision.action == "rollback":
            held += 1  # its own step
        elif decision.action == "hold":
            steps = whole(decision, "steps") or 0
            later = applied[index + 1 :]
            ends = [d.step - decision.step for d in later if d.action in _ENDS_A_HOLD]
            end = next((end for end in ends if 0 < end <= steps), None)
            held += steps if end is None else end
            beside = {d.action for d in applied if d.step == decision.step}
            held += beside.isdisjoint({"rollback", "skip"})  # its own step, unless counted
            # Only the test of a rollback can end early and leave no record.
            exact = exact and (end is not None or "rollback" not in beside)
    return Cost(skipped, sum(stretch.steps for stretch in lost), held, exact)


def is_notice(decision: Decision) -> bool:
    """Whether this is a remark, such as a start-up warning, and not a sign of trouble."""
    return decision.evidence.get("notice") is True


def measure(decision: Decision, key: str) -> float | None:
    """Return a number of the evidence, finite or not."""
    value = decision.evidence.get(key)
    return value if isinstance(value, int | float) else None


def whole(decision: Decision, key: str) -> int | None:
    """Return a step or a count of steps."""
    value = measure(decision, key)
    return int(value) if value is not None and math.isfinite(value) else None


def size(value: float) -> float:
    """A sort key that ranks every non-finite value above the finite ones."""
    return value if math.isfinite(value) else math.inf


def grown_modules(decisions: Iterable[Decision]) -> list[tuple[str, float]]:
    """Return each module with the most that its gradient norm grew, largest first."""
    growth: dict[str, float] = {}
    for decision in decisions:
        modules = decision.evidence.get("modules")
        for name, factor in modules.items() if isinstance(modules, dict) else ():
            if isinstance(factor, int | float):
                growth[name] = max(growth.get(name, factor), factor, key=size)
    return sorted(growth.items(), key=lambda item: size(item[1]), reverse=True)


def diagnosis_rows(decision: Decision) -> list[tuple[str, str]]:
    """Return the diagnosis of a `stop` as pairs of a label and its text."""
    diagnosis = decision.evidence.get("diagnosis")
    if not isinstance(diagnosis, dict):
        return []
    texts = {key: plain(diagnosis.get(key)) for key in _DIAGNOSIS_LABELS}
    if texts["docs"] and texts["cause"] and "autoguard explain" not in texts["docs"]:
        texts["docs"] += f", or run `autoguard explain {texts['cause']}`"
    return [(_DIAGNOSIS_LABELS[key], text) for key, text in texts.items() if text]


def batch_name(decision: Decision) -> str:
    """Return "epoch 2, batch 17", as far as the framework gave them."""
    place = {"epoch": decision.epoch, "batch": decision.batch}
    return ", ".join(f"{name} {index}" for name, index in place.items() if index is not None)


def whereabouts(decision: Decision) -> str:
    """Return what leads to the batch of a skipped step, in brackets, or nothing."""
    if decision.action != "skip":
        return ""
    words = {"origin": "origin", "module": "module", "input": "in"}
    found = [f"{words[key]} {text}" for key in words if (text := plain(decision.evidence.get(key)))]
    parts = [batch_name(decision), ", ".join(filter(None, [*found, bad_rows(decision)]))]
    return f" [{'; '.join(filter(None, parts))}]" if any(parts) else ""


def bad_rows(decision: Decision) -> str:
    """Return "rows 3, 17", or nothing."""
    rows = plain(decision.evidence.get("rows"))
    return rows and f"{'rows' if ',' in rows else 'row'} {rows}"
