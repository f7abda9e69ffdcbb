"""Takes and restores the snapshots that the policy asks for, and keeps the user's edits meanwhile.

Every function here is collective.
"""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from autoguard.act import memory
from autoguard.act.interrupts import see_through
from autoguard.act.snapshots import INTERRUPTED, OVER_BUDGET, Snapshots
from autoguard.decide.context import LIVE
from autoguard.decide.plan import Plan
from autoguard.diagnose.audit import non_finite
from autoguard.engine.edits import in_updates
from autoguard.engine.run import Run
from autoguard.measure.shards import local


def open_store(run: Run) -> Snapshots:
    config, ranks = run.config, run.ranks
    budget = memory.default_budget(ranks.size, ranks.on_this_host())
    if config.snapshot_memory_gb is not None:
        budget = int(config.snapshot_memory_gb * memory.GIB)
    warn = partial(run.recorder.warn_once, "snapshots")
    return Snapshots(run.state, config.snapshot_device, budget, warn, ranks=ranks)


def take(run: Run, key: int) -> None:
    """One that fails is listed as lost, so that it is never trusted."""
    if (store := run.store) is not None:
        history = run.policy.history
        store.keep(history.keys())
        store.take(key, on_probation=all(key != each.key for each in history.usable()))


def make_whole(run: Run) -> None:
    """Before anything else: the live state is back, and the newest snapshot is finished."""
    if run.store is None:
        return
    if run.lent is not None:
        take_in_edits(run)
        _sparing_edits(run, partial(_exchange, run, None))
    due, run.due = run.due, None
    if due is not None:
        take(run, due)
    with run.boundary:
        run.store.finish()


def carry_out(run: Run, plan: Plan, corrupt: bool = False) -> None:
    """A rollback spares an edit whose effect is not known yet, unless that did the damage."""
    if run.store is None:
        return
    move = partial(_move, run, run.store, plan)
    if plan.restore is None:
        move()
    elif plan.rolls_back and (corrupt or run.weights.is_small_edit):
        _sparing_edits(run, move)
    else:
        move()
        _note_own_write(run)
    carried = run.policy.worth_carrying()
    run.store.assemble(carried.key if carried else None)


def take_in_edits(run: Run, sizes: Sequence[float] | None = None) -> None:
    """Tells the policy of a write to the weights. Between steps, its `sizes` are measured here."""
    weights, found = run.weights, False
    if sizes is None:
        own = [0.0, 0.0]
        with run.boundary:
            run.state.drop_derived_weights()
            own = list(map(float, weights.look()))
        sizes = [sum(column) for column in zip(*run.ranks.gather(own), strict=True)]
    if not run.policy.run.edit_pending:
        weights.edited = []
    if sizes[0]:
        routine = run.policy.run.routine_write
        with run.boundary:
            found = weights.take_in(sizes, routine)
        if in_updates(sizes) > routine and any(run.ranks.gather(found)):
            run.policy.note_edit(in_updates(sizes))


def is_touched(run: Run) -> bool:
    """Whether the weights are other than the guard's last step left them."""
    take_in_edits(run)
    return run.policy.run.edit_pending or run.weights.touched


def lend_best(run: Run) -> bool:
    """Puts in a snapshot that is better than the live state, until `make_whole`."""
    better = run.policy.best_known_snapshot()
    if run.store is None or better is None or is_touched(run):
        return False
    _exchange(run, better.key)
    _note_own_write(run)
    if run.lent is not None:
        given = f"trusted_state() gave the weights of step {better.step}"
        run.notice("older_weights_given", f"{given}, as they are better just now")
    return run.lent is not None


def share_setbacks(run: Run) -> None:
    """Logs the guard's own errors. A snapshot that one rank has lost is lost to all."""
    history, store = run.policy.history, run.store
    errors, run.boundary.unreported = run.boundary.unreported, []
    views = run.ranks.gather((store.lost if store else {}, errors))
    for error in [error for _, own in views for error in own][:1]:
        if error not in run.told:
            run.told.add(error)
            message = f"the guard had an error of its own ({error}), and training goes on"
            run.notice("internal_error", message)
    if store is None or not (lost := {key: why for own, _ in views for key, why in own.items()}):
        return
    run.policy.lose(lost, for_good=OVER_BUDGET in lost.values())
    for cause in sorted(set(lost.values()) - run.told):
        if cause == OVER_BUDGET:
            slots = history.slots
            left = f"at most {slots} will be kept" if slots else "there will be no rollback"
            message = f"a snapshot does not fit, so {left}; snapshot_memory_gb sets the budget"
            run.notice("snapshot_memory", message)
        else:
            run.told.add(cause)
            run.notice("snapshot_failed", f"a snapshot failed, as {cause}; another will be tried")
    store.lost.clear()
    with run.boundary:
        store.keep(history.keys())
    store.release_spare()


def note_unfinished(run: Run) -> None:
    """Not collective. After an exception, the policy may list a snapshot that was never taken."""
    if run.store is not None:
        for key in run.policy.history.keys() - {run.due}:
            if not run.store.holds(key):
                run.store.lost.setdefault(key, INTERRUPTED)


def _move(run: Run, store: Snapshots, plan: Plan) -> None:
    if plan.stash is not None:
        store.keep({*run.policy.history.keys(), plan.restore or LIVE})
        store.take(plan.stash, stage=False)  # the device's buffer may hold what is to be restored
        if any(run.ranks.gather(plan.stash in store.lost)) and plan.is_test:
            plan.restore = None  # a mere test is not worth the live weights
        plan.stash = None
    if plan.restore is not None:
        store.restore(plan.restore)
    if plan.rolls_back:
        run.scale.restore()
    for key in filter(None, (plan.base, plan.snapshot)):
        take(run, key)


def _exchange(run: Run, key: int | None) -> None:
    """Makes this snapshot the state, and keeps the live one until it is called with None."""
    assert run.store is not None
    lent, run.lent = run.lent, None
    try:
        run.store.exchange(key or lent or LIVE)
        run.lent = key
    except (MemoryError, KeyError) as error:
        if lent is None:
            why = f"the live weights were used, as better ones are out of reach: {error}"
            run.recorder.warn_once("snapshots", why)
            return
        run.store.restore(lent)  # the live state counts for more than the snapshot
        run.store.lost[lent] = str(error)


def _sparing_edits(run: Run, restore: Callable[[], None]) -> None:
    edited: list[Tensor] = [tensor for tensor in run.weights.edited if not non_finite([tensor])]
    kept = [local(tensor).to("cpu", copy=True) for tensor in edited]
    restore()
    for tensor, values in zip(edited, kept, strict=True):
        local(tensor).copy_(values)
    run.state.spread_weights()
    run.weights.edited, run.weights.is_small_edit = edited, False
    if any(run.ranks.gather(bool(edited))):
        run.policy.note_edit()
    _note_own_write(run)


def _note_own_write(run: Run) -> None:
    with run.boundary:
        for restart in (run.weights.replaced, run.untrained.restart, run.movement.restart):
            see_through(restart, collective=False)
