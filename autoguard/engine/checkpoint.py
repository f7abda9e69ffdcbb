"""The guard's state inside a checkpoint: builtins only, so `weights_only=True` can open it."""

import json
from dataclasses import asdict
from typing import Any

from pydantic import BaseModel, TypeAdapter

from autoguard.config import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.decide.stored import from_version_1
from autoguard.record.recorder import Recorder, Tally

VERSION = 2


class Saved(BaseModel):
    """Version 2. These names are a format, and `tests/fixtures` holds a sample of each version.

    Attributes:
        step: Attempts so far.
        policy: As `autoguard.decide.stored` writes it. None if the policy had been given up.
        tally: The run's name, and its counts of steps and decisions.
        thinner: Which steps' metrics are being logged.
        usable_scale: The loss scale that last worked.
    """

    step: int
    policy: dict[str, Any] | None
    tally: dict[str, Any]
    thinner: dict[str, int]
    usable_scale: float | None


def dump(
    step: int, policy: dict[str, Any] | None, recorder: Recorder, usable_scale: float | None
) -> dict[str, Any]:
    tally, thinner = asdict(recorder.tally), recorder.thinner.state_dict()
    saved = Saved(step=step, policy=policy, tally=tally, thinner=thinner, usable_scale=usable_scale)
    # One string, so that tools which flatten, cast or shard a checkpoint's tree leave it whole.
    return {"version": VERSION, "state": json.dumps(dict(saved), separators=(",", ":"))}


def load(stored: Any, config: GuardConfig) -> tuple[Saved, Policy, Tally]:
    version = stored.get("version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"this checkpoint holds guard state of version {version}, and this autoguard reads "
            f"up to {VERSION}: upgrade autoguard"
        )
    try:
        fields = json.loads(stored["state"])
        if version == 1:
            fields["policy"] = from_version_1(fields["policy"])
        saved = Saved.model_validate(fields)
        return saved, Policy(config, saved.policy), TypeAdapter(Tally).validate_python(saved.tally)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            "the guard's state in this checkpoint is damaged; delete its autoguard entry to "
            "resume with a fresh guard"
        ) from error
