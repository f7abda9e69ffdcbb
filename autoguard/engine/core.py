"""One guard for one or more optimizers. An integration needs nothing but this class."""

import atexit
import math
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.comparison import Recompute, mark_streams
from autoguard.act.rates import scheduled_rates
from autoguard.act.salvage import SaveCheckpoint
from autoguard.act.scale import Scaling
from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.diagnose import ids
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.hooks import Hook
from autoguard.engine import (
    between_steps,
    checkpoint,
    ending,
    fast_path,
    forward_errors,
    saved_rates,
    slow_path,
    snapshots,
    support,
)
from autoguard.engine.boundary import UsersUpdate, is_device_assert
from autoguard.engine.run import Run
from autoguard.measure import gradients
from autoguard.measure.ranks import Ranks
from autoguard.measure.shards import is_capturing
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision
from autoguard.record.writer import LogWriter

NOT_FINITE = "a save holds weights that are not finite", "call ensure_finite() on every rank first"


class Engine:
    """An integration calls `attach` once. For each micro-batch it calls `forward`, if it makes that
    call itself, and `observe`; then `clip` or `before_clipping` if the user clips; then
    `take_step`. It calls `ensure_finite` before a save, and ends with `settle` and `finish`.
    """

    def __init__(
        self,
        config: GuardConfig,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
        process_group: Any = None,
    ) -> None:
        self.__setstate__({"_run": Run(config, Recorder(log_path, on_decision), process_group)})

    def __getstate__(self) -> dict[str, Any]:
        fast_path.catch_up(self._run)
        return {"_run": self._run}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._run: Run = stored["_run"]
        self._process, self._has_evaluated = os.getpid(), False
        _living.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # An argument, since at exit this module's names may be gone.
        if hasattr(self, "_process") and not is_finalizing():
            self.abandon()

    def abandon(self, error: BaseException | None = None) -> None:
        """For a run that nobody has ended. It writes the summary, and leaves the model alone."""
        if self._process == os.getpid():  # and not a forked loader worker
            if (writer := self._run.recorder.writer) is not None:
                writer.close()  # the collector may have closed its file; a write opens it again
            ending.finish(self._run, "finished", error)

    # The step.

    def take_step(self, index: int, update: Callable[[], Any], scaling: Scaling) -> None:
        """Judges the step, and calls `update` if it may go ahead. Collective.

        Once begun, the step runs to its end. A signal waits for that, and so does an exception
        from `update`, so that the policy's books always match the tensors. Call it from a
        function that `torch.compile` leaves alone.

        Raises:
            TrainingDiverged: On every rank.
        """
        run = self._run
        if is_capturing():
            support.refuse(support.CAPTURED)
        if run.busy and run.replaying:
            return
        if not run.state.optimizers[index].state and _is_dry_run(run.state.optimizers[index]):
            update()
            return
        if run.replicated:
            support.check_even(run.replicated)
        users_update, step = UsersUpdate(update), run.step
        with run:
            try:
                in_doubt = False
                if not fast_path.try_step(run, users_update, scaling):
                    in_doubt = slow_path.step(run, index, users_update, scaling)
                    self._watch_saves()
                # No non-finite weight outlives its step. On the host, a look costs no wait.
                is_free = run.weights.is_on_host and run.meter.ranks.size == 1
                if in_doubt or (is_free and not run.weights.look_finite()):
                    between_steps.check_update(run, index)
            except Exception as error:
                if is_device_assert(error):  # a GPU reports it late, often at this step's read
                    forward_errors.explain_lost_device(run, error)
                if users_update.has_failed or not self.alone or not run.boundary.takes(error):
                    raise
                if run.step == step and not users_update.was_called:
                    slow_path.step_unjudged(run, index, update)

    def update_has_begun(self, seen_here: bool) -> bool:
        """Collective, inside `update`: whether any rank's weights have moved, or `seen_here`."""
        with self._run.boundary:
            seen_here = seen_here or self._run.weights.has_begun_update()
        return any(self._run.ranks.gather(seen_here))

    # Setting up.

    def attach(self, optimizer: Optimizer, model: nn.Module | None) -> int:
        """Returns the optimizer's index."""
        run = self._run
        support.check_supported(optimizer, model)
        fast_path.catch_up(run)
        run.bounds = None
        is_new = model is not None and model not in run.state.models
        with run.boundary:
            run.state.add(optimizer, model)
            if is_new:
                self.check_ids(model)
        run.watch()
        return len(run.state.optimizers) - 1

    def register_state(self, name: str, extra: Stateful) -> None:
        self._run.state.register(name, extra)
        if self._run.store is not None:
            self._run.store.backfill()

    def use_scaler(self, scaler: Any) -> None:
        self._run.scale.scaler = scaler

    def use_wrapper(self, inner: Optimizer, wrapper: Optimizer) -> None:
        """It is the wrapper that the scaler is given."""
        self._run.scale.wrappers[id(inner)] = id(wrapper)

    def save_stops_with(self, save: SaveCheckpoint, folder: Path | None = None) -> None:
        """The framework's way to write a stop's checkpoint, and a place other than the log's."""
        self._run.save_checkpoint, self._run.folder = save, folder

    def log_to(self, path: str | None) -> None:
        self._run.recorder.writer = None if path is None else LogWriter(path)

    def journal_to(self, write: Callable[[list[str]], Any]) -> None:
        """Until `release`, the first rank calls it with the recent decisions at each new one."""
        self._run.recorder.journal_to = write

    def join_launch(self, launch: str) -> None:
        """Names the `autoguard run` that this is a part of, which prints its own first line."""
        self._run.recorder.launch = launch

    def check_ids(self, model: nn.Module | None) -> None:
        """Of its embedding tables, in the coming forward passes. None ends that."""
        self._run.ids.remove() if model is None else self._run.ids.watch(model, self._on_bad_ids)

    def new_optimizers(self) -> None:
        """What was learnt of the last run's loss and rates does not hold for another's."""
        self._run.policy = Policy(self._run.config)

    def release(self) -> None:
        """Lets go of the models, the optimizers and the snapshots."""
        fast_path.catch_up(self._run)
        ending.let_go_of_model(self._run)
        self._run.take_up(TrainingState())
        self._run.recorder.journal_to, self._has_evaluated = None, False

    # What can be read.

    @property
    def step(self) -> int:
        return self._run.step

    @property
    def decisions(self) -> Sequence[Decision]:
        """Call `catch_up` first, for a warning that the last few healthy steps may have given."""
        return self._run.recorder.decisions

    def catch_up(self) -> None:
        fast_path.catch_up(self._run)

    @property
    def risk(self) -> float:
        self.catch_up()
        return self._run.policy.run.risk

    @property
    def log_path(self) -> os.PathLike[str] | None:
        return None if self._run.recorder.writer is None else self._run.recorder.writer.path

    @property
    def cut(self) -> float | None:
        """The share of the scheduled rate that is in use, while a cut is in force."""
        return self._run.policy.cut

    @property
    def replaying(self) -> bool:
        return self._run.replaying

    @property
    def lending(self) -> bool:
        """The state is a snapshot's until `trusted_state` ends, so a view of it will not last."""
        return self._run.lent is not None

    @property
    def alone(self) -> bool:
        """Whether this is the only rank, so that nothing is collective."""
        return self._run.ranks.size == 1

    @property
    def has_loss(self) -> bool:
        return bool(self._run.meter.losses)

    @property
    def has_gradients(self) -> bool:
        """False if there is known to have been no backward pass since the last step."""
        return bool(self._run.backward.passes) or self._run.backward.is_resting

    @property
    def scaler(self) -> Any:
        return self._run.scale.scaler

    def is_scaled(self, optimizer: Optimizer) -> bool:
        """Whether its gradients carry the loss scale now, between backward and the step."""
        return self._run.scale.carried_by(optimizer) is not None

    def scaling(self, optimizer: Optimizer, through_scaler: bool = False) -> Scaling:
        """For `take_step`. `through_scaler` says that every step comes by way of any scaler."""
        return self._run.scale.hand_over(optimizer, through_scaler)

    def was_clipped(self, index: int) -> bool:
        return index in self._run.meter.early_norms

    def metrics(self) -> Mapping[str, float]:
        """The last step's, for a trainer's loggers."""
        self.catch_up()
        recorder = self._run.recorder
        if recorder.latest is None:
            return {}
        _, _, norm, risk, rate, clip = recorder.latest
        values = {"risk": risk, "grad_norm": norm, "lr": rate, "clip_norm": clip}
        values["skipped_steps"] = recorder.tally.skipped
        values["rollbacks"] = recorder.tally.actions.get("rollback", 0)
        return {f"autoguard/{k}": float(v) for k, v in values.items() if v is not None}

    def progress_bar(self) -> Mapping[str, float] | None:
        """The risk, and the clip or the cut if one is in force. None if they are as they were."""
        if self._run.fast_steps:
            return None
        _, _, _, risk, _, clip = self._run.recorder.latest or (None,) * 6
        values = {"risk": risk, "clip_norm": clip, "lr_cut": self.cut}
        return {f"autoguard/{k}": v for k, v in values.items() if v is not None}

    def warn_once(self, topic: str, message: str) -> None:
        self._run.recorder.warn_once(topic, message)

    # Before a step.

    def begin_batch(self, batch: Any, epoch: int, index: int | None, remaining: float) -> None:
        """Where the framework gives them, they are named in decisions and in a diagnosis."""
        run = self._run
        run.place, run.remaining = {"epoch": epoch, "batch": index}, remaining
        with run.boundary:
            run.inspector.note_batch(batch)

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
        if again is not None and self._run.policy.may_probe:
            again.rewind = self.mark_streams()
        try:
            result = compute()
        except Exception as error:
            if (loss := self.stand_in(error, again, only_one, again is not None)) is None:
                raise
            if backward:
                loss.backward()
            return loss
        if again is not None:
            self._run.window.add_recompute(again, only_one)
        return result

    def mark_streams(self) -> Callable[[], Any]:
        return mark_streams(self._run.state)

    def stand_in(
        self,
        error: Exception,
        again: Recompute | None = None,
        only_one: bool = False,
        may_cut_off: bool = True,
    ) -> Tensor | None:
        """A NaN loss, which makes a bad step of a numerical error. None if the error must rise."""
        run = self._run
        if not forward_errors.is_bad_step(run, error, again, may_cut_off):
            return None
        if again is not None:
            run.window.add_recompute(again, only_one)
        run.window.error = run.window.error or error
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        return forward_errors.stand_in_loss(run.state.optimized())

    def observe(self, loss: Any, again: Recompute | None = None, last: bool = False) -> None:
        """One micro-batch's loss, free of any loss scale. The step's is their mean.

        `last` says that `take_step` follows at once, which saves a copy.
        """
        run = self._run
        if run.busy and run.replaying:
            return
        if loss is not None:
            run.window.add_loss(loss, last)
        if again is not None:
            run.window.add_recompute(again)

    def note_earlier_passes(self, count: int) -> None:
        """The backward passes of the coming step that were made before `attach`."""
        self._run.backward.passes = max(self._run.backward.passes, count)

    def gradients_cleared(self, index: int) -> None:
        run = self._run
        if not run.busy:
            run.meter.early_norms.pop(index, None)
            run.window.gradients_cleared()

    def before_clipping(self, index: int, final: bool) -> None:
        """Measures the norm now. Unless `final`, the step measures again, and the larger counts."""
        run = self._run
        run.join_ranks()
        # Manual optimization clips before the step's hook, so the first norm is the true one.
        if not final and index in run.meter.early_norms:
            return
        optimizer = run.state.optimizers[index]
        params, scale = gradients.parameters_of(optimizer), run.scale.carried_by(optimizer)
        with run.boundary:
            run.inspector.before_clipping(params)
            if (norm := run.meter.own_norm(params)) is not None:
                run.meter.note_early(index, gradients.without_scale(norm, scale), final)

    def clip(self, index: int, max_norm: float, in_models_order: bool = False) -> Tensor:
        """`clip_grad_norm_` over the optimizer's parameters, bit for bit, keeping the norm."""
        run = self._run
        if run.replaying:
            return torch.zeros(())
        run.join_ranks()
        params = gradients.parameters_of(run.state.optimizers[index])
        # The order of the terms shows in the last bits of the norm.
        params = run.state.in_models_order(params) if in_models_order else params
        with run.boundary:
            run.inspector.before_clipping(params)
        return run.meter.clip(index, params, max_norm)

    # Between steps. All of these are collective, unless they say otherwise.

    def ensure_finite(self) -> bool:
        return not self._run.busy and between_steps.ensure_finite(self._run)

    def before_evaluation(self) -> None:
        """The first may need more of the device's memory than the training has shown."""
        run = self._run
        self.ensure_finite()
        if run.store is not None and not self._has_evaluated:
            self._has_evaluated = True
            with run.boundary:
                run.store.free_buffer()

    @contextmanager
    def trusted_state(self) -> Iterator[None]:
        """Inside, the state is finite and the best that is known. The run is not changed."""
        run, lent = self._run, False
        self.ensure_finite()
        if not (run.busy or self.lending):
            with run, run.collective_boundary:
                lent = snapshots.lend_best(run)
        try:
            yield
        finally:
            if lent:
                with run:
                    snapshots.make_whole(run)

    def expect_change(self, reason: str) -> None:
        if not isinstance(reason, str):
            raise TypeError(f"say in words what is about to change; got {reason!r}")
        if not self.replaying:
            self.ensure_finite()
            between_steps.ask(self._run, Policy.expect_change, reason)

    def lift_cut(self) -> None:
        between_steps.ask(self._run, Policy.lift_cut)

    def expect_no_close(self, remaining: float) -> None:
        """Nobody will end the run. `remaining` is the least count of steps left, or infinity."""
        self._run.may_end_unseen, self._run.remaining = True, remaining if self.alone else math.inf

    def give_up_trial(self) -> None:
        """Not collective. If nobody will end the run, what is saved or left must be the best."""
        run, trial = self._run, self._run.policy.phases.trial
        if run.may_end_unseen and trial and not trial.ahead and not run.busy and self.alone:
            between_steps.ask(run, Policy.give_up_trial, snapshots.is_touched(run))

    def note_other_loss(self) -> None:
        """A model with another guard takes turns with this one, as in a GAN."""
        self._run.policy.run.last_turns[-1] = self._run.step

    def settle(self) -> None:
        """At the end of a run: rolls back what is not finite, or is proven to be damaged."""
        run = self._run
        if run.first_step is None or run.busy:
            return
        try:
            with run, run.collective_boundary:
                between_steps.bring_up_to_date(run)
                between_steps.ensure_finite(run)
                between_steps.ask(run, Policy.finish, snapshots.is_touched(run))
            run.ranks.let_collectives_finish()
        except RuntimeError as error:
            # This is often called in a `finally`, and must not bury the error that came first.
            if not is_device_assert(error):
                raise
            self.warn_once("the device is lost", forward_errors.LOST_DEVICE)
            self.finish("interrupted")

    def finish(self, outcome: str = "finished") -> None:
        """Not collective. An exception that is on its way up counts as what has ended the run."""
        error = sys.exc_info()[1]
        ending.finish(self._run, outcome, None if isinstance(error, StopIteration) else error)

    def note_exit(self) -> None:
        """As the program exits. If that went badly, a run that seemed to have finished has not."""
        outcome, ended_by = ending.how_it_ended("finished", _uncaught_error())
        if ended_by:
            self._run.recorder.amend_summary({"outcome": outcome, "ended_by": ended_by})

    # Checkpoints.

    def state_dict(self, with_snapshot: bool = True) -> dict[str, Any]:
        """Not collective. In an incident it carries the best snapshot."""
        return checkpoint.dump(self._run, with_snapshot)

    def saving(self) -> AbstractContextManager[None]:
        """Not collective. Save the optimizers, and `state_dict`, inside it."""
        return saved_rates.in_use(self._run)

    def state_dict_beside(self, saved_groups: list[dict[str, Any]]) -> dict[str, Any]:
        """For optimizers that were saved outside `saving`. It corrects their groups, in place."""
        rates = saved_rates.lower(self._run, saved_groups)
        return checkpoint.dump(self._run, True, rates)

    def after_load(self, index: int) -> None:
        """Once this optimizer, and the guard, have loaded what a checkpoint has for them."""
        saved_rates.restore_scheduled(self._run, index)

    def before_lone_save(self) -> None:
        """Not collective. Of several ranks often only one saves, and it cannot roll back alone."""
        if self.alone:
            self.ensure_finite()
            self.give_up_trial()
            return
        with self._run.boundary:
            if self._run.inspector.audit.find("stored_state"):
                self.warn_once(*NOT_FINITE)

    def load_state_dict(self, stored: dict[str, Any] | None) -> None:
        """The weights may have been replaced too, so the snapshots are dropped in any case."""
        run = self._run
        self.catch_up()
        if stored is not None:
            saved, policy, tally = checkpoint.load(stored, run.config)
            if (saved.step, tally) != (run.step, run.recorder.tally):  # accelerate loads its save
                ending.write_summary(run, "interrupted", {})
                run.recorder.resume(tally)
                run.recorder.thinner.load_state_dict(saved.thinner)
            run.step, run.policy, run.scale.usable = saved.step, policy, saved.usable_scale
            run.resumed, run.loaded_rates = True, saved.rates
        run.first_step = run.bounds = run.store = run.comparison = None
        run.carried = stored.get("snapshot") if stored else None
        with run.boundary:
            run.state.buffers.save()
        run.watch()

    # Hooks on the model.

    def _watch_saves(self) -> None:
        """After the first step. Most runs need no hook on the model's `state_dict`."""
        run = self._run
        if run.age != 1 or run.store is None:
            return
        run.save_hooks.close()
        if run.may_end_unseen or self._update_may_fail() or not self.alone:
            for model in run.state.models:
                if not isinstance(model, torch.jit.ScriptModule):
                    hook = Hook(self._before_model_is_saved)
                    run.save_hooks.enter_context(hook.add(model.register_state_dict_pre_hook))

    def _before_model_is_saved(self, *_: Any) -> None:
        weights = self._run.weights
        if self._run.busy:
            return
        if self._update_may_fail() or (weights.is_on_host and not weights.look_finite()):
            self.before_lone_save()
        else:
            self.give_up_trial()

    def _update_may_fail(self) -> bool:
        """Torch's own optimizers make finite weights of a usual gradient, except in fp16."""
        state = self._run.state
        return state.has_custom_optimizer or any(w.dtype is torch.float16 for w in state.weights)

    def _on_bad_ids(self, fault: Fault) -> bool:
        """Returns whether the ids are to be clamped, so that this rank reaches the step."""
        run = self._run
        if run.replaying:
            return False
        if (ranks := Ranks(run.process_group)).size > 1:
            run.ids.fault = fault  # raising here would leave the other ranks waiting
            return run.config.mode != "observe"
        if run.first_step is None:
            run.recorder.start(run.step, ranks, run.config)
        else:
            between_steps.bring_up_to_date(run)
            snapshots.take_in_edits(run)
        ending.halt(run, fault, ids.SITUATION)
        return False


def _is_dry_run(optimizer: Optimizer) -> bool:
    """Distributed checkpointing steps once to make the state, perhaps on this rank alone."""
    if any(rate for rate in scheduled_rates(optimizer) if not isinstance(rate, Tensor)):
        return False
    return any(frame.f_code.co_name == upstream.MAKES_STATE for frame in upstream.callers())


# Not `weakref.finalize`, which would keep the snapshots alive if the model refers to its guard.
_living: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _abandon_all() -> None:
    for engine in list(_living):
        engine.abandon(_uncaught_error())


def _uncaught_error() -> BaseException | None:
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
