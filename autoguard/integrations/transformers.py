"""The guard for the `Trainer` of Hugging Face transformers."""

import copy
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act.comparison import Recompute, copy_containers
from autoguard.act.salvage import write_whole
from autoguard.config import GuardConfig
from autoguard.diagnose.diagnosis import TrainingDiverged
from autoguard.engine import support
from autoguard.integrations import trackers
from autoguard.integrations.base import GuardCallback, Method, collecting, patch, preceded_by
from autoguard.integrations.closures import Closure
from autoguard.integrations.zero import is_engine
from autoguard.record.format import OWN_FOLDER
from autoguard.record.types import Decision

try:
    from accelerate.optimizer import AcceleratedOptimizer
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "AutoGuardCallback needs transformers and accelerate: install the extra, with "
        "`pip install '.[transformers]'` in your clone of autoguard",
        name=error.name,
    ) from error

# Our entry in `trainer_state.json`. As an `ExportableState` the callback would be rebuilt without
# its arguments, and would fail on a checkpoint that was made without it.
STATE_KEY = "autoguard"
SNAPSHOT_FILE = "autoguard-snapshot{}.pt"  # beside it, in an incident; for each rank if they differ
STEP_IN_BACKWARD = ("lomo", "layerwise")  # endings of `TrainingArguments.optim`


