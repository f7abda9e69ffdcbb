"""Owns the parts of one guard, and carries out whatever comes with no step."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from autoguard.act.interrupts import Held
from autoguard.act.rates import adam_settings
from autoguard.act.salvage import Files, Salvage, SaveCheckpoint
from autoguard.act.scale import ScaleKeeper
from autoguard.act.snapshots import OVER_BUDGET
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.plan import Plan
from autoguard.decide.policy import Policy
from autoguard.diagnose import ids, settings, stopping
from autoguard.diagnose.audit import non_finite
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import explain, warning
from autoguard.diagnose.hooks import Hook
from autoguard.diagnose.origin import agree
from autoguard.engine import checkpoint, external_writes, startup
from autoguard.engine.actuator import Actuator
from autoguard.engine.monitor import Monitor
from autoguard.engine.resilience import OptionalWork, Task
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
        folder: For that checkpoint and for batches, if they are not to lie beside the log.
        remaining: The steps that the run has left, if a trainer says so.
        replicated: Weak references to the DDP modules.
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
        self.carried: dict[str, Any] | None = None  # a checkpoint's snapshot, until the first step
        self._resumed = False
        self.take_up(TrainingState())

    def take_up(self, state: TrainingState) -> None:
        self.state = state
        self.save_checkpoint: SaveCheckpoint | None = None
        self.folder: Path | None = None
        self.remaining = math.inf
        self.replicated: list[Any] = []
        self.optional = OptionalWork()
        self.attempt = self.optional.attempt
        self.monitor = Monitor(state, self.config, self.scale, self.optional)
        self.actuator: Actuator | None = None  # None until the first step, and when observing
        self.first_step: int | None = None
        self.busy = False  # so a hook that fires now is the guard's own doing
        self.save_hooks = ExitStack()
        self.ids = ids.IdCheck(self._on_bad_ids)
        self.bad_ids: Fault | None = None
        self.place: dict[str, Any] = {}  # the epoch and the batch, where they are given
        self._told: set[str] = set()  # why snapshots have failed

    # The start.

    def join_ranks(self) -> None:
        """The process group may be made after the optimizer, so it is looked up late."""
        if self.first_step is None:
            device = next((param.device for param in self.state.optimized()), None)
            self.monitor.join(Ranks(self.process_group, device=device))
            self.recorder.leads = self.ranks.rank == 0

    def start(self) -> None:
        self.join_ranks()
        state, ranks, mode, attempt = self.state, self.ranks, self.config.mode, self.attempt
        audit = self.monitor.inspector.audit
        self.save_hooks.close()
        self.replicated = startup.check_running(state, ranks)
        self.first_step = self.step
        self.recorder.start(self.step, ranks, self.config)
        # If weights were loaded after the buffers were copied, that copy is out of date.
        sizes = attempt(Task.EDITS, self.monitor.edits.look)
        self.take_in_changes(new_buffers=bool(sizes and sizes[0]))
        for notice in attempt(Task.AUDIT, lambda: [*settings.check_settings(state, audit)]) or ():
            self.notice(*notice)
        if fault := agree(attempt(Task.AUDIT, audit.find_at_start), ranks):
            self.halt(fault, "the state was bad before the first step")
        impossible = attempt(Task.AUDIT, audit.impossible_moments) or []
        for notice in settings.check_moments(state, impossible, ranks, reset=mode == "protect"):
            self.notice(*notice)
        has_trained = self._resumed and self.policy.run.budgets.updates
        if has_trained and settings.lacks_moments(state, ranks):
            self.notice("fresh_optimizer", warning(Fault("fresh_optimizer")))
        self._resumed = False
        if mode != "observe":
            parts = self.monitor, self.scale, self.optional
            self.actuator = Actuator(state, self.config, *parts, self.recorder.warn_once)
            self.actuator.comparison.watchers.append(self.ids)
            if self.config.recompute and (message := startup.recompiles_to_compare(state)):
                self.recorder.warn_once("torch.compile", message)
            if self.config.recompute and (message := startup.cannot_repeat(state)):
                self.actuator.comparison.possible = False
                self.recorder.warn_once("cuDNN", message)
            for model in state.models if ranks.size == 1 else ():
                if not isinstance(model, torch.jit.ScriptModule):
                    self.save_hooks.enter_context(
                        Hook(self._before_save).add(model.register_state_dict_pre_hook)
                    )
            if self.actuator.store.budget:
                attempt(Task.SNAPSHOTS, state.note_first_values)
        external_writes.begin_history(self)
        while self._requests:
            self.between_steps(*self._requests.pop(0))

    def take_in_changes(self, new_buffers: bool) -> None:
        """With `new_buffers` those count as the user's, and no skip puts the old ones back."""
        self.attempt(Task.SNAPSHOTS, self.state.scan)
        if self.actuator is not None:
            self.attempt(Task.SNAPSHOTS, self.actuator.store.backfill)
        self.monitor.scan()
        self.monitor.scan_movement()
        if new_buffers:
            self.attempt(Task.BUFFERS, self.state.buffers.restore, True)
            self.attempt(Task.BUFFERS, self.state.buffers.save)

    # Between steps.

    def ensure_finite(self) -> bool:
        """Rolls back now if the state is non-finite. Returns whether it did."""
        if self.actuator is None or self.busy or self.actuator.lent is not None:
            return False
        with self.at_work():
            external_writes.catch_up(self)
            self.attempt(Task.BUFFERS, self.state.buffers.restore, True)
            if (fault := self.monitor.find_bad_state("stored_state")) is None:
                return False
            self.share_setbacks()
            external_writes.take_in_edits(self)
            seen = Observation(self.step, None, None, origin=fault.cause, corrupt=True)
            self.carry_out(self.ask(self.policy.decide, seen), fault)
        return True

    def _before_save(self, *_: Any) -> None:
        spoilt = None if self.busy else self.attempt(Task.AUDIT, non_finite, self.state.weights)
        if spoilt:
            self.ensure_finite()

    def between_steps(self, question: Callable[..., Plan], *arguments: Any) -> None:
        if self.first_step is None:
            self._requests.append((question, *arguments))
        elif not self.replaying:
            with self.at_work():
                external_writes.catch_up(self)
                external_writes.take_in_edits(self)
                self.carry_out(self.ask(question, self.policy, self.step, *arguments))

    def carry_out(self, plan: Plan | None, fault: Fault | None = None) -> None:
        """For a plan that comes with no step."""
        if plan is not None:
            external_writes.move_snapshots(self, plan, corrupt=fault is not None)
            self.publish(plan)
            if plan.stop is not None:
                self.stop(plan, fault)

    # Setbacks and the end.

    def _on_bad_ids(self, fault: Fault) -> bool:
        if self.replaying:
            return False
        if Ranks(self.process_group).size > 1:
            self.bad_ids = fault  # raising here would leave the other ranks waiting
            return self.config.mode != "observe"
        if self.first_step is None:
            self.recorder.start(self.step, Ranks(self.process_group), self.config)
        else:
            external_writes.catch_up(self)
            external_writes.take_in_edits(self)
        self.halt(fault, BAD_IDS)
        return False

    def share_setbacks(self) -> None:
        """Collective. What one rank has lost or given up is of no use to the others."""
        history, store = self.policy.history, self.actuator and self.actuator.store
        views = self.ranks.gather((store.lost if store else {}, self.optional.failures))
        for message in self.optional.agree([failures for _, failures in views]):
            if Task.RECORDS in self.optional.given_up:
                self.recorder.warn_once("internal error", message)
            self.notice("internal_error", message)
        lost = {key: cause for own, _ in views for key, cause in own.items()}
        if self.optional.is_hopeless(Task.SNAPSHOTS):
            self.policy.lose(history.keys(), for_good=True)
        elif not lost:
            return
        self.policy.lose(lost, for_good=OVER_BUDGET in lost.values())
        for cause in sorted(set(lost.values()) - self._told):
            if cause == OVER_BUDGET:
                slots = history.slots
                left = f"at most {slots} will be kept" if slots else "there will be no rollback"
                message = f"a snapshot does not fit, so {left}; snapshot_memory_gb sets the budget"
                self.notice("snapshot_memory", message)
            else:
                self._told.add(cause)
                message = f"a snapshot failed, as {cause}; another will be tried"
                self.notice("snapshot_failed", message)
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
            past = self.recorder.decisions, self.step, self.recorder.clipped
            fault = stopping.fault_behind(stop, found, self.monitor.inspector, *past)
            diagnosis = stopping.diagnose(stop, fault, error, self.scale.pushed_down)
            evidence = {**decision.evidence, "diagnosis": asdict(diagnosis)}
            rank = fault.details.get("rank", decision.rank)
            self._log(replace(decision, evidence=evidence, rank=rank))
            files: Files = None, None
            if fault.cause != "initial_state" and not self.monitor.find_bad_state("stored_state"):
                salvage = self.salvage(decision.step, fault.details.get("rank", 0))
                files = salvage.write(self.save_checkpoint)
            raise stopping.error_for(diagnosis, decision.step, stop.restored_step, files) from error
        finally:
            self.finish("stopped")

    def salvage(self, step: int, rank_with_batch: int | None) -> Salvage:
        writer, ranks = self.recorder.writer, self.ranks
        mine = rank_with_batch in (None, ranks.rank)
        batch = self.monitor.inspector.offending_batch if mine else None
        folder = self.folder or (None if writer is None else writer.path.parent)
        parts = self.state, ranks, self.state_dict, self.scale.scaler
        return Salvage(folder, step, *parts, batch)

    def finish(self, outcome: str = "finished") -> None:
        """Writes the summary and removes the hooks. Not collective. A later step starts anew."""
        if self.ranks.size == 1 and self.first_step is not None and self.optional.failures:
            self.share_setbacks()
        self.monitor.close()
        self.ids.remove()
        self.save_hooks.close()
        self.recorder.finish(self.step, outcome, self._facts())
        self.first_step = self.actuator = None

    def _facts(self) -> dict[str, Any]:
        """For the summary."""
        run, of_adam = self.policy.run, adam_settings(self.state.optimizers)
        rates = [
            {**place, **adam, "peak_lr": group.top, "cap": group.cap, "factor": group.scale}
            | {"final_lr": max(group.scheduled, 0.0) * group.scale}
            for place, adam, group in zip(
                self.state.places(), of_adam, run.lr_cap.groups, strict=False
            )
        ]
        return {"rates": rates, "several_losses": run.has_several_losses(self.step)}

    # Checkpoints and copies.

    def state_dict(self, with_snapshot: bool = False) -> dict[str, Any]:
        """Not collective."""
        lending = self.actuator is not None and self.actuator.lent is not None
        policy = self.ask(self.policy.export, lending)
        stored = checkpoint.dump(self.step, policy, self.recorder, self.scale.usable)
        carries = with_snapshot and not lending
        if carries and (packed := self.attempt(Task.SNAPSHOTS, external_writes.pack, self)):
            stored["snapshot"] = packed
        return stored

    def load_state_dict(self, stored: dict[str, Any] | None) -> None:
        """The weights may have been replaced too, so the snapshots are dropped in any case."""
        if stored is not None:
            saved, policy, tally = checkpoint.load(stored, self.config)
            # accelerate loads what it has just saved
            if stored["state"] != self.state_dict()["state"]:
                self.recorder.finish(self.step, "interrupted", self._facts())
                self.recorder.resume(tally)
                self.recorder.thinner.load_state_dict(saved.thinner)
            self.step, self.policy, self.scale.usable = saved.step, policy, saved.usable_scale
            self._resumed = True
        self.first_step = self.actuator = None
        self.carried = stored.get("snapshot") if stored else None
        self.attempt(Task.BUFFERS, self.state.buffers.save)
        self.monitor.scan()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like a resume: it knows what the guard has learnt, and has no snapshots."""
        kept = ("config", "step", "policy", "recorder", "scale", "state", "_requests", "carried")
        # The default group cannot be copied, and is found again without being named.
        group = None if self.process_group is dist.group.WORLD else self.process_group
        return {**{name: getattr(self, name) for name in kept}, "process_group": group}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _resumed=False)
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
            self.log_here("rescale", *self.scale.changes.pop(0))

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


class _AtWork(Held):
    """Not a generator, whose set-up would cost a small model's step more than this does."""

    def __init__(self, control: Controller) -> None:
        self._control, self._was_busy = control, control.busy

    def __enter__(self) -> None:
        super().__enter__()
        self._control.busy = True

    def __exit__(self, *_: Any) -> None:
        self._control.busy = self._was_busy
        super().__exit__()
