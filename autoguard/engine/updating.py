"""The optimizer's update on the slow path: clipped, at a lower learning rate, or withheld."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from autoguard import upstream
from autoguard.act.interrupts import see_through
from autoguard.act.rates import with_scaled_rates
from autoguard.act.snapshots import Snapshots
from autoguard.decide.plan import Plan
from autoguard.engine import evidence, measuring, snapshots
from autoguard.engine.measuring import Measured
from autoguard.engine.optimizer_groups import FIRST_STEPS, SharedStep
from autoguard.engine.run import Run
from autoguard.measure import gradients

Update = Callable[[], Any]


def prepare(run: Run, plan: Plan, now: Measured) -> None:
    """Collective. What the plan wants done before the update."""
    if plan.restore is None and plan.base is not None:
        snapshots.take(run, plan.base)
        plan.base = None
    # Measured anew, as the user's own clipping may have been tighter.
    if plan.clip and plan.update and (norm := measuring.norm_now(run, now)) > plan.clip:
        gradients.multiply(now.params, plan.clip / norm)


def apply(run: Run, plan: Plan, index: int, update: Update) -> bool:
    """Returns whether the update stands."""
    if run.store is None or not isinstance(run.state.optimizers[index], torch.optim.LBFGS):
        _update(run, index, update, first=run.age == 0)
        return True
    # LBFGS evaluates its closure again and again, which cannot be checked beforehand.
    before = run.before_update = run.before_update or _room_for_one(run)
    before.keep(())
    before.take(0)
    before.finish()
    sound = False
    try:
        _update(run, index, update, first=False)
        sound = evidence.find_bad_state(run, "optimizer_update") is None
    finally:
        if not sound:
            before.restore(0)
            run.weights.replaced()
    if not sound:
        run.meter.state_screen = 0.0
        run.policy.retract(plan)
    return sound


def follow(run: Run, shared: SharedStep, index: int, update: Update) -> None:
    """One optimizer's part in a step that has been judged with another."""
    params = gradients.parameters_of(run.state.optimizers[index])
    spared = shared.left_to_scaler and bool(run.meter.whole_norm(params).isfinite())
    run.stale.discard(index)
    if shared.update or spared:
        _update(run, index, update, run.age == 1, same_step=shared.update)
        claim_memory(run, index)
    elif run.store is not None:
        withhold(run, index)


def withhold(run: Run, index: int) -> None:
    """Clears away what a step that is not applied has left behind."""
    state = run.state
    upstream.mark_stepped(state.optimizers[index])
    params = gradients.parameters_of(state.optimizers[index])
    # A model's gradients feed fp32 master copies, and would outlive the skip.
    owned = {id(param) for param in state.optimized()}
    gradients.discard([*params, *(w for w in state.weights if id(w) not in owned)])


def claim_memory(run: Run, updated: int) -> None:
    """Collective. For the snapshots, once each optimizer has made its state."""
    if run.store is None or not run.without_state:
        return
    run.without_state.discard(updated)
    if run.without_state and run.age < FIRST_STEPS:
        return
    run.without_state.clear()
    slots, unchecked = run.policy.history.slots, None
    with run.boundary:
        run.store.reserve(slots)
        run.recorder.greet(f"guarding this run; for rollbacks it keeps {run.store.describe(slots)}")
        unchecked = run.inspector.audit.unchecked()
    if message := next(filter(None, run.ranks.gather(unchecked)), None):
        run.notice("unchecked_state", message)


def _update(run: Run, index: int, update: Update, first: bool, same_step: bool = False) -> None:
    optimizer = run.state.optimizers[index]
    try:
        run.state.note_user_settings()
        with_scaled_rates(optimizer, scales_of(run, index), update)
    finally:
        with run.boundary:
            see_through(partial(measuring.note_update, run, same_step), collective=False)
    with run.boundary:
        run.inspector.after_update(index, gradients.parameters_of(optimizer), run.step)
        # The first update makes the optimizer's state, and shows at once if its arithmetic fails.
        if first or run.inspector.armed:
            run.meter.screened_update = True
            run.meter.state_screen = run.inspector.audit.screen()


def scales_of(run: Run, index: int) -> list[float]:
    """For each group of this optimizer, the share of its learning rate that is in use."""
    if run.config.mode == "observe" or run.policy.cut is None:
        return []
    first_group = sum(len(optimizer.param_groups) for optimizer in run.state.optimizers[:index])
    return run.policy.run.lr_cap.scales[first_group:]


def _room_for_one(run: Run) -> Snapshots:
    store = Snapshots(run.state, "cuda", sys.maxsize, partial(run.recorder.warn_once, "snapshots"))
    store.knows_peak = True  # each of its copies comes after a backward pass
    return store