class AutoGuardCallback(GuardCallback, TrainerCallback):
    """For Hugging Face transformers: `Trainer(..., callbacks=[AutoGuardCallback()])`.

    Args:
        config: The settings. The defaults suit most runs.
        log_path: The file that decisions are appended to. By default, `_autoguard/decisions.jsonl`
            in the trainer's `output_dir`, where `push_to_hub` does not look.
        on_decision: Called with each `Decision`, on every rank.
    """

    def __init__(
        self,
        config: GuardConfig | None = None,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
    ) -> None:
        super().__init__(config, log_path, on_decision)
        self._loss: Tensor | None = None  # of the micro-batches so far
        self._micro_batch: _MicroBatch | None = None  # None outside `training_step`
        self._window: list[_MicroBatch] = []
        self._on_bar = ""
        self._samples = False  # it generates its batches, as trl's online trainers do
        self._accelerated: Any = None  # accelerate's wrapper of the optimizer

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _check(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._end("interrupted")  # the Trainer has no hook for an exception
        (trainer, resumed_from), engine = _calling_trainer(), self._engine
        _check(args)
        if sum(isinstance(c, AutoGuardCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError("one AutoGuardCallback guards the run: remove the second")
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        folder = Path(args.output_dir, OWN_FOLDER).absolute()
        deepspeed = trainer.model_wrapped if is_engine(trainer.model_wrapped) else None
        self._begin([optimizer], trainer.model, str(folder), trainer.accelerator.scaler, deepspeed)
        saved = state.stateful_callbacks.pop(STATE_KEY, {})
        # An unguarded run hands our entry on to its own checkpoints, where it is out of date.
        if saved.get("global_step") == state.global_step:
            engine.load_state_dict({**saved["guard"], **_read_snapshot(resumed_from, args)})
            engine.after_load(0)
        else:
            engine.new_optimizers()
        # A log that the user has put among the uploaded files takes no batch there with it.
        log = Path(engine.log_path or folder).resolve()
        published = log.is_relative_to(Path(args.output_dir).resolve())
        engine.save_stops_with(partial(_save_at_stop, trainer), folder if published else None)
        engine.journal_to(partial(_write_text, trainer, state.global_step))
        finish = partial(self._ending_on_error, self._finish)  # before a reporter exports the model
        # The hooks give no loss, come after clipping, and come after a save or an evaluation.
        self._patch(trainer, "training_step", partial(self._training_step, trainer))
        self._patch(trainer, "compute_loss", partial(self._compute_loss, trainer))
        self._patch(trainer.accelerator, "backward", self._backward)
        self._patch(trainer, "log", self._log)
        self._patch(trainer, "evaluate", partial(preceded_by, engine.before_evaluation))
        self._patch(trainer, "save_model", partial(preceded_by, engine.before_lone_save))
        self._patch(trainer, upstream.BETWEEN_STEPS, self._ending_on_error)
        self._patch(trainer.callback_handler, "on_train_end", partial(preceded_by, finish))
        self._patch(trainer, upstream.SAVE_CHECKPOINT, partial(self._save, trainer))
        upstream.look_up_step_again(trainer.optimizer)
        self._accelerated, self._samples = trainer.optimizer, hasattr(trainer, "generation_config")

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._loss, self._window = None, []
        self._engine.gradients_cleared(0)
        if self._samples:  # from a NaN, that ends a GPU's work for good; and it takes far longer
            self._ending_on_error(self._engine.ensure_finite)

    def _end(self, outcome: str) -> None:
        accelerated, self._accelerated = self._accelerated, None
        self._loss, self._window, self._on_bar = None, [], ""
        super()._end(outcome)
        if accelerated is not None:
            upstream.look_up_step_again(accelerated)

    def _ending_on_error(self, call: Method, *args: Any, **kwargs: Any) -> Any:
        """For the calls of the Trainer's own loop, which catches nothing."""
        try:
            return call(*args, **kwargs)
        except BaseException:
            self._end("interrupted")
            raise

    def _training_step(
        self, trainer: Any, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        left = trainer.state.max_steps - trainer.state.global_step
        self._engine.begin_batch(inputs, int(trainer.state.epoch or 0), None, left)
        self._show_on_bar(trainer)
        batch = self._micro_batch = _MicroBatch(trainer, self._window)
        try:
            step = partial(original, model, inputs, *args, **kwargs)
            loss = self._ending_on_error(self._surviving, trainer, batch, step)
        finally:
            self._micro_batch = None
        if self._zero is None:
            self._add_loss(batch, loss)
        if trainer.accelerator.sync_gradients and self._zero is None:
            self._engine.before_clipping(0, final=False)
        else:
            self._let_interrupts_in()
        return loss

    def _backward(self, original: Method, loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._hold_interrupts()
        if self._zero is not None and self._micro_batch is not None:  # DeepSpeed steps in here
            self._add_loss(self._micro_batch, loss)
        return original(loss, *args, **kwargs)

    def _add_loss(self, batch: "_MicroBatch", loss: Tensor) -> None:
        """Each micro-batch's comes weighted, by its tokens or evenly, so they are summed."""
        batch.share = share = loss.detach().float().mean()
        self._loss = share if self._loss is None else self._loss + share

    def _surviving(self, trainer: Any, batch: "_MicroBatch", step: Closure) -> Any:
        """A numerical error can come before `compute_loss` too, as the batch is generated."""
        try:
            return step()
        except Exception as error:
            if batch.compute is not None or (loss := self._engine.stand_in(error)) is None:
                raise
        trainer.accelerator.backward(loss)
        return loss.detach()

    def _compute_loss(self, trainer: Any, original: Method, *args: Any, **kwargs: Any) -> Any:
        compute, batch = partial(original, *args, **kwargs), self._micro_batch
        if batch is None or batch.compute is not None or kwargs.get("return_outputs"):
            return compute()
        kept = copy_containers((args, kwargs))
        batch.compute = partial(_call_on_copy, original, kept)
        self._window.append(batch)
        loss = self._engine.forward(compute, Recompute(batch.again, (trainer, *kept)))
        batch.computed = loss.detach() if isinstance(loss, Tensor) else None
        return loss

    def _scaler_step(self, original: Method, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        scaler = self._engine.scaler
        try:
            return super()._scaler_step(original, optimizer, *args, **kwargs)
        except TrainingDiverged:
            scaler.update(scaler.get_scale())  # ends its step, so that this trainer can resume
            raise

    def _run(self, index: int, update: Closure) -> None:
        self._engine.observe(self._loss, last=True)
        self._ending_on_error(super()._run, index, update)
        self._window.clear()
        self._loss = None
        self._let_interrupts_in()

    def _log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """`on_log` would be too late for the history, and for the reporters ahead of us."""
        if not self._engine.replaying:
            logs.update(self._engine.metrics() if "loss" in logs else {})  # callers read it back
            original(logs, *args, **kwargs)

    def _show_on_bar(self, trainer: Any) -> None:
        if (shown := self._engine.progress_bar()) is None:
            return
        text = ", ".join(f"{name}={value:.2g}" for name, value in shown.items())
        if text == self._on_bar:
            return
        self._on_bar = text
        for callback in trainer.callback_handler.callbacks:
            bar: Any = getattr(callback, "training_bar", None)
            if hasattr(bar, "set_postfix_str"):
                bar.set_postfix_str(text, refresh=False)

    def _save(self, trainer: Any, original: Method, *args: Any, **kwargs: Any) -> None:
        self._engine.ensure_finite()
        with self._engine.saving():
            guard, step = self._engine.state_dict(), trainer.state.global_step
            snapshot = guard.pop("snapshot", None)
            trainer.state.stateful_callbacks[STATE_KEY] = {"global_step": step, "guard": guard}
            original(*args, **kwargs)
        folder = Path(trainer.args.output_dir, f"checkpoint-{step}")
        if snapshot and (snapshot["owner"] or trainer.args.should_save) and folder.is_dir():
            write_whole(snapshot, folder / SNAPSHOT_FILE.format(snapshot["owner"] or ""))


class _MicroBatch:
    """One call of `compute_loss`. The Trainer keeps all of a step's inputs in any case.

    Attributes:
        computed: What it gave.
        share: What that added to the step's loss, as the Trainer may divide it.
    """

    def __init__(self, trainer: Any, window: list["_MicroBatch"]) -> None:
        self.compute: Closure | None = None
        self.computed: Tensor | None = None
        self.share: Tensor | None = None
        self._trainer, self._window = trainer, window

    def again(self) -> Tensor:
        """Weighted so that the mean over the window is the step's loss."""
        assert self.compute is not None
        weight: Tensor | float = 1.0
        if self.computed is not None and self.share is not None:
            weight = (len(self._window) * self.share / self.computed.float().mean()).nan_to_num(1.0)
        with self._trainer.compute_loss_context_manager():
            return self.compute().float().mean() * weight


def _write_text(trainer: Any, first_step: int, lines: list[str]) -> None:
    for callback in trainer.callback_handler.callbacks:
        kinds = upstream.class_names(callback)
        if "TensorBoardCallback" in kinds and callback.tb_writer is not None:
            trackers.to_tensorboard(callback.tb_writer, lines, trainer.state.global_step)
        elif "WandbCallback" in kinds and (run := sys.modules["wandb"].run) is not None:
            trackers.to_wandb(run, lines)
        elif "MLflowCallback" in kinds and (mlflow := sys.modules["mlflow"]).active_run():
            trackers.to_mlflow(mlflow.log_text, lines, first_step)


def _check(args: Any) -> None:
    if args.optim.endswith(STEP_IN_BACKWARD):
        support.refuse(support.IN_BACKWARD)


def _call_on_copy(function: Method, kept: Any) -> Any:
    args, kwargs = copy_containers(kept)
    return function(*args, **kwargs)


def _calling_trainer() -> tuple[Any, Any]:
    """And the checkpoint that it resumes from. A callback is handed neither."""
    scopes = [frame.f_locals for frame in upstream.callers()]
    if not (scopes := [scope for scope in scopes if isinstance(scope.get("self"), Trainer)]):
        raise RuntimeError(
            "AutoGuardCallback needs a transformers.Trainer: elsewhere, use GuardedOptimizer"
        )
    folders = (scope.get("resume_from_checkpoint") for scope in scopes)
    return scopes[0]["self"], next((f for f in folders if isinstance(f, str | Path)), None)


def _read_snapshot(folder: Any, args: Any) -> dict[str, Any]:
    for owner in (f"rank{args.process_index}of{args.world_size}", "") if folder else ():
        if (path := Path(folder, SNAPSHOT_FILE.format(owner))).is_file():
            return {"snapshot": torch.load(path, map_location="cpu", weights_only=True)}
    return {}


def _save_at_stop(trainer: Any, folder: Path) -> Path:
    """In a folder of its own, so that no earlier checkpoint is overwritten or rotated out."""
    args, trainer.args = trainer.args, copy.copy(trainer.args)
    trainer.args.output_dir = str(folder)
    trainer.args.push_to_hub = trainer.args.save_only_model = False
    errors: list[Exception] = []
    try:
        with ExitStack() as stack:
            patch(stack, trainer, "save_model", collecting(errors))
            getattr(trainer, upstream.SAVE_CHECKPOINT)(trainer.model_wrapped, None)
    finally:
        trainer.args = args
    if errors:
        raise errors[0]
    return folder / f"checkpoint-{trainer.state.global_step}"
