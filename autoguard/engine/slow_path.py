"""Any step that is not plainly healthy, and one in each block: measure, judge, act and record."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autoguard import thresholds as t
from autoguard.act.interrupts import see_through
from autoguard.act.rates import with_scaled_rates
from autoguard.act.scale import Scaling
from autoguard.decide.plan import Plan
from autoguard.decide.policy import HEAVY
from autoguard.diagnose import ids
from autoguard.diagnose.origin import agree
from autoguard.engine import (
    between_steps,
    ending,
    evidence,
    measuring,
    snapshots,
    start,
    support,
    updating,
)
from autoguard.engine.measuring import Measured
from autoguard.engine.optimizer_groups import SharedStep
from autoguard.engine.run import Run
from autoguard.measure import gradients
from autoguard.measure.backward import has_other_hooks

PROFILE_EVERY = 4  # snapshots between profiles of the gradient, beginning with the second

Update = Callable[[], Any]


def step(run: Run, index: int, update: Update, scaling: Scaling) -> bool:
    """Collective. Returns whether the update was so unusual that its result must be checked."""
    optimizers, shared = run.state.optimizers, None
    try:
        if shared := run.groups.follow(index, optimizers[index], run.backward.passes, run.meter):
            updating.follow(run, shared, index, update)
            return False
        shared = run.groups.lead(index, optimizers)
        if run.first_step is None:
            start.start(run)
        with run.collective_boundary:
            between_steps.bring_up_to_date(run)
        now = measuring.measure(run, shared.members, scaling)
        shared.passes, shared.loss = now.totals["passes"] / run.ranks.size, now.reading.own_loss
        with run.collective_boundary:
            _take_in(run, now)
        if now.seen.grad_norm is None and not now.totals["failed"]:
            _pass_without_gradients(run, shared, now, update)
            return False
        rate_has_leapt = _has_rate_leapt(run, now)
        plan = _judge(run, now, scaling)
        _carry_out(run, plan, shared, now, update, scaling)
        return shared.update and rate_has_leapt
    except BaseException:
        snapshots.note_unfinished(run)
        raise
    finally:
        run.end_step(index)
        for member in shared.members[1:] if shared else ():
            run.meter.early_norms.pop(member, None)
        if run.age == ids.STEPS:
            run.ids.retire()
            run.state.first_values.clear()


def step_unjudged(run: Run, index: int, update: Update) -> None:
    """After an error of the guard's own, on a lone rank. A finite gradient is applied."""
    optimizer = run.state.optimizers[index]
    grads = gradients.grads_of(gradients.parameters_of(optimizer))
    with run.boundary:
        between_steps.bring_up_to_date(run)
        snapshots.share_setbacks(run)
    if all(gradients.values_of(grad).isfinite().all() for grad in grads):
        with_scaled_rates(optimizer, updating.scales_of(run, index), update)
        run.recorder.tally.applied += 1
    else:
        run.recorder.tally.skipped += 1
    run.step += 1
    with run.boundary:
        measuring.note_update(run)
        run.end_step(index)


def _take_in(run: Run, now: Measured) -> None:
    """What has happened to the snapshots and to the model since the last look."""
    if now.doubts and run.store is not None:
        run.store.confirm(now.doubts, run.policy.history.keys())
    if now.reading.has_news:
        snapshots.share_setbacks(run)
    snapshots.take_in_edits(run, (now.totals["written"], now.totals["last_update"]))
    if run.policy.run.edit_pending and run.store is not None:
        measuring.screen_now(run, now)  # an edit that is not finite, or absurd, is a fault
    if now.totals["untrained_changed"]:
        with run.boundary:
            if run.untrained.take_in(run.age) and run.store is not None:
                run.store.backfill()
    if now.seen.regrouped:
        run.scan()


def _judge(run: Run, now: Measured, scaling: Scaling) -> Plan:
    """After an error of the guard's own, the step goes ahead if its gradient is finite."""
    bad_step = measuring.is_bad(run, now, scaling)
    plan = Plan(update=math.isfinite(now.seen.grad_norm or 0.0))
    with run.collective_boundary:
        _inspect(run, now, bad_step)
        before = copy.deepcopy(run.policy) if run.knows_of_bug and run.store else None
        evaluator = evidence.BatchEvaluator(run, now)
        with run.boundary:  # the policy fails alike on all ranks
            plan = run.policy.decide(now.seen, evaluator)
        if evaluator.error and run.ranks.size > 1:
            raise evaluator.error
        if before is not None and any(decision.action in HEAVY for decision in plan.decisions):
            run.knows_of_bug = False
            if bug := run.inspector.known_bug(run.ranks):
                run.policy = before  # no cut or rollback is spent on it
                ending.halt(run, bug, "the run was going wrong")
        if plan.decisions:
            plan.decisions = evidence.annotate(run, plan.decisions, now)
    return plan


def _inspect(run: Run, now: Measured, bad_step: bool) -> None:
    suspect, window = now.reading.state_suspect, run.window
    if suspect and (fault := agree(run.ids.fault, run.ranks)):
        run.ids.fault = None
        ending.halt(run, fault, ids.SITUATION)
    _check(run, now)
    if bad_step and run.config.mode == "stop":  # there will be no later step to watch
        possible = run.config.recompute and bool(window.recomputes) and window.error is None
        if all(run.ranks.gather(possible)) and run.comparison is not None:
            run.inspector.replay(partial(run.comparison.replay, window.recomputes))
    if bad_step or suspect:
        evidence.find_origin(run, now, bad_step)


