"""Reads the conventional keys of a decision's evidence.

Evidence is free-form, so a key that is missing or has an unexpected type is treated as absent.
"""

import math
from collections.abc import Iterable

from autoguard.record.text import plain
from autoguard.record.types import Decision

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
    return [
        (label, plain(diagnosis[key]))
        for key, label in _DIAGNOSIS_LABELS.items()
        if diagnosis.get(key)
    ]
