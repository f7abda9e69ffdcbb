"""One guard for one or more optimizers. An integration needs nothing but this class."""

import atexit
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard.act.comparison import Recompute, mark_streams
from autoguard.act.salvage import SaveCheckpoint
from autoguard.act.scale import Scaling
from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.engine import errors, external_writes, startup
from autoguard.engine.controller import Controller
from autoguard.engine.resilience import Task, is_device_assert
from autoguard.engine.step import Stepper
from autoguard.measure.shards import is_capturing
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision
from autoguard.record.writer import LogWriter


class Engine:
    """Measures each step, asks the policy, acts, and records.

    An integration calls `attach` once. For each micro-batch it calls `forward`, if it makes that
    call itself, and `observe`; then `clip` or `before_clipping` if the user clips; then `run`. It
    calls `ensure_finite` before a save, and ends with `settle` and `finish`.
    """

    def __init__(
        self,
        config: GuardConfig,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
        process_group: Any = None,
    ) -> None:
        self._control = Controller(config, Recorder(log_path, on_decision), process_group)
        self._stepper = Stepper(self._control)
        self.__setstate__({})

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self._process = os.getpid()
        _living.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # An argument, since at exit this module's names may be gone.
        if hasattr(self, "_process") and not is_finalizing():
            self.abandon("finished")

    def abandon(self, outcome: str) -> None:
        """For a run that nobody has ended. It writes the summary, and leaves the model alone."""
        if self._process == os.getpid():  # and not a forked loader worker
            if (writer := self._control.recorder.writer) is not None:
                writer.close()  # the collector may have closed its file; a write opens it again
            self.finish(outcome)

    # Setting up.

    def attach(self, optimizer: Optimizer, model: nn.Module | None) -> int:
        """Returns the optimizer's index."""
        control = self._control
        startup.check_supported(optimizer, model)
        if model is not None and model not in control.state.models:
            control.ids.watch(model)
        control.attempt(Task.BUFFERS, control.state.add, optimizer, model)
        if optimizer not in control.state.optimizers:
            control.state.add(optimizer, None)
        control.monitor.scan()
        return len(control.state.optimizers) - 1

    def register_state(self, name: str, extra: Stateful) -> None:
        control = self._control
        control.state.register(name, extra)
        if control.actuator is not None:
            control.actuator.store.backfill()

    def use_scaler(self, scaler: Any) -> None:
        self._control.scale.scaler = scaler

    def use_wrapper(self, inner: Optimizer, wrapper: Optimizer) -> None:
        """It is the wrapper that the scaler is given."""
        self._control.scale.wrappers[id(inner)] = id(wrapper)

    def save_stops_with(self, save: SaveCheckpoint, folder: Path | None = None) -> None:
        """The framework's way to write a stop's checkpoint, and a place other than the log's."""
        self._control.save_checkpoint, self._control.folder = save, folder

    def log_to(self, path: str | None) -> None:
        self._control.recorder.writer = None if path is None else LogWriter(path)

    def journal_to(self, write: Callable[[list[str]], Any]) -> None:
        """Until `release`, the first rank calls it with the recent decisions at each new one."""
        self._control.recorder.journal_to = write

    def check_ids(self, model: nn.Module | None) -> None:
        """For forward passes that come before training. None ends it."""
        self._control.ids.remove() if model is None else self._control.ids.watch(model)

    def new_optimizers(self) -> None:
        """What was learnt of the last run's loss and rates does not hold for another's."""
        self._control.policy = Policy(self._control.config)

    def release(self) -> None:
        """Lets go of the models, the optimizers and the snapshots."""
        self._control.monitor.close()
        self._control.save_hooks.close()
        self._control.take_up(TrainingState())
        self._control.recorder.journal_to = None
        self._stepper = Stepper(self._control)

    # What can be read.

    @property
    def step(self) -> int:
        return self._control.step

    @property
    def decisions(self) -> Sequence[Decision]:
        return self._control.recorder.decisions

    @property
    def risk(self) -> float:
        return self._control.policy.run.risk

    @property
    def log_path(self) -> os.PathLike[str] | None:
        return None if self._control.recorder.writer is None else self._control.recorder.writer.path

    @property
    def cut(self) -> float | None:
        """The share of the scheduled rate that is in use, while a cut is in force."""
        return self._control.policy.cut

    @property
    def replaying(self) -> bool:
        return self._control.replaying

    @property
    def lending(self) -> bool:
        """The state is a snapshot's until `trusted_state` ends, so a view of it will not last."""
        return self._control.actuator is not None and self._control.actuator.lent is not None

    @property
    def alone(self) -> bool:
        """Whether this is the only rank, so that nothing is collective."""
        return self._control.ranks.size == 1

    @property
    def has_loss(self) -> bool:
        return bool(self._control.monitor.meter.losses)

    @property
    def has_gradients(self) -> bool:
        """Whether there has been a backward pass since the last step."""
        return bool(self._control.monitor.backward.passes)

    @property
    def scaler(self) -> Any:
        return self._control.scale.scaler

    def is_scaled(self, optimizer: Optimizer) -> bool:
        """Whether its gradients carry the loss scale now, between backward and the step."""
        return self._control.scale.carried_by(optimizer) is not None

    def scaling(self, optimizer: Optimizer, through_scaler: bool = False) -> Scaling:
        """For `run`. `through_scaler` says that every step comes by way of the scaler, if any."""
        return self._control.scale.hand_over(optimizer, through_scaler)

    def was_clipped(self, index: int) -> bool:
        return index in self._control.monitor.meter.early_norms

    def metrics(self) -> Mapping[str, float]:
        """The last step's, for a trainer's loggers."""
        control = self._control
        if control.recorder.latest is None:
            return {}
        _, _, norm, risk, rate, clip = control.recorder.latest
        values = {"risk": risk, "grad_norm": norm, "lr": rate, "clip_norm": clip}
        values["skipped_steps"] = control.recorder.tally.skipped
        values["rollbacks"] = control.recorder.tally.actions.get("rollback", 0)
        return {f"autoguard/{k}": float(v) for k, v in values.items() if v is not None}

    def progress_bar(self) -> Mapping[str, float]:
        """The last step's risk, and whichever of the clip and the cut is in force."""
        _, _, _, risk, _, clip = self._control.recorder.latest or (None,) * 6
        values = {"risk": risk, "clip_norm": clip, "lr_cut": self.cut}
        return {f"autoguard/{k}": v for k, v in values.items() if v is not None}

    def warn_once(self, topic: str, message: str) -> None:
        self._control.recorder.warn_once(topic, message)

    # Before a step.

    def begin_batch(self, batch: Any, epoch: int, index: int | None, remaining: float) -> None:
        """Where the framework gives them, they are named in decisions and in a diagnosis."""
        self._control.place = {"epoch": epoch, "batch": index}
        self._control.remaining = remaining
        self._control.monitor.note_batch(batch)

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
        if again is not None and self._control.policy.may_probe:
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
            self._control.monitor.window.add_recompute(again, only_one)
        return result

    def mark_streams(self) -> Callable[[], Any]:
        return mark_streams(self._control.state)

    def stand_in(
        self,
        error: Exception,
        again: Recompute | None = None,
        only_one: bool = False,
        may_cut_off: bool = True,
    ) -> Tensor | None:
        """A NaN loss, which makes a bad step of a numerical error. None if the error must rise."""
        control = self._control
        if not errors.is_bad_step(control, error, again, may_cut_off):
            return None
        window = control.monitor.window
        if again is not None:
            window.add_recompute(again, only_one)
        window.error = window.error or error
        traceback.clear_frames(error.__traceback__)  # they hold the activations
        return errors.stand_in_loss(control.state.optimized())

    def observe(self, loss: Any, again: Recompute | None = None, last: bool = False) -> None:
        """One micro-batch's loss, free of any loss scale. The step's is their mean.

        `last` says that `run` follows at once, which saves a copy.
        """
        if self._control.replaying:
            return
        if loss is not None:
            self._control.monitor.window.add_loss(loss, last)
        if again is not None:
            self._control.monitor.window.add_recompute(again)

    def gradients_cleared(self, index: int) -> None:
        control = self._control
        if not control.busy:
            control.monitor.meter.early_norms.pop(index, None)
            control.monitor.window.gradients_cleared()

    def before_clipping(self, index: int, final: bool) -> None:
        """Measures the norm now. Unless `final`, the step measures again, and the larger counts."""
        self._control.join_ranks()
        self._control.monitor.before_clipping(index, final)

    def clip(self, index: int, max_norm: float, in_models_order: bool = False) -> Tensor:
        """`clip_grad_norm_` over the optimizer's parameters, bit for bit, keeping the norm."""
        if self.replaying:
            return torch.zeros(())
        self._control.join_ranks()
        return self._control.monitor.clip(index, max_norm, in_models_order)

    # The step.

    def run(self, index: int, update: Callable[[], Any], scaling: Scaling) -> None:
        """Judges the step, and calls `update` if it may go ahead. Collective.

        Once begun, the step runs to its end. A signal waits for that, and so does an exception
        from `update`, so that the policy's books always match the tensors. Call it from a
        function that `torch.compile` leaves alone.

        Raises:
            TrainingDiverged: On every rank.
        """
        if is_capturing():
            startup.refuse(startup.CAPTURED)
        if not self.replaying:
            self._stepper.run(index, update, scaling)

    def update_has_begun(self, seen_here: bool) -> bool:
        """Collective, inside `update`: whether any rank's weights have moved, or `seen_here`."""
        control = self._control
        moved = control.attempt(Task.EDITS, control.monitor.edits.has_begun_update)
        return any(control.ranks.gather(seen_here or bool(moved)))

    # Between steps. All of these are collective, unless they say otherwise.

    def ensure_finite(self) -> bool:
        return self._control.ensure_finite()

    def before_evaluation(self) -> None:
        """The first may need more of the device's memory than the training has shown."""
        control = self._control
        self.ensure_finite()
        if (actuator := control.actuator) is not None and not actuator.has_evaluated:
            actuator.has_evaluated = True
            control.attempt(Task.SNAPSHOTS, actuator.store.free_buffer)

    @contextmanager
    def trusted_state(self) -> Iterator[None]:
        """Inside, the state is finite and the best that is known. The run is not changed."""
        control = self._control
        self.ensure_finite()
        lent = external_writes.lend(control)
        try:
            yield
        finally:
            if lent:
                with control.at_work():
                    external_writes.catch_up(control)

    def expect_change(self, reason: str) -> None:
        if not isinstance(reason, str):
            raise TypeError(f"say in words what is about to change; got {reason!r}")
        if not self.replaying:
            self.ensure_finite()
            self._control.between_steps(Policy.expect_change, reason)

    def lift_cut(self) -> None:
        self._control.between_steps(Policy.lift_cut)

    def settle(self) -> None:
        """At the end of a run: rolls back what is not finite, or is proven to be damaged."""
        control = self._control
        if control.first_step is None or control.busy:
            return
        try:
            with control.at_work():
                external_writes.catch_up(control)
            self.ensure_finite()
            control.between_steps(Policy.finish, external_writes.is_touched(control))
        except RuntimeError as error:
            # This is often called in a `finally`, and must not bury the error that came first.
            if not is_device_assert(error):
                raise
            self.warn_once("the device is lost", errors.LOST_DEVICE)
            self.finish("interrupted")

    def finish(self, outcome: str = "finished") -> None:
        """Not collective."""
        self._control.finish(outcome)

    # Checkpoints.

    def state_dict(self, with_snapshot: bool = True) -> dict[str, Any]:
        """Not collective. In an incident it carries the best snapshot."""
        return self._control.state_dict(with_snapshot)

    def before_lone_save(self) -> None:
        """Not collective. Of several ranks often only one saves, and it cannot roll back alone."""
        control = self._control
        if self.alone:
            self.ensure_finite()
        elif control.attempt(Task.AUDIT, control.monitor.inspector.audit.find, "stored_state"):
            self.warn_once("a save is not finite", "call ensure_finite() on every rank before it")

    def load_state_dict(self, stored: dict[str, Any] | None) -> None:
        self._control.load_state_dict(stored)


# Not `weakref.finalize`, which would keep the snapshots alive if the model refers to its guard.
_living: "weakref.WeakSet[Engine]" = weakref.WeakSet()


@atexit.register
def _abandon_all() -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for engine in list(_living):
        engine.abandon("interrupted" if crashed else "finished")
