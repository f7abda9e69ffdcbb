"""One step, from start to end: measure, inspect, decide, act and record."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.rates import scheduled_rates, with_scaled_rates
from autoguard.act.scale import Scaling
from autoguard.decide.plan import Plan
from autoguard.decide.policy import HEAVY
from autoguard.diagnose import ids
from autoguard.diagnose.origin import agree
from autoguard.engine import errors, startup
from autoguard.engine.actuator import Actuator
from autoguard.engine.controller import BAD_IDS, Controller
from autoguard.engine.monitor import Measured
from autoguard.engine.resilience import Task, is_device_assert
from autoguard.measure.gradients import parameters_of
from autoguard.predict.observation import Observation


class Stepper:
    """`run` is the flow, and the methods below it are its stages, in order."""

    def __init__(self, control: Controller) -> None:
        self._control = control
        self._knows_of_bug = False

    def run(self, index: int, update: Callable[[], Any], scaling: Scaling) -> None:
        """Collective. See `Engine.run`."""
        control = self._control
        if self._is_dry_run(control.state.optimizers[index]):
            update()
            return
        with control.at_work():
            try:
                now = self._measure(index, scaling)
                if now.seen.grad_norm is None and Task.GRADIENTS not in control.optional.given_up:
                    self._pass_without_gradients(now, update)
                else:
                    self._inspect(now, scaling)
                    self._carry_out_step(self._decide(now), now, update, scaling)
            except BaseException as error:
                if control.actuator is not None:
                    control.actuator.forget_unfinished(control.policy.history)
                if is_device_assert(error):  # a GPU reports it late, often at this step's read
                    errors.explain_lost_device(control, error)
                raise
            finally:
                control.monitor.end_step(index)
                if control.first_step == control.step - ids.STEPS:
                    control.ids.retire()

    def _measure(self, index: int, scaling: Scaling) -> Measured:
        control = self._control
        monitor, starting = control.monitor, control.first_step is None
        params = parameters_of(control.state.optimizers[index])
        grown = control.state.has_grown(index, params)
        if control.actuator is not None:
            control.actuator.lend(None)
            control.attempt(Task.SNAPSHOTS, control.actuator.store.finish)
        if starting:
            try:
                control.start()
            except BaseException:
                control.first_step = control.actuator = None  # the next step starts again
                raise
        elif grown or control.expects_change:
            control.take_in_changes(new_buffers=control.expects_change)
        can_compare = lost = False
        if (actuator := control.actuator) is not None:
            can_compare, lost = actuator.can_compare, bool(actuator.store.lost)
            if control.policy.audit_due and not monitor.meter.screened_update:
                monitor.screen_state()
        if control.bad_ids is not None:
            monitor.meter.state_screen = math.nan
        now = monitor.measure(control.step, index, params, scaling, can_compare, lost)
        now.seen.regrouped = grown and not starting
        if now.reading.snapshot_lost:
            control.share_setbacks()
        if now.pruned:
            control.carry_out(control.ask(control.policy.expect_change, control.step, "pruning"))
            control.take_in_changes(new_buffers=True)
        return now

    def _inspect(self, now: Measured, scaling: Scaling) -> None:
        control = self._control
        monitor, suspect = control.monitor, now.reading.state_suspect
        if suspect and (fault := agree(control.bad_ids, control.ranks)):
            control.bad_ids = None
            control.halt(fault, BAD_IDS)
        for alert in monitor.check(now):
            if alert.remedy == "stop":
                control.halt(alert.fault, "a check found a fault that no remedy cures")
                continue
            if alert.remedy == "restore_buffers":
                control.attempt(Task.BUFFERS, control.state.buffers.restore, True)
            evidence = {"notice": True, **alert.evidence}
            control.log_here("warn", alert.fault.cause, alert.message, evidence)
            self._knows_of_bug = monitor.inspector.known_bug(control.ranks) is not None
        bad_step = monitor.is_bad(now, scaling, control.policy.overflows_persist)
        if bad_step and control.config.mode == "stop":  # there will be no later step to watch
            self._replay()
        if bad_step or suspect:
            monitor.inspect(now, bad_step)

    def _replay(self) -> None:
        control = self._control
        window = control.monitor.window
        possible = control.config.recompute and bool(window.recomputes) and window.error is None
        if all(control.ranks.gather(possible)) and control.actuator is not None:
            replay = partial(control.actuator.comparison.replay, window.recomputes)
            control.monitor.inspector.replay(replay)

    def _decide(self, now: Measured) -> Plan:
        control = self._control
        before = copy.deepcopy(control.policy) if self._knows_of_bug and control.actuator else None
        plan = control.ask(control.policy.decide, now.seen)
        while plan is not None and plan.compare:
            assert control.actuator is not None
            losses = control.actuator.compare(plan.compare, now)
            plan = control.ask(control.policy.hear, losses)
        plan = plan or Plan(update=math.isfinite(now.seen.grad_norm or 0.0))
        if before is not None and any(decision.action in HEAVY for decision in plan.decisions):
            self._knows_of_bug = False
            if bug := control.monitor.inspector.known_bug(control.ranks):
                control.policy = before  # no cut or rollback is spent on it
                control.halt(bug, "the run was going wrong")
        return plan

    def _carry_out_step(
        self, plan: Plan, now: Measured, update: Callable[[], Any], scaling: Scaling
    ) -> None:
        control = self._control
        seen, actuator, applied = now.seen, control.actuator, False
        if actuator is None:
            plan.update = not scaling.active or math.isfinite(seen.grad_norm or 0.0)
        elif seen.optimizer in actuator.stale:
            actuator.stale.remove(seen.optimizer)
            plan.update = False
        try:
            if plan.decisions:
                plan.decisions = control.monitor.annotate(plan.decisions, now)
            applied = plan.update and self._update(plan, now, update, scaling)
        finally:
            try:
                if actuator is not None:
                    actuator.after_update(plan, now, applied, control.policy.history)
                    self._after_acting(actuator, plan, seen, applied)
            finally:
                self._record(plan, seen, applied)

    def _update(
        self, plan: Plan, now: Measured, update: Callable[[], Any], scaling: Scaling
    ) -> bool:
        """Returns whether the update stands."""
        control = self._control
        policy, optimizer = control.policy, control.state.optimizers[now.seen.optimizer]
        if control.actuator is not None:
            control.actuator.before_update(plan, now, scaling, policy.history)
            if scales := policy.scales:
                update = partial(with_scaled_rates, optimizer, scales, update)
            if isinstance(optimizer, torch.optim.LBFGS):
                if not (sound := control.actuator.try_update(update)):
                    control.ask(policy.retract, now.seen, plan)
                return sound
        first = control.step == control.first_step
        control.monitor.watch_update(now, update, policy.sample_due, first)
        return True

    def _after_acting(
        self, actuator: Actuator, plan: Plan, seen: Observation, applied: bool
    ) -> None:
        control = self._control
        if plan.blames_batch:
            self._keep_batch(plan)
        slots = control.policy.history.slots
        if applied and actuator.reserve_when_due(seen.optimizer, slots):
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

    def _record(self, plan: Plan, seen: Observation, applied: bool) -> None:
        control = self._control
        tally, policy = control.recorder.tally, control.policy
        if applied:
            tally.applied += 1
        else:
            tally.count_lost_step(plan.decisions, seen.overflow)
        row = (control.step, seen.loss, seen.grad_norm, policy.risk, policy.rate, policy.clip_norm)
        control.publish(plan)
        control.attempt(Task.METRICS, control.recorder.measure, row)
        control.step += 1
        if plan.stop is not None:
            control.stop(plan, None)

    def _pass_without_gradients(self, now: Measured, update: Callable[[], Any]) -> None:
        control = self._control
        if now.seen.loss is not None and upstream.has_gradient_hooks(now.params):
            startup.refuse(startup.IN_BACKWARD)
        if control.actuator is not None:
            control.attempt(Task.BUFFERS, control.state.buffers.restore, True)
        update()

    def _is_dry_run(self, optimizer: Optimizer) -> bool:
        """Distributed checkpointing steps once, with no rate and no gradient, to make the state."""
        control = self._control
        stateless = control.first_step is None or not optimizer.state
        if not stateless or control.monitor.meter.losses or any(scheduled_rates(optimizer)):
            return False
        control.join_ranks()
        return float(control.monitor.meter.whole_norm(parameters_of(optimizer))) == 0
