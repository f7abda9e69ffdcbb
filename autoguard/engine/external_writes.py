"""Whose weights are in the model: the user's edits stay, whichever snapshot comes or goes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autoguard.act import portable
from autoguard.decide.plan import Plan
from autoguard.diagnose.audit import non_finite
from autoguard.engine.monitor import Measured
from autoguard.engine.resilience import Task
from autoguard.measure.shards import local

if TYPE_CHECKING:
    from autoguard.engine.controller import Controller


def take_in_edits(control: "Controller", sizes: Sequence[float] | None = None) -> bool:
    """Collective. Whether there are new ones. Between steps, `sizes` are yet to be measured."""
    edits = control.monitor.edits
    if sizes is None:
        control.state.drop_derived_weights()
        own = [float(size) for size in control.attempt(Task.EDITS, edits.look) or [0.0] * 3]
        sizes = [sum(column) for column in zip(*control.ranks.gather(own), strict=True)]
    if not control.policy.run.edit_pending:
        edits.pending.clear()
    if not (sizes[0] or sizes[2]):
        return False
    routine = edits.is_routine(sizes)
    if routine and not sizes[2]:  # as at every step of a run that clamps its weights
        return False
    found = control.attempt(Task.EDITS, edits.find, sizes, routine)
    if control.actuator is not None:
        control.attempt(Task.SNAPSHOTS, control.actuator.store.backfill)
    if edited := any(control.ranks.gather(bool(found))):
        control.policy.note_edit()
    return edited


def is_touched(control: "Controller") -> bool:
    """Collective. Whether the weights are other than the guard's last step left them."""
    take_in_edits(control)
    touched = control.monitor.edits.touched
    return control.policy.run.edit_pending or any(control.ranks.gather(touched))


def catch_up(control: "Controller") -> None:
    """Collective. Before anything else: the live state is back, and the snapshots are whole."""
    if (actuator := control.actuator) is None:
        return
    if actuator.lent is not None:
        take_in_edits(control)
        _sparing_edits(control, partial(actuator.exchange, None))
    due, actuator.due = actuator.due, None
    if due is not None:
        actuator.snapshot(due, control.policy.history)
    control.attempt(Task.SNAPSHOTS, actuator.store.finish)


def move_snapshots(
    control: "Controller", plan: Plan, corrupt: bool, now: Measured | None = None
) -> None:
    """Collective. A rollback spares an edit, unless that is what did the damage."""
    if (actuator := control.actuator) is None:
        return
    move = partial(actuator.move_snapshots, plan, control.policy.history, now)
    if plan.restore is None:
        move()
    elif plan.rolls_back and (corrupt or control.monitor.edits.is_small):
        _sparing_edits(control, move)
    else:
        move()
        control.monitor.restart()
    carried = control.ask(control.policy.worth_carrying)
    actuator.store.assemble(carried and carried.key)


def _sparing_edits(control: "Controller", restore: Callable[[], None]) -> None:
    edits = control.monitor.edits
    written = list(filter(_is_sound, edits.pending))
    buffers = list(filter(_is_sound, control.state.buffers.live().values()))
    kept = [(t, local(t).to("cpu", copy=True)) for t in (written + buffers if written else [])]
    restore()
    for tensor, values in kept:
        local(tensor).copy_(values)
    control.state.spread_weights()
    edits.pending, edits.is_small = written, False
    if any(control.ranks.gather(bool(written))):
        control.attempt(Task.BUFFERS, control.state.buffers.save)
        control.policy.note_edit()
    control.monitor.restart()


def _is_sound(tensor: Tensor) -> bool:
    """Minus infinity in a buffer is a mask."""
    mask = not tensor.requires_grad and tensor.is_floating_point()
    return not non_finite([local(tensor).clamp(min=0) if mask else tensor])


def lend(control: "Controller") -> bool:
    """Collective. Puts in a snapshot that is better than the live state, until `catch_up`."""
    actuator = control.actuator
    if actuator is None or control.busy or actuator.lent is not None:
        return False
    with control.at_work():
        if not (better := control.ask(control.policy.best_known_snapshot)) or is_touched(control):
            return False
        actuator.exchange(better.key)
        control.monitor.restart()
        if actuator.lent is not None:
            given = f"trusted_state() gave the weights of step {better.step}"
            control.notice("older_weights_given", f"{given}, as they are better just now")
    return actuator.lent is not None


def pack(control: "Controller") -> dict[str, Any] | None:
    """Not collective. In an incident, the snapshot for a checkpoint to carry."""
    if control.actuator is None:
        return control.carried
    best = control.policy.worth_carrying()
    if not best or control.state.partitions or control.policy.run.edit_pending:
        return None
    if not (trees := control.actuator.store.trees(best.key)):
        return None
    packed = portable.pack(control.state, trees, control.ranks)
    live = control.monitor.edits.checksum()
    return {**packed, "step": best.step, "updates": best.updates, "live": live}


def begin_history(control: "Controller") -> None:
    """Collective. The first snapshot, and at a resume the one that the checkpoint carries."""
    packed, actuator, control.carried = control.carried, control.actuator, None
    trees = place = None
    if packed and actuator:
        place = packed["step"], packed["updates"]
        if packed["live"] == control.attempt(Task.EDITS, control.monitor.edits.checksum):
            trees = control.attempt(
                Task.SNAPSHOTS, portable.unpack, control.state, packed, control.ranks
            )
    views = control.ranks.gather((place, bool(trees)))
    if not (agreed := set(views) == {(place, True)}) and any(place for place, _ in views):
        misfit = "the checkpoint's snapshot does not go with these weights or these ranks"
        control.notice("snapshot_failed", f"{misfit}, so no rollback goes beyond the resume")
    if keys := control.ask(control.policy.begin, control.step, place if agreed else None):
        if actuator and trees and agreed:
            actuator.store.adopt(keys[0], trees)
        control.carry_out(Plan(snapshot=keys[-1]))
    catch_up(control)
