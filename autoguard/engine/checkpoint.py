"""The guard's state inside a checkpoint: builtins only, so `weights_only=True` can open it."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from autoguard.decide.state import PolicyState
from autoguard.record.recorder import Tally

VERSION = 1


@dataclass
class Saved:
    # The statistics can hold NaN and infinity, which would otherwise be written as null.
    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    step: int
    policy: PolicyState
    tally: Tally
    thinner: dict[str, int]
    usable_scale: float | None


@cache
def _adapter() -> TypeAdapter[Saved]:
    return TypeAdapter(Saved)


def dump(saved: Saved) -> dict[str, Any]:
    # One string, so that tools which flatten, cast or shard a checkpoint's tree leave it whole.
    return {"version": VERSION, "state": _adapter().dump_json(saved).decode()}


def load(stored: Any) -> Saved:
    version = stored.get("version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"this checkpoint holds guard state of version {version}, and this autoguard reads "
            f"up to {VERSION}: upgrade autoguard"
        )
    try:
        return _adapter().validate_json(stored["state"])
    except (ValidationError, KeyError, TypeError) as error:
        raise ValueError(
            "the guard's state in this checkpoint is damaged; delete its autoguard entry to "
            "resume with a fresh guard"
        ) from error
