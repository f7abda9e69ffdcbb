"""Reads a decision's evidence. It is free-form, so a value of another type counts as absent."""

import math
from collections.abc import Iterable

from autoguard.record.text import number, plain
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
_ORIGIN_WORDS = {"origin": "origin", "module": "module", "operation": "by", "input": "in"}


def is_notice(decision: Decision) -> bool:
    """Whether this is a remark, such as a start-up warning, and not a sign of trouble."""
    return decision.evidence.get("notice") is True


def blames_weights(decision: Decision) -> bool:
    """It skips a batch on which older weights had a normal loss."""
    return decision.action == "skip" and decision.evidence.get("older_weights_passed") is True


def blames_data(decision: Decision) -> bool:
    """Whether its bad value was in the batch, so that it says nothing of the weights."""
    return decision.evidence.get("origin") in ("bad_input", "ids_out_of_range", "no_targets")


def measure(decision: Decision, key: str) -> float | None:
    """A number, finite or not."""
    value = decision.evidence.get(key)
    return value if isinstance(value, int | float) else None


def whole(decision: Decision, key: str) -> int | None:
    """A step, or a count of steps."""
    value = measure(decision, key)
    return int(value) if value is not None and math.isfinite(value) else None


def size(value: float) -> float:
    """A sort key that ranks every non-finite value above the finite ones."""
    return value if math.isfinite(value) else math.inf


def growth(factor: float) -> str:
    return f"{number(factor)}x" if math.isfinite(factor) else "not finite"


def grown_modules(decisions: Iterable[Decision]) -> list[tuple[str, float]]:
    """Each module with the most that its gradient norm grew, largest first."""
    most: dict[str, float] = {}
    for decision in decisions:
        modules = decision.evidence.get("modules")
        for name, factor in modules.items() if isinstance(modules, dict) else ():
            if isinstance(factor, int | float):
                most[name] = max(most.get(name, factor), factor, key=size)
    return sorted(most.items(), key=lambda item: size(item[1]), reverse=True)


def diagnosis_rows(decision: Decision) -> list[tuple[str, str]]:
    """The diagnosis of a `stop`, as pairs of a label and its text."""
    diagnosis = decision.evidence.get("diagnosis")
    if not isinstance(diagnosis, dict):
        return []
    texts = {key: plain(diagnosis.get(key)) for key in _DIAGNOSIS_LABELS}
    if texts["docs"] and texts["cause"]:
        texts["docs"] += f", or run `autoguard explain {texts['cause']}`"
    return [(_DIAGNOSIS_LABELS[key], text) for key, text in texts.items() if text]


def batch_name(decision: Decision) -> str:
    """Such as "epoch 2, batch 17", as far as the framework gave them."""
    place = {"epoch": decision.epoch, "batch": decision.batch}
    return ", ".join(f"{name} {index}" for name, index in place.items() if index is not None)


def bad_rows(decision: Decision) -> str:
    rows = plain(decision.evidence.get("rows"))
    return rows and f"{'rows' if ',' in rows else 'row'} {rows}"


def whereabouts(decision: Decision) -> str:
    """What leads to the batch of a skipped step, in brackets, or nothing."""
    if decision.action != "skip":
        return ""
    texts = {word: plain(decision.evidence.get(key)) for key, word in _ORIGIN_WORDS.items()}
    found = [f"{word} {text}" for word, text in texts.items() if text]
    parts = [batch_name(decision), ", ".join(filter(None, [*found, bad_rows(decision)]))]
    return f" [{'; '.join(filter(None, parts))}]" if any(parts) else ""
