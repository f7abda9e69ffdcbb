"""Owns the parts of one guard, and carries out whatever comes with no step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import asdict, replace
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from autoguard.act.scale import ScaleKeeper
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.plan import Plan
from autoguard.decide.policy import Policy
from autoguard.diagnose import ids
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import explain
from autoguard.diagnose.origin import agree
from autoguard.engine import checkpoint, startup, stopping
from autoguard.engine.actuator import Actuator
from autoguard.engine.monitor import Monitor
from autoguard.engine.resilience import DeferredSignals, OptionalWork, Task
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks
from autoguard.predict.observation import Observation
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision

BAD_IDS = "an embedding was given an id outside its table"


class Controller:
    """Starts a run, acts between its steps, and ends it.

    Attributes:
        step: Attempts so far.
        first_step: The one at which this run or resume began. None before it, and after the end.
        process_group: The ranks that train the model; None for all.
        save_checkpoint: The framework's way to write the checkpoint of a stop, if it has one.
    """

    def __init__(self, config: GuardConfig, recorder: Recorder, process_group: Any) -> None:
        self.config = config
        self.step = 0
        self.policy = Policy(config)
        self.recorder = recorder
        self.scale = ScaleKeeper()
        self.process_group = process_group
        # Made before the first step, they wait for it: a trainer loads its checkpoint after them.
        self._requests: list[tuple[Any, ...]] = []
        self.take_up(TrainingState())

    def take_up(self, state: TrainingState) -> None:
        self.state = state
        self.save_checkpoint: stopping.SaveCheckpoint | None = None
        self.optional = OptionalWork()
        self.attempt = self.optional.attempt
        self.monitor = Monitor(state, self.config, self.scale, self.optional)
        self.actuator: Actuator | None = None  # None until the first step, and when observing
        self.first_step: int | None = None
        self.busy = False  # so a hook that fires now is the guard's own doing
        self.ids = ids.IdCheck(self._on_bad_ids)
        self.bad_ids: Fault | None = None
        self.place: dict[str, Any] = {}  # the epoch and the batch, where they are given
        self.expects_change = False

    # The start.

    def join_ranks(self) -> None:
        """The process group may be made after the optimizer, so it is looked up late."""
        if self.first_step is None:
            device = next((param.device for param in self.parameters()), None)
            self.monitor.join(Ranks(self.process_group, device=device))
            self.recorder.leads = self.ranks.rank == 0

    def start(self) -> None:
        self.join_ranks()
        state, ranks, mode, attempt = self.state, self.ranks, self.config.mode, self.attempt
        audit = self.monitor.inspector.audit
        startup.check_running(state, ranks)
        self.first_step = self.step
        self.recorder.start(self.step, ranks, self.config)
        # If weights were loaded after the buffers were copied, that copy is out of date.
        self.take_in_changes(new_buffers=self.monitor.weights_written)
        for notice in attempt(Task.AUDIT, lambda: [*startup.check_settings(state, audit)]) or ():
            self.notice(*notice)
        if fault := agree(attempt(Task.AUDIT, audit.find_at_start), ranks):
            self.halt(fault, "the state was bad before the first step")
        impossible = attempt(Task.AUDIT, audit.impossible_moments) or []
        for notice in startup.check_moments(state, impossible, ranks, reset=mode == "protect"):
            self.notice(*notice)
        key = self.ask(self.policy.begin, self.step, len(state.optimizers))
        if mode != "observe":
            parts = self.monitor, self.scale, self.optional
            self.actuator = Actuator(state, self.config, *parts, self.recorder.warn_once)
            self.actuator.comparison.watchers.append(self.ids)
            if self.config.recompute and (message := startup.recompiles_to_compare(state)):
                self.recorder.warn_once("torch.compile", message)
            if key is not None:
                self.actuator.move_snapshots(Plan(snapshot=key), self.policy.history)
                attempt(Task.SNAPSHOTS, self.actuator.store.finish)
        while self._requests:
            self.between_steps(*self._requests.pop(0))

    def take_in_changes(self, new_buffers: bool) -> None:
        """With `new_buffers` those count as the user's, and no skip puts the old ones back."""
        self.expects_change = False
        self.attempt(Task.SNAPSHOTS, self.state.scan)
        if self.actuator is not None:
            self.attempt(Task.SNAPSHOTS, self.actuator.store.backfill)
        self.attempt(Task.EDITS, self.monitor.edits.scan)
        if new_buffers:
            self.attempt(Task.BUFFERS, self.state.buffers.restore, True)
            self.attempt(Task.BUFFERS, self.state.buffers.save)

    # Between steps.

    def ensure_finite(self) -> bool:
        """Rolls back now if the state is non-finite. Returns whether it did."""
        if self.actuator is None or self.busy or self.actuator.lent is not None:
            return False
        with self.at_work():
            self.attempt(Task.SNAPSHOTS, self.actuator.store.finish)
            self.attempt(Task.BUFFERS, self.state.buffers.restore, True)
            if (fault := self.monitor.find_bad_state("stored_state")) is None:
                return False
            self.share_setbacks()
            seen = Observation(self.step, None, None, origin=fault.cause, corrupt=True)
            self.carry_out(self.ask(self.policy.decide, seen), fault)
            self.attempt(Task.EDITS, self.monitor.edits.mark)
        return True

    def between_steps(self, question: Callable[..., Plan], *arguments: Any) -> None:
        if self.replaying:
            return
        if self.first_step is None:
            self._requests.append((question, *arguments))
            return
        with self.at_work():
            if self.actuator is not None:
                self.actuator.lend(None)
            plan = self.ask(question, self.policy, self.step, *arguments)
            if plan and plan.restore and self.has_new_edit():
                plan.restore = None  # it would undo what the user has just done
                plan.decisions = [d for d in plan.decisions if "rollback" not in d.action]
            self.carry_out(plan)

    def has_new_edit(self) -> bool:
        """Collective. Weights that the user has just loaded are the ones that they mean."""
        written = any(self.ranks.gather(self.monitor.weights_written))
        return written and not self.policy.edits_are_routine

    def carry_out(self, plan: Plan | None, fault: Fault | None = None) -> None:
        """For a plan that comes with no step."""
        if plan is not None:
            if self.actuator is not None:
                self.actuator.move_snapshots(plan, self.policy.history)
            self.publish(plan)
            if plan.stop is not None:
                self.stop(plan, fault)

    # Setbacks and the end.

    def _on_bad_ids(self, fault: Fault) -> bool:
        if self.replaying:
            return False
        if Ranks(self.process_group).size > 1 and self.config.mode != "observe":
            self.bad_ids = fault  # raising here would leave the other ranks waiting
            return True
        if self.first_step is None:
            self.recorder.start(self.step, Ranks(self.process_group), self.config)
        self.halt(fault, BAD_IDS)
        return False

    def share_setbacks(self) -> None:
        """Collective. What one rank has lost or given up is of no use to the others."""
        history, store = self.policy.history, self.actuator and self.actuator.store
        views = self.ranks.gather((store.lost if store else set(), self.optional.failures))
        for message in self.optional.agree([failures for _, failures in views]):
            if Task.RECORDS in self.optional.given_up:
                self.recorder.warn_once("internal error", message)
            self.notice("internal_error", message)
        lost = set().union(*(own for own, _ in views))
        if self.optional.is_hopeless(Task.SNAPSHOTS):
            history.lose(history.keys())
        elif lost:
            self.notice("snapshot_memory", history.lose(lost))
        else:
            return
        if self.actuator is not None:
            self.actuator.forget_all_but(history.keys())

    def halt(self, fault: Fault, situation: str) -> None:
        """Stops for a fault that no remedy can touch."""
        if self.config.mode == "observe":
            self.notice(fault.cause, explain(fault, situation, []).seen)
            return
        self.attempt(Task.DIAGNOSIS, self.monitor.inspector.keep_batch)
        self.carry_out(self.policy.halt(self.step, fault.cause, situation), fault)

    def stop(self, plan: Plan, found: Fault | None) -> NoReturn:
        """Collective. The weights are already restored. `found` is the cause, if it is certain."""
        stop, decision, error = plan.stop, plan.decisions[-1], self.monitor.window.error
        assert stop is not None
        self.actuator = None  # so that saving the checkpoint sets off no second rollback
        try:
            fault = stopping.fault_behind(
                stop, found, self.monitor.inspector, self.recorder.decisions, self.step
            )
            diagnosis = stopping.diagnose(stop, fault, error, self.scale.pushed_down)
            evidence = {**decision.evidence, "diagnosis": asdict(diagnosis)}
            rank = fault.details.get("rank", decision.rank)
            self._log(replace(decision, evidence=evidence, rank=rank))
            files: stopping.Files = None, None
            if fault.cause != "initial_state":
                salvage = self.salvage(decision.step, fault.details.get("rank", 0))
                files = salvage.write(self.save_checkpoint)
            raise stopping.error_for(diagnosis, decision.step, stop.restored_step, files) from error
        finally:
            self.finish("stopped")

    def salvage(self, step: int, rank_with_batch: int | None) -> stopping.Salvage:
        writer, ranks = self.recorder.writer, self.ranks
        mine = rank_with_batch in (None, ranks.rank)
        batch = self.monitor.inspector.offending_batch if mine else None
        folder = None if writer is None else writer.path.parent
        parts = self.state, ranks, self.state_dict, self.scale.scaler
        return stopping.Salvage(folder, step, *parts, batch)

    def finish(self, outcome: str = "finished") -> None:
        """Writes the summary and removes the hooks. Not collective. A later step starts anew."""
        if self.ranks.size == 1 and self.first_step is not None and self.optional.failures:
            self.share_setbacks()
        self.monitor.inspector.close()
        self.ids.remove()
        self.recorder.finish(self.step, outcome)
        self.first_step = self.actuator = None

    # Checkpoints and copies.

    def state_dict(self) -> dict[str, Any]:
        """As of the state that `trusted_state` gives."""
        policy = self.ask(self.policy.export)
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
        self.first_step = self.actuator = None
        self.attempt(Task.BUFFERS, self.state.buffers.save)
        self.attempt(Task.EDITS, self.monitor.edits.scan)

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like a resume: it knows what the guard has learnt, and has no snapshots."""
        kept = ("config", "step", "policy", "recorder", "scale", "state", "_requests")
        # The default group cannot be copied, and is found again without being named.
        group = None if self.process_group is dist.group.WORLD else self.process_group
        return {**{name: getattr(self, name) for name in kept}, "process_group": group}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self.take_up(self.state)

    # Logging.

    def notice(self, reason: str, message: str) -> None:
        """A warning about the set-up, which is no incident. Every rank must give the same."""
        self.log_here("warn", reason, message, {"notice": True})

    def publish(self, plan: Plan) -> None:
        """All but a stop, which waits for its diagnosis."""
        for decision in plan.decisions[:-1] if plan.stop else plan.decisions:
            self._log(decision)
        while self.scale.changes:
            before, after, reason, why = self.scale.changes.pop(0)
            message = f"set the loss scale from {before:g} to {after:g}: {why}"
            evidence = {"scale_before": before, "scale_after": after}
            self.log_here("rescale", reason, message, evidence)

    def log_here(self, action: str, reason: str, message: str, evidence: dict[str, Any]) -> None:
        fields: dict[str, Any] = {"action": action, "reason": reason, "message": message}
        self._log(Decision(step=self.step, evidence=evidence, **fields))

    def _log(self, decision: Decision) -> None:
        self.attempt(Task.RECORDS, self.recorder.decide, replace(decision, **self.place))

    # What the rest share.

    def at_work(self) -> AbstractContextManager[None]:
        """Nothing interrupts what is inside: a signal or a Ctrl-C comes out at its end."""
        return _AtWork(self)

    def ask(self, question: Callable[..., Any], *arguments: Any) -> Any:
        """The policy's answer, or None if it has failed, which it does alike on all ranks."""
        return self.attempt(Task.POLICY, question, *arguments)

    @property
    def replaying(self) -> bool:
        """The user's code is being run again, and what it tells the guard is to be ignored."""
        return self.actuator is not None and self.actuator.comparison.running

    @property
    def ranks(self) -> Ranks:
        return self.monitor.meter.ranks

    def parameters(self) -> list[Tensor]:
        return [param for optimizer in self.state.optimizers for param in parameters_of(optimizer)]


class _AtWork:
    """Not a generator, whose set-up would cost a small model's step more than this does."""

    def __init__(self, control: Controller) -> None:
        self._control, self._signals, self._was_busy = control, DeferredSignals(), control.busy

    def __enter__(self) -> None:
        self._signals.hold()
        self._control.busy = True

    def __exit__(self, kind: Any, *_: Any) -> None:
        control = self._control
        control.busy = self._was_busy
        self._signals.release()
        if kind is None and control.actuator is not None and not self._was_busy:
            control.actuator.raise_interrupt()
