"""One step, from start to end: measure, inspect, decide, act and record."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from autoguard import upstream
from autoguard.act.interrupts import see_through
from autoguard.act.rates import scheduled_rates, with_scaled_rates
from autoguard.act.scale import Scaling
from autoguard.decide.plan import Plan
from autoguard.decide.policy import HEAVY
from autoguard.diagnose import ids
from autoguard.diagnose.origin import agree
from autoguard.engine import errors, external_writes, startup
from autoguard.engine.actuator import BatchEvaluator
from autoguard.engine.controller import BAD_IDS, Controller
from autoguard.engine.monitor import Measured
from autoguard.engine.optimizer_groups import OptimizerGroups, SharedStep
from autoguard.engine.resilience import Task, is_device_assert
from autoguard.measure.backward import has_other_hooks
from autoguard.measure.gradients import parameters_of

Update = Callable[[], Any]


class Stepper:
    """`run` is the flow, and the methods below it are its stages, in order."""

    def __init__(self, control: Controller) -> None:
        self._control, self._groups = control, OptimizerGroups()
        self._knows_of_bug = False

    def run(self, index: int, update: Update, scaling: Scaling) -> None:
        """Collective. See `Engine.run`."""
        control = self._control
        monitor, passes = control.monitor, control.monitor.backward.passes
        if self._is_dry_run(index):
            update()
            return
        with control.at_work():
            try:
                optimizers = control.state.optimizers
                if shared := self._groups.follow(index, optimizers[index], passes, monitor.meter):
                    self._follow(shared, index, update)
                    return
                shared = self._groups.lead(index, optimizers)
                now = self._measure(shared.members, scaling)
                shared.passes = now.passes
                if now.seen.grad_norm is None and Task.GRADIENTS not in control.optional.given_up:
                    self._pass_without_gradients(shared, now, update)
                else:
                    self._inspect(now, scaling)
                    self._carry_out(self._decide(now), shared, now, update, scaling)
            except BaseException as error:
                if control.actuator is not None:
                    control.actuator.note_unfinished(control.policy.history)
                if is_device_assert(error):  # a GPU reports it late, often at this step's read
                    errors.explain_lost_device(control, error)
                raise
            finally:
                monitor.end_step(index)
                if control.first_step == control.step - ids.STEPS:
                    control.ids.retire()
                    control.state.first_values.clear()

    def _measure(self, group: list[int], scaling: Scaling) -> Measured:
        control = self._control
        monitor, starting = control.monitor, control.first_step is None
        if starting:
            try:
                control.start()
            except BaseException:
                control.first_step = control.actuator = None  # the next step starts again
                raise
        startup.check_even(control.replicated)
        external_writes.catch_up(control)
        can_compare, lost, doubts = False, False, []
        if (actuator := control.actuator) is not None:
            can_compare, lost = actuator.can_compare, bool(actuator.store.lost)
            doubts = actuator.store.doubts()
            if control.policy.audit_due and not monitor.meter.screened_update:
                monitor.screen_state()
        if control.bad_ids is not None:
            monitor.meter.state_screen = math.nan
        now = monitor.measure(
            control.step,
            group,
            scaling,
            doubts,
            can_compare,
            lost,
            control.policy.relative_updates_due,
        )
        now.seen.remaining = control.remaining
        if doubts and actuator is not None:
            actuator.store.confirm(now.doubts, control.policy.history.keys())
        if now.reading.has_news:
            control.share_setbacks()
        edited = external_writes.take_in_edits(control, now.edit_sizes)
        if now.pruned:
            control.carry_out(control.ask(control.policy.expect_change, control.step, "pruning"))
        if control.policy.run.edit_pending and actuator is not None:
            monitor.screen_now(now)  # an edit that is not finite, or absurd, is a fault
        if now.pruned or now.seen.regrouped or edited:
            control.take_in_changes(new_buffers=now.pruned or edited)
        return now

    def _inspect(self, now: Measured, scaling: Scaling) -> None:
        control = self._control
        monitor, suspect = control.monitor, now.reading.state_suspect
        if suspect and (fault := agree(control.bad_ids, control.ranks)):
            control.bad_ids = None
            control.halt(fault, BAD_IDS)
        self._check(now)
        bad_step = monitor.is_bad(now, scaling, control.policy.overflows_persist)
        if bad_step and control.config.mode == "stop":  # there will be no later step to watch
            window = monitor.window
            possible = control.config.recompute and bool(window.recomputes) and window.error is None
            if all(control.ranks.gather(possible)) and control.actuator is not None:
                replay = partial(control.actuator.comparison.replay, window.recomputes)
                monitor.inspector.replay(replay)
        if bad_step or suspect:
            monitor.inspect(now, bad_step)

    def _check(self, now: Measured) -> None:
        control = self._control
        for alert in control.monitor.check(now):
            if alert.remedy == "stop":
                control.halt(alert.fault, "a check found a fault that no remedy cures")
                continue
            if alert.remedy == "restore_buffers":
                control.attempt(Task.BUFFERS, control.state.buffers.restore, True)
            evidence = {"notice": True, **alert.evidence}
            control.log_here("warn", alert.fault.cause, alert.message, evidence)
            self._knows_of_bug = control.monitor.inspector.known_bug(control.ranks) is not None

    def _decide(self, now: Measured) -> Plan:
        control = self._control
        before = copy.deepcopy(control.policy) if self._knows_of_bug and control.actuator else None
        evaluator = BatchEvaluator(control.monitor, control.actuator, now)
        plan = control.ask(control.policy.decide, now.seen, evaluator)
        if evaluator.error:
            raise evaluator.error
        plan = plan or Plan(update=math.isfinite(now.seen.grad_norm or 0.0))
        if before is not None and any(decision.action in HEAVY for decision in plan.decisions):
            self._knows_of_bug = False
            if bug := control.monitor.inspector.known_bug(control.ranks):
                control.policy = before  # no cut or rollback is spent on it
                control.halt(bug, "the run was going wrong")
        return plan

    def _carry_out(
        self, plan: Plan, shared: SharedStep, now: Measured, update: Update, scaling: Scaling
    ) -> None:
        control = self._control
        seen, actuator, applied = now.seen, control.actuator, False
        if actuator is None:
            plan.left_to_scaler = scaling.active and not math.isfinite(seen.grad_norm or 0.0)
            plan.update = not plan.left_to_scaler
        elif seen.optimizer in actuator.stale:
            actuator.stale.difference_update(shared.members)
            plan.update = plan.left_to_scaler = False
        shared.loss, shared.left_to_scaler = now.reading.own_loss, plan.left_to_scaler
        try:
            if plan.decisions:
                plan.decisions = control.monitor.annotate(plan.decisions, now)
            if actuator is not None:
                actuator.before_update(plan, now, control.policy.history)
            if plan.update:
                shared.update = applied = self._update(plan, now, update)
            elif shared.members[1:]:
                self._follow(shared, seen.optimizer, update)
        finally:
            try:
                if actuator is not None:
                    see_through(partial(self._act, plan, now, applied), control.ranks.size > 1)
                    self._after_acting(plan, seen.optimizer, applied)
            finally:
                self._record(plan, now, applied)

    def _act(self, plan: Plan, now: Measured, applied: bool) -> None:
        """The policy has booked all of this, so an interrupt must not keep it from happening."""
        assert self._control.actuator is not None
        self._control.actuator.after_update(plan, now, applied)
        external_writes.move_snapshots(self._control, plan, now.seen.corrupt, now)

    def _update(self, plan: Plan, now: Measured, update: Update) -> bool:
        """Returns whether the update stands."""
        control, index = self._control, now.seen.optimizer
        update, sound = self._at_its_rate(index, update), True
        try:
            if control.actuator and isinstance(control.state.optimizers[index], torch.optim.LBFGS):
                if not (sound := control.actuator.try_update(update)):
                    control.ask(control.policy.retract, plan)
            else:
                first = control.step == control.first_step
                control.monitor.watch_update(index, update, first)
        finally:
            control.attempt(Task.EDITS, control.monitor.edits.updated)
        return sound

    def _follow(self, shared: SharedStep, index: int, update: Update) -> None:
        """One optimizer's part in a step that has been judged."""
        control = self._control
        params = parameters_of(control.state.optimizers[index])
        spared = shared.left_to_scaler and bool(control.monitor.meter.whole_norm(params).isfinite())
        if control.actuator is not None:
            control.actuator.stale.discard(index)
        if shared.update or spared:
            try:
                first = control.step - 1 == control.first_step
                control.monitor.watch_update(index, self._at_its_rate(index, update), first)
            finally:
                control.attempt(Task.EDITS, control.monitor.edits.updated, shared.update)
            self._after_acting(Plan(), index, applied=True)
        elif control.actuator is not None:
            control.actuator.withhold(index)

    def _at_its_rate(self, index: int, update: Update) -> Update:
        control, optimizers = self._control, self._control.state.optimizers
        if control.actuator is None or control.policy.cut is None:
            return update
        first_group = sum(len(optimizer.param_groups) for optimizer in optimizers[:index])
        scales = control.policy.run.lr_cap.scales[first_group:]
        return partial(with_scaled_rates, optimizers[index], scales, update)

    def _after_acting(self, plan: Plan, index: int, applied: bool) -> None:
        control = self._control
        actuator, slots = control.actuator, control.policy.history.slots
        if plan.blames_batch:
            self._keep_batch(plan)
        if applied and actuator is not None and actuator.reserve_when_due(index, slots):
            control.recorder.say(actuator.store.describe(slots))
            own = control.attempt(Task.AUDIT, control.monitor.inspector.audit.unchecked)
            if message := next(filter(None, control.ranks.gather(own)), None):
                control.notice("unchecked_state", message)

    def _keep_batch(self, plan: Plan) -> None:
        control = self._control
        inspector = control.monitor.inspector
        control.attempt(Task.DIAGNOSIS, inspector.keep_batch)
        for place, decision in enumerate(plan.decisions):
            if decision.action == "skip":
                save = control.salvage(control.step, None).write_skipped_batch
                found = inspector.save_skipped_batch(save, decision.rank, control.ranks)
                plan.decisions[place] = replace(decision, evidence=decision.evidence | found)

    def _record(self, plan: Plan, now: Measured, applied: bool) -> None:
        control, seen = self._control, now.seen
        tally, run = control.recorder.tally, control.policy.run
        if applied:
            tally.applied += 1
        else:
            tally.count_lost_step(plan.decisions, seen.overflow)
        limit = control.policy.phases.clip_limit(seen.optimizer)
        row = (control.step, seen.loss, seen.grad_norm, run.risk, run.lr_cap.rate, limit)
        control.publish(plan)
        control.attempt(Task.METRICS, control.recorder.measure, row)
        control.step += 1
        if plan.stop is not None:
            control.stop(plan, None)

    def _pass_without_gradients(self, shared: SharedStep, now: Measured, update: Update) -> None:
        control, shared.update = self._control, True
        if now.seen.loss is not None and has_other_hooks(now.params):
            startup.refuse(startup.IN_BACKWARD)
        self._check(now)
        if control.actuator is not None:
            control.attempt(Task.BUFFERS, control.state.buffers.restore, True)
        update()
        control.attempt(Task.EDITS, control.monitor.edits.updated)

    def _is_dry_run(self, index: int) -> bool:
        """Distributed checkpointing steps once to make the state, perhaps on this rank alone."""
        optimizer = self._control.state.optimizers[index]
        if optimizer.state or any(scheduled_rates(optimizer)):
            return False
        return any(frame.f_code.co_name == upstream.MAKES_STATE for frame in upstream.callers())
