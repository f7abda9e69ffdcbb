"""One guard for one or more optimizers. An integration needs nothing but this class."""

import copy
import math
import os
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.comparison import Recompute
from autoguard.act.rates import scheduled_rates, with_scaled_rates
from autoguard.act.scale import ScaleKeeper, Scaling
from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.plan import Plan
from autoguard.decide.policy import Policy
from autoguard.diagnose import ids
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.exceptions import CHECKS, NEVER
from autoguard.diagnose.explain import explain
from autoguard.diagnose.origin import agree
from autoguard.engine import checkpoint, startup, stopping
from autoguard.engine.actuator import Actuator
from autoguard.engine.monitor import Measured, Monitor
from autoguard.engine.resilience import DeferredSignals, OptionalWork, Task, is_device_assert
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks
from autoguard.predict.observation import Observation
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision
from autoguard.record.writer import LogWriter

HEAVY = ("lower_lr", "rollback", "stop")
BAD_IDS = "an embedding was given an id outside its table"


class Engine:
    """Measures each step, asks the policy, acts, and records.

    An integration calls `attach` once. For each micro-batch it calls `forward`, if it makes that
    call itself, and `observe`; then `clip` or `before_clipping` if the user clips; then `run`. It
    saves and validates inside `trusted_state`, and ends with `settle` and `finish`.

    Attributes:
        step: Attempts so far.
        process_group: The ranks that train the model; None for all.
        save_checkpoint: The framework's way to write the checkpoint of a stop, if it has one.
    """

    def __init__(
        self,
        config: GuardConfig,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
    ) -> None:
        self.config = config
        self.step = 0
        self.policy = Policy(config)
        self.recorder = Recorder(log_path, on_decision)
        self.scale = ScaleKeeper()
        self.process_group: Any = None
        # Made before the first step, they wait for it: a trainer loads its checkpoint after them.
        self._requests: list[tuple[Any, ...]] = []
        self._take_up(TrainingState())

    def _take_up(self, state: TrainingState) -> None:
        self.state = state
        self.save_checkpoint: stopping.SaveCheckpoint | None = None
        self._optional = OptionalWork()
        self._attempt = self._optional.attempt
        self.monitor = Monitor(state, self.config, self.scale, self._optional)
        self.actuator: Actuator | None = None  # None until the first step, and when observing
        self._first_step: int | None = None
        self._knows_of_bug = False
        self._busy = False  # so a hook that fires now is the guard's own doing
        self._ids = ids.IdCheck(self._on_bad_ids)
        self._bad_ids: Fault | None = None
        self._place: dict[str, Any] = {}  # the epoch and the batch, where they are given
        self._expects_change = False

    # Setting up.

    def attach(self, optimizer: Optimizer, model: nn.Module | None) -> int:
        """Returns the optimizer's index."""
        startup.check_supported(optimizer, model)
        if model is not None and model not in self.state.models:
            self._ids.watch(model)
        self._attempt(Task.BUFFERS, self.state.add, optimizer, model)
        if optimizer not in self.state.optimizers:
            self.state.add(optimizer, None)
        self._attempt(Task.EDITS, self.monitor.edits.scan)
        return len(self.state.optimizers) - 1

    def register_state(self, name: str, extra: Stateful) -> None:
        self.state.register(name, extra)
        if self.actuator is not None:
            self.actuator.store.backfill()

    def use_scaler(self, scaler: Any) -> None:
        self.scale.scaler = scaler

    def log_to(self, path: str | None) -> None:
        self.recorder.writer = None if path is None else LogWriter(path)

    def reopen_log(self) -> None:
        if self.recorder.writer is not None:
            self.recorder.writer.close()  # the next write opens it again

    def check_ids(self, model: nn.Module | None) -> None:
        """For forward passes that come before training. None ends it."""
        self._ids.remove() if model is None else self._ids.watch(model)

    def new_optimizers(self) -> None:
        """What was learnt of the last run's loss and rates does not hold for another's."""
        self.policy = Policy(self.config)

    def release(self) -> None:
        """Lets go of the models, the optimizers and the snapshots."""
        self._take_up(TrainingState())

    # What can be read.

    @property
    def decisions(self) -> Sequence[Decision]:
        return self.recorder.decisions

    @property
    def risk(self) -> float:
        return self.policy.risk

    @property
    def log_path(self) -> os.PathLike[str] | None:
        return None if self.recorder.writer is None else self.recorder.writer.path

    @property
    def cut(self) -> float | None:
        """The share of the scheduled rate that is in use, while a cut is in force."""
        return share if (share := min(self.policy.scales or [1.0])) < 1 else None

    @property
    def replaying(self) -> bool:
        """The user's code is being run again, and what it tells the guard is to be ignored."""
        return self.actuator is not None and self.actuator.comparison.running

    @property
    def lending(self) -> bool:
        """The state is a snapshot's until `trusted_state` ends, so a view of it will not last."""
        return self.actuator is not None and self.actuator.lent is not None

    @property
    def alone(self) -> bool:
        """Whether this is the only rank, so that nothing is collective."""
        return self._ranks.size == 1

    @property
    def has_loss(self) -> bool:
        return bool(self.monitor.meter.losses)

    @property
    def scaler(self) -> Any:
        return self.scale.scaler

    def is_scaled(self, optimizer: Optimizer) -> bool:
        """Whether its gradients carry the loss scale now, between backward and the step."""
        return self.scale.carried_by(optimizer) is not None

    def scaling(self, optimizer: Optimizer, through_scaler: bool = False) -> Scaling:
        """For `run`. `through_scaler` says that every step comes by way of the scaler, if any."""
        return self.scale.hand_over(optimizer, through_scaler)

    def was_clipped(self, index: int) -> bool:
        return index in self.monitor.meter.early_norms

    def metrics(self) -> Mapping[str, float]:
        """The last step's, for a trainer's loggers."""
        if self.recorder.latest is None:
            return {}
        _, _, norm, risk, rate, clip = self.recorder.latest
        values = {"risk": risk, "grad_norm": norm, "lr": rate, "clip_norm": clip}
        values["skipped_steps"] = self.recorder.tally.skipped
        values["rollbacks"] = self.recorder.tally.actions.get("rollback", 0)
        return {f"autoguard/{k}": float(v) for k, v in values.items() if v is not None}

    def warn_once(self, topic: str, message: str) -> None:
        self.recorder.warn_once(topic, message)

    # Before a step.

    def begin_batch(self, batch: Any, epoch: int, index: int | None = None) -> None:
        """Where the framework gives them, they are named in decisions and in a diagnosis."""
        self._place = {"epoch": epoch, "batch": index}
        self.monitor.note_batch(batch)

    def forward(
        self,
        compute: Callable[[], Any],
        again: Recompute | None,
        only_one: bool = False,
        backward: bool = False,
    ) -> Any:
        """Returns what `compute` does; after a numerical error, a NaN loss with NaN gradients.

        Args:
            compute: One micro-batch's forward pass.
            again: The same, for a comparison. None if `compute` does more, and must not be cut off.
            only_one: Let go of the earlier micro-batches.
            backward: `compute` includes the backward pass.
        """
        if self.replaying:
            return compute()
        window = self.monitor.window
        try:
            result = compute()
        except Exception as error:
            if not self._is_bad_step(error, again) or again is None:
                raise
            window.add_recompute(again, only_one)
            window.error = window.error or error
            traceback.clear_frames(error.__traceback__)  # they hold the activations
            return _stand_in_loss(self._parameters(), backward)
        if again is not None:
            window.add_recompute(again, only_one)
        return result

    def observe(self, loss: Any, again: Recompute | None = None) -> None:
        """One micro-batch's loss, free of any loss scale. The step's is their mean."""
        if loss is not None and not self.replaying:
            self.monitor.window.add_loss(loss)
        if again is not None and not self.replaying:
            self.monitor.window.add_recompute(again)

    def gradients_cleared(self, index: int) -> None:
        if not self._busy:
            self.monitor.meter.early_norms.pop(index, None)
            self.monitor.window.gradients_cleared()

    def before_clipping(self, index: int, final: bool) -> None:
        """Measures the norm now. Unless `final`, the step measures again, and the larger counts."""
        self._join_ranks()
        self.monitor.before_clipping(index, final)

    def clip(self, index: int, max_norm: float) -> Tensor:
        """`clip_grad_norm_` over the optimizer's parameters, bit for bit, keeping the norm."""
        self._join_ranks()
        return torch.zeros(()) if self.replaying else self.monitor.clip(index, max_norm)

    # The step.

    def run(self, index: int, update: Callable[[], Any], scaling: Scaling) -> None:
        """Judges the step, and calls `update` if it may go ahead. Collective.

        Once begun, the step runs to its end. A signal waits for that, and so does an exception
        from `update`, so that the policy's books always match the tensors. Call it from a
        function that `torch.compile` leaves alone.

        Raises:
            TrainingDiverged: On every rank.
        """
        if self.replaying:
            return
        if self._is_dry_run(self.state.optimizers[index]):
            update()
            return
        with self._at_work():
            try:
                now = self._measure(index, scaling)
                if now.seen.grad_norm is None and Task.GRADIENTS not in self._optional.given_up:
                    self._pass_without_gradients(now, update)
                else:
                    self._inspect(now, scaling)
                    self._carry_out_step(self._decide(now), now, update, scaling)
            except BaseException:
                if self.actuator is not None:
                    self.actuator.forget_unfinished(self.policy.history)
                raise
            finally:
                self.monitor.end_step(index)
                if self._first_step is not None and self.step - self._first_step == ids.STEPS:
                    self._ids.retire()

    def _measure(self, index: int, scaling: Scaling) -> Measured:
        monitor, starting = self.monitor, self._first_step is None
        grown = self.state.has_grown(index, parameters_of(self.state.optimizers[index]))
        if self.actuator is not None:
            self.actuator.lend(None)
            self._attempt(Task.SNAPSHOTS, self.actuator.store.finish)
        if starting:
            try:
                self._start()
            except BaseException:
                self._first_step = self.actuator = None  # the next step starts again
                raise
        elif grown or self._expects_change:
            self._take_in_changes(new_buffers=self._expects_change)
        can_compare = lost = False
        if (actuator := self.actuator) is not None:
            can_compare, lost = actuator.can_compare, bool(actuator.store.lost)
            if self.policy.audit_due and not monitor.meter.screened_update:
                monitor.screen_state()
        if self._bad_ids is not None:
            monitor.meter.state_screen = math.nan
        now = monitor.measure(self.step, index, scaling, can_compare, lost)
        now.seen.regrouped = grown and not starting
        if now.reading.snapshot_lost:
            self._share_setbacks()
        if now.pruned:
            self._carry_out(self._ask(self.policy.expect_change, self.step, "pruning"))
            self._take_in_changes(new_buffers=True)
        return now

    def _inspect(self, now: Measured, scaling: Scaling) -> None:
        monitor, suspect = self.monitor, now.reading.state_suspect
        if suspect and (fault := agree(self._bad_ids, self._ranks)):
            self._bad_ids = None
            self._halt(fault, BAD_IDS)
        for alert in monitor.check(now):
            if alert.remedy == "stop":
                self._halt(alert.fault, "a check found a fault that no remedy cures")
                continue
            if alert.remedy == "restore_buffers":
                self._attempt(Task.BUFFERS, self.state.buffers.restore, True)
            evidence = {"notice": True, **alert.evidence}
            self._log_here("warn", alert.fault.cause, alert.message, evidence)
            self._knows_of_bug = monitor.inspector.known_bug(self._ranks) is not None
        bad_step = monitor.is_bad(now, scaling, self.policy.overflows_persist)
        if bad_step and self.config.mode == "stop":  # there will be no later step to watch
            self._replay()
        if bad_step or suspect:
            monitor.inspect(now, bad_step)

    def _replay(self) -> None:
        window = self.monitor.window
        possible = self.config.recompute and bool(window.recomputes) and window.error is None
        if all(self._ranks.gather(possible)) and self.actuator is not None:
            replay = partial(self.actuator.comparison.replay, window.recomputes)
            self.monitor.inspector.replay(replay)

    def _decide(self, now: Measured) -> Plan:
        before = copy.deepcopy(self.policy) if self._knows_of_bug and self.actuator else None
        plan = self._ask(self.policy.decide, now.seen)
        while plan is not None and plan.compare:
            assert self.actuator is not None
            losses = self.actuator.compare(plan.compare, now)
            plan = self._ask(self.policy.hear, losses)
        plan = plan or Plan(update=math.isfinite(now.seen.grad_norm or 0.0))
        if before is not None and any(decision.action in HEAVY for decision in plan.decisions):
            self._knows_of_bug = False
            if bug := self.monitor.inspector.known_bug(self._ranks):
                self.policy = before  # no cut or rollback is spent on it
                self._halt(bug, "the run was going wrong")
        return plan

    def _carry_out_step(
        self, plan: Plan, now: Measured, update: Callable[[], Any], scaling: Scaling
    ) -> None:
        seen, actuator, applied = now.seen, self.actuator, False
        if actuator is None:
            plan.update = not scaling.active or math.isfinite(seen.grad_norm or 0.0)
        elif seen.optimizer in actuator.stale:
            actuator.stale.remove(seen.optimizer)
            plan.update = False
        try:
            if plan.decisions:
                plan.decisions = self.monitor.annotate(plan.decisions, now)
            applied = plan.update and self._update(plan, now, update, scaling)
        finally:
            try:
                if actuator is not None:
                    actuator.after_update(plan, now, applied, self.policy.history)
                    self._after_acting(actuator, plan, seen, applied)
            finally:
                self._record(plan, seen, applied)

    def _update(
        self, plan: Plan, now: Measured, update: Callable[[], Any], scaling: Scaling
    ) -> bool:
        """Returns whether the update stands."""
        policy, optimizer = self.policy, self.state.optimizers[now.seen.optimizer]
        if self.actuator is not None:
            self.actuator.before_update(plan, now, scaling, policy.history)
            if scales := policy.scales:
                update = partial(with_scaled_rates, optimizer, scales, update)
            if isinstance(optimizer, torch.optim.LBFGS):
                if not (sound := self.actuator.try_update(update)):
                    self._ask(policy.retract, now.seen, plan)
                return sound
        self.monitor.watch_update(now, update, policy.sample_due, self.step == self._first_step)
        return True

    def _after_acting(
        self, actuator: Actuator, plan: Plan, seen: Observation, applied: bool
    ) -> None:
        if plan.blames_batch:
            self._keep_batch(plan)
        slots = self.policy.history.slots
        if applied and actuator.reserve_when_due(seen.optimizer, slots):
            self.recorder.say(actuator.store.describe(slots))
            own = self._attempt(Task.AUDIT, self.monitor.inspector.audit.unchecked)
            if message := next(filter(None, self._ranks.gather(own)), None):
                self.notice("unchecked_state", message)

    def _keep_batch(self, plan: Plan) -> None:
        inspector = self.monitor.inspector
        self._attempt(Task.DIAGNOSIS, inspector.keep_batch)
        for place, decision in enumerate(plan.decisions):
            if decision.action == "skip":
                save = self._salvage(self.step, None).write_skipped_batch
                found = inspector.save_skipped_batch(save, decision.rank, self._ranks)
                plan.decisions[place] = replace(decision, evidence=decision.evidence | found)

    def _record(self, plan: Plan, seen: Observation, applied: bool) -> None:
        tally, policy = self.recorder.tally, self.policy
        if applied:
            tally.applied += 1
        else:
            tally.count_lost_step(plan.decisions, seen.overflow)
        row = (self.step, seen.loss, seen.grad_norm, policy.risk, policy.rate, policy.clip_norm)
        self._publish(plan)
        self._attempt(Task.METRICS, self.recorder.measure, row)
        self.step += 1
        if plan.stop is not None:
            self._stop(plan, None)

    def _pass_without_gradients(self, now: Measured, update: Callable[[], Any]) -> None:
        if now.seen.loss is not None and upstream.has_gradient_hooks(now.params):
            startup.refuse(startup.IN_BACKWARD)
        if self.actuator is not None:
            self._attempt(Task.BUFFERS, self.state.buffers.restore, True)
        update()

    def _is_dry_run(self, optimizer: Optimizer) -> bool:
        """Distributed checkpointing steps once, with no rate and no gradient, to make the state."""
        stateless = self._first_step is None or not optimizer.state
        if not stateless or self.has_loss or any(scheduled_rates(optimizer)):
            return False
        self._join_ranks()
        return float(self.monitor.meter.whole_norm(parameters_of(optimizer))) == 0

    # Between steps. All of these are collective, unless they say otherwise.

    def ensure_finite(self) -> bool:
        """Rolls back now if the state is non-finite. Returns whether it did."""
        if self.actuator is None or self._busy or self.lending:
            return False
        with self._at_work():
            self._attempt(Task.SNAPSHOTS, self.actuator.store.finish)
            self._attempt(Task.BUFFERS, self.state.buffers.restore, True)
            if (fault := self.monitor.find_bad_state("stored_state")) is None:
                return False
            self._share_setbacks()
            seen = Observation(self.step, None, None, origin=fault.cause, corrupt=True)
            self._carry_out(self._ask(self.policy.decide, seen), fault)
            self._attempt(Task.EDITS, self.monitor.edits.mark)
        return True

    def vouched(self, for_validation: bool = False) -> int | None:
        """A snapshot that is better than the live state, if there is one."""
        if self.actuator is None or self._busy:
            return None
        key = self._ask(self.policy.vouched, for_validation)
        # Weights that the user has just loaded are the ones that they mean.
        return None if key is None or any(self._ranks.gather(self.monitor.weights_written)) else key

    @contextmanager
    def trusted_state(self, for_validation: bool = False) -> Iterator[None]:
        """Inside, the state is finite and the best that is vouched for. The run is not changed."""
        self.ensure_finite()
        if (actuator := self.actuator) is None or self._busy:
            yield
            return
        outer = actuator.lent
        try:
            key = self.vouched(for_validation)
            with self._at_work():
                actuator.lend(key)
            yield
        finally:
            if actuator is self.actuator:
                with self._at_work():
                    actuator.lend(outer)

    @contextmanager
    def trusted_weights(self, for_validation: bool = False) -> Iterator[bool]:
        """The same for the model alone, and with no check. Yields whether it changed anything."""
        actuator, key = self.actuator, self.vouched(for_validation)
        with ExitStack() as stack:
            changed = False
            if key is not None and actuator is not None and not self.lending:
                stack.enter_context(self._at_work())
                with suppress(MemoryError, KeyError):
                    stack.enter_context(actuator.weights_of(key))
                    changed = True
            yield changed

    def expect_change(self, reason: str) -> None:
        if not isinstance(reason, str):
            raise TypeError(f"say in words what is about to change; got {reason!r}")
        if not self.replaying:
            self._expects_change = True
            self._between_steps(Policy.expect_change, reason)

    def lift_cut(self) -> None:
        self._between_steps(Policy.lift_cut)

    def settle(self) -> None:
        """At the end of a run: leaves the best state in place for good."""
        if self._first_step is not None and not self._busy:
            self._between_steps(Policy.finish)

    def finish(self, outcome: str = "finished") -> None:
        """Writes the summary and removes the hooks. Not collective. A later step starts anew."""
        if self.alone and self._first_step is not None and self._optional.failures:
            self._share_setbacks()
        self.monitor.inspector.close()
        self._ids.remove()
        self.recorder.finish(self.step, outcome)
        self._first_step = self.actuator = None

    def _between_steps(self, question: Callable[..., Plan], *arguments: Any) -> None:
        if self.replaying:
            return
        if self._first_step is None:
            self._requests.append((question, *arguments))
            return
        with self._at_work():
            if self.actuator is not None:
                self.actuator.lend(None)
            plan = self._ask(question, self.policy, self.step, *arguments)
            if plan and plan.restore and any(self._ranks.gather(self.monitor.weights_written)):
                plan.restore = None  # it would undo what the user has just done
                plan.decisions = [d for d in plan.decisions if "rollback" not in d.action]
            self._carry_out(plan)

    def _carry_out(self, plan: Plan | None, fault: Fault | None = None) -> None:
        """For a plan that comes with no step."""
        if plan is not None:
            if self.actuator is not None:
                self.actuator.move_snapshots(plan, self.policy.history)
            self._publish(plan)
            if plan.stop is not None:
                self._stop(plan, fault)

    # Checkpoints and copies.

    def state_dict(self) -> dict[str, Any]:
        """As of the state that `trusted_state` gives."""
        policy = self._ask(self.policy.export)
        return checkpoint.dump(self.step, policy, self.recorder, self.scale.usable)

    def load_state_dict(self, stored: dict[str, Any] | None) -> None:
        """The weights may have been replaced too, so the snapshots are dropped in any case."""
        if stored is not None:
            saved, policy, tally = checkpoint.load(stored, self.config)
            if stored != self.state_dict():  # accelerate loads what it has just saved
                self.recorder.finish(self.step, "interrupted")
                self.recorder.resume(tally)
                self.recorder.thinner.load_state_dict(saved.thinner)
            self.step, self.policy, self.scale.usable = saved.step, policy, saved.usable_scale
        self._first_step = self.actuator = None
        self._attempt(Task.BUFFERS, self.state.buffers.save)
        self._attempt(Task.EDITS, self.monitor.edits.scan)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like a resume: it knows what the guard has learnt, and has no snapshots."""
        kept = ("config", "step", "policy", "recorder", "scale", "state", "_requests")
        # The default group cannot be copied, and is found again without being named.
        group = None if self.process_group is dist.group.WORLD else self.process_group
        return {**{name: getattr(self, name) for name in kept}, "process_group": group}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self._take_up(self.state)

    # The start.

    def _join_ranks(self) -> None:
        """The process group may be made after the optimizer, so it is looked up late."""
        if self._first_step is None:
            device = next((param.device for param in self._parameters()), None)
            self.monitor.join(Ranks(self.process_group, device=device))
            self.recorder.leads = self._ranks.rank == 0

    def _start(self) -> None:
        self._join_ranks()
        state, ranks, mode, attempt = self.state, self._ranks, self.config.mode, self._attempt
        audit = self.monitor.inspector.audit
        startup.check_running(state, ranks)
        self._first_step = self.step
        self.recorder.start(self.step, ranks, self.config)
        # If weights were loaded after the buffers were copied, that copy is out of date.
        self._take_in_changes(new_buffers=self.monitor.weights_written)
        for notice in attempt(Task.AUDIT, lambda: [*startup.check_settings(state, audit)]) or ():
            self.notice(*notice)
        if fault := agree(attempt(Task.AUDIT, audit.find_at_start), ranks):
            self._halt(fault, "the state was bad before the first step")
        impossible = attempt(Task.AUDIT, audit.impossible_moments) or []
        for notice in startup.check_moments(state, impossible, ranks, reset=mode == "protect"):
            self.notice(*notice)
        key = self._ask(self.policy.begin, self.step, len(state.optimizers))
        if mode != "observe":
            parts = self.monitor, self.scale, self._optional
            self.actuator = Actuator(state, self.config, *parts, self.recorder.warn_once)
            self.actuator.comparison.watchers.append(self._ids)
            if key is not None:
                self.actuator.move_snapshots(Plan(snapshot=key), self.policy.history)
                attempt(Task.SNAPSHOTS, self.actuator.store.finish)
        while self._requests:
            self._between_steps(*self._requests.pop(0))

    def _take_in_changes(self, new_buffers: bool) -> None:
        """With `new_buffers` those count as the user's, and no skip puts the old ones back."""
        self._expects_change = False
        self._attempt(Task.SNAPSHOTS, self.state.scan)
        if self.actuator is not None:
            self._attempt(Task.SNAPSHOTS, self.actuator.store.backfill)
        self._attempt(Task.EDITS, self.monitor.edits.scan)
        if new_buffers:
            self._attempt(Task.BUFFERS, self.state.buffers.restore, True)
            self._attempt(Task.BUFFERS, self.state.buffers.save)

    # Errors and stops.

    @torch.compiler.disable
    def _is_bad_step(self, error: Exception, again: Recompute | None) -> bool:
        """Whether the run goes on from this error. A numerical one that must rise gets a note."""
        if self._busy:
            return False
        self._join_ranks()
        inspector, lost_device = self.monitor.inspector, is_device_assert(error)
        fault = self._attempt(Task.DIAGNOSIS, inspector.inspect_error, error)
        # The other ranks wait in a collective, and FSDP is left in the middle of its pass.
        unsafe = lost_device or not self.alone or shards.is_sharded(self._parameters())
        if unsafe or again is None or self.config.mode == "observe":
            if fault is not None or lost_device:
                self._explain_before_it_rises(error, fault)
            return False
        key = self.policy.history.newest_trusted_key()
        is_check = isinstance(error, CHECKS) and not isinstance(error, NEVER)
        if fault is not None or not is_check or key is None or self.actuator is None:
            return fault is not None
        inspector.probe.pause()
        with self._at_work():
            return self.actuator.only_live_weights_raise(again, key, type(error))

    def _explain_before_it_rises(self, error: Exception, fault: Fault | None) -> None:
        """No collective, since the other ranks know nothing of it."""
        salvage = None
        if self.actuator is not None and fault is not None:
            self._attempt(Task.DIAGNOSIS, self.monitor.inspector.keep_batch)
            self._attempt(Task.BUFFERS, self.state.buffers.restore)
        if self.actuator is not None:
            salvage = self._salvage(self.step, None)
        stopping.add_diagnosis(error, fault, self.step, salvage)

    def _on_bad_ids(self, fault: Fault) -> bool:
        if self.replaying:
            return False
        if Ranks(self.process_group).size > 1 and self.config.mode != "observe":
            self._bad_ids = fault  # raising here would leave the other ranks waiting
            return True
        if self._first_step is None:
            self.recorder.start(self.step, Ranks(self.process_group), self.config)
        self._halt(fault, BAD_IDS)
        return False

    def _share_setbacks(self) -> None:
        """Collective. What one rank has lost or given up is of no use to the others."""
        history, store = self.policy.history, self.actuator and self.actuator.store
        views = self._ranks.gather((store.lost if store else set(), self._optional.failures))
        for message in self._optional.agree([failures for _, failures in views]):
            if Task.RECORDS in self._optional.given_up:
                self.warn_once("internal error", message)
            self.notice("internal_error", message)
        lost = set().union(*(own for own, _ in views))
        if self._optional.is_hopeless(Task.SNAPSHOTS):
            history.lose(history.keys())
        elif lost:
            self.notice("snapshot_memory", history.lose(lost))
        else:
            return
        if self.actuator is not None:
            self.actuator.forget_all_but(history.keys())

    def _halt(self, fault: Fault, situation: str) -> None:
        """Stops for a fault that no remedy can touch."""
        if self.config.mode == "observe":
            self.notice(fault.cause, explain(fault, situation, []).seen)
            return
        self._attempt(Task.DIAGNOSIS, self.monitor.inspector.keep_batch)
        self._carry_out(self.policy.halt(self.step, fault.cause, situation), fault)

    def _stop(self, plan: Plan, found: Fault | None) -> NoReturn:
        """Collective. The weights are already restored. `found` is the cause, if it is certain."""
        stop, decision, error = plan.stop, plan.decisions[-1], self.monitor.window.error
        assert stop is not None
        self.actuator = None  # so that saving the checkpoint sets off no second rollback
        try:
            fault = stopping.fault_behind(
                stop, found, self.monitor.inspector, self.decisions, self.step
            )
            diagnosis = stopping.diagnose(stop, fault, error, self.scale.pushed_down)
            evidence = {**decision.evidence, "diagnosis": asdict(diagnosis)}
            rank = fault.details.get("rank", decision.rank)
            self._log(replace(decision, evidence=evidence, rank=rank))
            files: stopping.Files = None, None
            if fault.cause != "initial_state":
                salvage = self._salvage(decision.step, fault.details.get("rank", 0))
                files = salvage.write(self.save_checkpoint)
            raise stopping.error_for(diagnosis, decision.step, stop.restored_step, files) from error
        finally:
            self.finish("stopped")

    def _salvage(self, step: int, rank_with_batch: int | None) -> stopping.Salvage:
        writer, ranks = self.recorder.writer, self._ranks
        mine = rank_with_batch in (None, ranks.rank)
        batch = self.monitor.inspector.offending_batch if mine else None
        folder = None if writer is None else writer.path.parent
        parts = self.state, ranks, self.state_dict, self.scale.scaler
        return stopping.Salvage(folder, step, *parts, batch)

    # What the rest share.

    def notice(self, reason: str, message: str) -> None:
        """A warning about the set-up, which is no incident. Every rank must give the same."""
        self._log_here("warn", reason, message, {"notice": True})

    def _publish(self, plan: Plan) -> None:
        """All but a stop, which waits for its diagnosis."""
        for decision in plan.decisions[:-1] if plan.stop else plan.decisions:
            self._log(decision)
        while self.scale.changes:
            before, after, reason, why = self.scale.changes.pop(0)
            message = f"set the loss scale from {before:g} to {after:g}: {why}"
            evidence = {"scale_before": before, "scale_after": after}
            self._log_here("rescale", reason, message, evidence)

    def _log_here(self, action: str, reason: str, message: str, evidence: dict[str, Any]) -> None:
        fields: dict[str, Any] = {"action": action, "reason": reason, "message": message}
        self._log(Decision(step=self.step, evidence=evidence, **fields))

    def _log(self, decision: Decision) -> None:
        self._attempt(Task.RECORDS, self.recorder.decide, replace(decision, **self._place))

    @contextmanager
    def _at_work(self) -> Iterator[None]:
        """Nothing interrupts what is inside: a signal or a Ctrl-C comes out at its end."""
        with DeferredSignals():
            was_busy, self._busy = self._busy, True
            try:
                yield
            finally:
                self._busy = was_busy
        if self.actuator is not None and not was_busy:
            self.actuator.raise_interrupt()

    def _ask(self, question: Callable[..., Any], *arguments: Any) -> Any:
        """The policy's answer, or None if it has failed, which it does alike on all ranks."""
        return self._attempt(Task.POLICY, question, *arguments)

    @property
    def _ranks(self) -> Ranks:
        return self.monitor.meter.ranks

    def _parameters(self) -> list[Tensor]:
        return [param for optimizer in self.state.optimizers for param in parameters_of(optimizer)]


def _stand_in_loss(params: list[Tensor], backward: bool) -> Tensor:
    """To the loop, the scaler and the guard alike, this makes a bad batch like any other."""
    with torch.enable_grad():
        sums = [param.sum().real.float() for param in params if param.requires_grad]
        loss = torch.stack([part.to(sums[0].device) for part in sums]).sum() * math.nan
        if backward:
            loss.backward()
    return loss