def _check(run: Run, now: Measured) -> None:
    """For the faults that no bad step would show."""
    alerts = []
    with run.boundary:
        alerts = run.inspector.check(now.seen, now.reading, run.ranks)
    for alert in alerts:
        if alert.remedy == "stop":
            ending.halt(run, alert.fault, "a check found a fault that no remedy cures")
            continue
        if alert.remedy == "restore_buffers":
            run.state.buffers.restore(only_spoiled=True)
        run.log_here("warn", alert.fault.cause, alert.message, {"notice": True, **alert.evidence})
        run.knows_of_bug = run.inspector.known_bug(run.ranks) is not None


def _carry_out(
    run: Run, plan: Plan, shared: SharedStep, now: Measured, update: Update, scaling: Scaling
) -> None:
    seen = now.seen
    if run.config.mode == "observe":
        plan.left_to_scaler = scaling.active and not math.isfinite(seen.grad_norm or 0.0)
        plan.update = not plan.left_to_scaler
    elif seen.optimizer in run.stale:
        run.stale.difference_update(shared.members)
        plan.update = plan.left_to_scaler = False
    shared.left_to_scaler = plan.left_to_scaler
    try:
        with run.collective_boundary:
            updating.prepare(run, plan, now)
        if plan.update:
            shared.update = updating.apply(run, plan, seen.optimizer, update)
        elif shared.members[1:]:
            updating.follow(run, shared, seen.optimizer, update)
    finally:
        try:
            with run.collective_boundary:
                # The policy has booked all of this, so no interrupt may keep it from happening.
                see_through(partial(_act, run, plan, now, shared.update), run.ranks.size > 1)
                if plan.blames_batch and run.store is not None:
                    _keep_batch(run, plan)
        finally:
            _record(run, plan, now, shared.update)
    _open_fast_path(run, now)


def _act(run: Run, plan: Plan, now: Measured, applied: bool) -> None:
    """All that follows the update, or takes its place."""
    if run.store is None:
        return
    seen, buffers = now.seen, run.state.buffers
    if not (applied or (plan.left_to_scaler and run.state.partitions)):  # ZeRO has yet to see it
        updating.withhold(run, seen.optimizer)
    with run.boundary:
        if not applied:  # the scaler's own skip leaves sound buffers alone, and so does the guard
            buffers.restore(only_spoiled=seen.overflow)
        if applied or seen.overflow:
            buffers.save()
        if plan.snapshot is not None and plan.snapshot % PROFILE_EVERY == 2:
            run.growth.note_calm(now.params, seen.grad_norm or 0.0)
        run.store.tend()
    if plan.restore is not None:
        run.stale = set(range(len(run.state.optimizers))) - {seen.optimizer}
    if now.members[1:]:  # the others have yet to make their updates
        run.due, plan.snapshot = plan.snapshot, None
    snapshots.carry_out(run, plan, seen.corrupt)
    if applied:
        updating.claim_memory(run, seen.optimizer)


def _keep_batch(run: Run, plan: Plan) -> None:
    with run.boundary:
        run.inspector.keep_batch()
    for place, decision in enumerate(plan.decisions):
        if decision.action == "skip":
            save = ending.salvage(run, run.step).write_skipped_batch
            found = run.inspector.save_skipped_batch(save, decision.rank, run.ranks)
            plan.decisions[place] = replace(decision, evidence=decision.evidence | found)


def _record(run: Run, plan: Plan, now: Measured, applied: bool) -> None:
    if applied:
        run.recorder.tally.applied += 1
    else:
        run.recorder.tally.count_lost_step(plan.decisions, now.seen.overflow)
    run.publish(plan)
    with run.boundary:
        run.record_metrics(now.seen)
        for decision in plan.decisions:
            if (
                decision.reason in ("data_changed", "unexplained")
                and "old_loss" in decision.evidence
            ):
                ending.keep_weights_before_rise(run, decision.evidence["old_loss"])
    run.step += 1
    if plan.stop is not None:
        ending.stop(run, plan, None)


def _open_fast_path(run: Run, now: Measured) -> None:
    """Every condition here is alike on all ranks, so they all take the same path."""
    first, *others = run.state.optimizers
    is_new = run.age <= ids.STEPS
    has_snapshot_to_finish = run.store is not None and not run.store.is_settled
    if others or is_new or has_snapshot_to_finish or isinstance(first, torch.optim.LBFGS):
        return
    if not (run.inspector.is_watching or run.meter.screened_update):
        with run.boundary:
            run.bounds, run.has_scheduler = run.policy.bounds(), now.seen.has_scheduler
            if run.bounds is not None:
                run.backward.rest_if_idle()


def _has_rate_leapt(run: Run, now: Measured) -> bool:
    """A usual update of a finite gradient is finite. The first one has yet to show that."""
    groups = run.policy.run.lr_cap.groups
    leaps = (r > t.LEAP * g.top > 0 for r, g in zip(now.seen.rates, groups, strict=False))
    return run.age == 0 or any(leaps)


def _pass_without_gradients(run: Run, shared: SharedStep, now: Measured, update: Update) -> None:
    shared.update = True
    if now.seen.loss is not None and has_other_hooks(now.params):
        support.refuse(support.IN_BACKWARD)
    _check(run, now)
    if run.store is not None:
        with run.boundary:
            run.state.buffers.restore(only_spoiled=True)
    run.state.note_user_settings()
    update()
    with run.boundary:
        measuring.note_update(run)
