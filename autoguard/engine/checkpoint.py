"""The guard's state inside a checkpoint: builtins and tensors, so `weights_only=True` opens it.

It has a `version`, a `state`, and in an incident a `snapshot`, as `autoguard.act.portable` packs
it, with its `step`, its count of `updates`, and a checksum of the `live` weights that it goes with.
"""

import json
from dataclasses import asdict
from typing import Any

import torch
from pydantic import BaseModel, TypeAdapter

from autoguard.act import portable
from autoguard.config import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.decide.stored import upgrade
from autoguard.engine import fast_path
from autoguard.engine.edits import in_updates
from autoguard.engine.run import Run
from autoguard.record.recorder import Tally

VERSION = 4


class Saved(BaseModel):
    """These names are a format, and `tests/fixtures` holds a sample of each released version.

    Attributes:
        step: Attempts so far.
        policy: As `autoguard.decide.stored` writes it. None if that failed.
        tally: The run's name, and its counts of steps and decisions.
        thinner: Which steps' metrics are being logged.
        usable_scale: The loss scale that last worked.
        rates: For each group that is cut, by its place: the saved rate and the scheduled one.
    """

    step: int
    policy: dict[str, Any] | None
    tally: dict[str, Any]
    thinner: dict[str, int]
    usable_scale: float | None
    rates: dict[str, list[float]] = {}


def dump(
    run: Run, with_snapshot: bool = False, rates: dict[str, list[float]] | None = None
) -> dict[str, Any]:
    """Not collective."""
    fast_path.catch_up(run)
    lending, policy = run.lent is not None, None
    with run.boundary:
        policy = run.policy.export(lending)
    tally, thinner = asdict(run.recorder.tally), run.recorder.thinner.state_dict()
    scale = run.scale.usable
    saved = Saved(step=run.step, policy=policy, tally=tally, thinner=thinner, usable_scale=scale)
    saved.rates = rates or run.saved_rates
    # One string, so that tools which flatten, cast or shard a checkpoint's tree leave it whole.
    stored = {"version": VERSION, "state": json.dumps(dict(saved), separators=(",", ":"))}
    with run.boundary:
        if with_snapshot and not lending and (packed := _snapshot_to_carry(run)):
            stored["snapshot"] = packed
    return stored


def _snapshot_to_carry(run: Run) -> dict[str, Any] | None:
    if run.store is None:
        return run.carried
    best = run.policy.worth_carrying(run.weights.was_sudden())
    if not best or run.state.partitions or run.policy.run.edit_pending:
        return None
    if in_updates(list(map(float, run.weights.look()))) > run.policy.run.routine_write:
        return None  # it would undo the user's edit
    if not (trees := run.store.trees(best.key)):
        return None
    packed = portable.pack(run.state, trees, run.ranks)
    return {**packed, "step": best.step, "updates": best.updates, "live": run.weights.checksum()}


def load(stored: Any, config: GuardConfig) -> tuple[Saved, Policy, Tally]:
    version: Any = stored.get("version") if isinstance(stored, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"this checkpoint holds guard state of version {version}, and this autoguard reads "
            f"up to {VERSION}: upgrade autoguard"
        )
    try:
        fields = json.loads(stored["state"])
        fields["policy"] = fields["policy"] and upgrade(fields["policy"], version)
        saved = Saved.model_validate(fields)
        return saved, Policy(config, saved.policy), TypeAdapter(Tally).validate_python(saved.tally)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            "the guard's state in this checkpoint is damaged; delete its autoguard entry to "
            "resume with a fresh guard"
        ) from error


class StatefulFloat(float):
    """Version 3 kept its entry on such a number, in a distributed checkpoint. It is only read."""

    entry: dict[str, Any]

    @classmethod
    def take_from(cls, saved: dict[str, Any]) -> dict[str, Any] | None:
        """Gives `saved` new groups, with plain numbers."""
        groups = saved.get("param_groups", ())
        hidden = [value for group in groups for value in group.values() if isinstance(value, cls)]
        if hidden:
            saved["param_groups"] = [
                {key: float(v) if isinstance(v, cls) else v for key, v in group.items()}
                for group in groups
            ]
        return hidden[0].entry if hidden else None

    def __new__(cls, value: float, entry: dict[str, Any]) -> "StatefulFloat":
        number = super().__new__(cls, value)
        number.entry = entry
        return number

    def __reduce__(self) -> tuple[Any, ...]:
        return StatefulFloat, (float(self), self.entry)


torch.serialization.add_safe_globals([StatefulFloat])
