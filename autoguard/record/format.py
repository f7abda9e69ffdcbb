"""The log's wire format: one strict JSON object a line."""

import json
import math
from collections.abc import Mapping
from typing import Any

VERSION = 1
DEFAULT_NAME = "decisions.jsonl"
OWN_FOLDER = "_autoguard"  # an upload to the Hub leaves out a name that begins with an underscore

# The writer follows a cut line with one of these, which is how a reader tells a cut from damage.
RESUMING_KINDS = ("start", "gap")

_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}

# A module may be called "NaN", so these fields are never read as numbers, at any depth.
_TEXT_FIELDS = frozenset(
    {"kind", "run_id", "mode", "action", "reason", "message", "outcome"}
    | {"cause", "seen", "suspected", "tried", "advice", "docs", "module"}
)


class InputError(ValueError):
    """Something that the user gave cannot be used. The message says what to change."""


class LogError(InputError):
    """A log is missing, empty, damaged, or from a newer release."""


def encode(kind: str, fields: Mapping[str, Any]) -> str:
    """Return one record as a line of strict JSON, without the line break."""
    record = {"version": VERSION, "kind": kind, **fields}
    return json.dumps(to_strict(record), allow_nan=False, separators=(",", ":"))


def to_strict(value: Any) -> Any:
    """Return `value` in the types of strict JSON, with non-finite floats as strings."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return value
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Mapping):
        return {str(key): to_strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [to_strict(item) for item in value]
    if hasattr(value, "tolist"):  # tensors and numpy values, without importing either
        return to_strict(value.tolist())
    return str(value)


def from_strict(value: Any) -> Any:
    """Undo `to_strict`: turn the strings that stand for non-finite floats back into floats."""
    if isinstance(value, str):
        return _NON_FINITE.get(value, value)
    if isinstance(value, list):
        return [from_strict(item) for item in value]
    if isinstance(value, dict):
        return {key: _field_from_strict(key, item) for key, item in value.items()}
    return value


def _field_from_strict(key: str, value: Any) -> Any:
    if key in _TEXT_FIELDS:
        return value
    if key == "modules" and isinstance(value, dict):
        # These keys are the user's names, not our fields: DDP calls its child "module".
        return {name: from_strict(factor) for name, factor in value.items()}
    return from_strict(value)
