"""The guard for Lightning's Trainer."""

from __future__ import annotations

import inspect
import logging
import math
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_utilities.core import rank_zero
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.comparison import Recompute, copy_containers
from autoguard.config import GuardConfig
from autoguard.engine import support
from autoguard.integrations import trackers
from autoguard.integrations.base import GuardCallback, Method, collecting, patch, preceded_by
from autoguard.integrations.zero import is_engine
from autoguard.record.types import Decision

logger = logging.getLogger("autoguard")


def _callback_classes() -> list[type]:
    """The copy that is imported last takes over the other's logger, so the user's is put back."""
    theirs = rank_zero.log
    old, new = import_module("pytorch_lightning"), import_module("lightning.pytorch")
    if theirs.name != rank_zero.__name__:
        rank_zero.log = theirs
    return [new.Callback, old.Callback]


if TYPE_CHECKING:  # to a type checker, every hook of one copy clashes with the other's
    import lightning.pytorch as pl
    from lightning.pytorch import Callback
else:

    class Callback(*_callback_classes()): ...


class AutoGuard(GuardCallback, Callback):
    """For Lightning. Guards every optimizer of a `Trainer`: `Trainer(callbacks=[AutoGuard()])`.

    It works with both `lightning.pytorch` and `pytorch_lightning`.

    Args:
        config: The settings. The defaults suit most runs.
        log_path: The file that decisions are appended to. By default, `decisions.jsonl` in the
            trainer's log folder.
        on_decision: Called with each `Decision`, on every rank.
    """

    def __init__(
        self,
        config: GuardConfig | None = None,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
    ) -> None:
        super().__init__(config, log_path, on_decision)
        self._trainer: Any = None
        self._on_bar: tuple[str, ...] = ()
        self._clips_by_hand = self._repeatable = self._resumed = False
        self._logged_decision: Decision | None = None
        self._logged_step = -1

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # A resume loads the state after this. `Tuner.lr_find` loaded it before, and is no resume.
        self._resumed = False
        if stage == "fit" and any("XLA" in kind for kind in upstream.class_names(trainer.strategy)):
            support.refuse(support.XLA)
        if sum(isinstance(callback, AutoGuard) for callback in _callbacks(trainer)) > 1:
            raise ValueError("one AutoGuard guards every optimizer: remove the second")

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """An id beyond an embedding's table shows here first, before any training step."""
        # One of several ranks cannot stop alone, and a hook that comes and goes would recompile.
        if trainer.world_size == 1 and not upstream.is_compiled(pl_module):
            self._begin([], pl_module, _log_folder(trainer), None)
            self._engine.check_ids(pl_module)

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.check_ids(None)

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        engine, plugin = self._engine, trainer.precision_plugin
        if not self._resumed:
            engine.new_optimizers()
        scaler = getattr(plugin, "scaler", None)
        deepspeed = trainer.model if is_engine(trainer.model) else None
        self._begin(trainer.optimizers, pl_module, _log_folder(trainer), scaler, deepspeed)
        for index in range(len(trainer.optimizers)) if self._resumed else ():
            engine.after_load(index)
        self._trainer, self._clips_by_hand = trainer, _may_clip_by_hand(pl_module)
        engine.save_stops_with(partial(_save_at_stop, trainer))
        engine.journal_to(partial(_write_text, trainer, trainer.global_step))
        self._patch(trainer.strategy, "training_step", partial(self._training_step, pl_module))
        self._patch(plugin, "clip_grad_by_norm", self._clip_by_norm)
        self._patch(plugin, "clip_grad_by_value", self._clip_otherwise)
        # Hooks would be too late: by then other callbacks may have put the weights elsewhere.
        self._patch(trainer, "save_checkpoint", self._save)
        self._patch(*upstream.end_of_training(trainer), self._after(self._finish))
        for index, callback in enumerate(_callbacks(trainer)):
            if (model := upstream.averaged_model(callback)) is not None:
                name = f"{type(callback).__name__} {index}"
                engine.register_state(name, _Average(callback, model))
            if callable(getattr(callback, "apply_pruning", None)):
                announce = partial(self.expect_change, "pruning")
                self._patch(callback, "apply_pruning", self._after(announce))
        # Such a step fetches its own batches, and a manual one has updated by the time it returns.
        fetches = "dataloader_iter" in inspect.signature(pl_module.training_step).parameters
        self._closure_makes_gradient = pl_module.automatic_optimization
        self._repeatable = pl_module.automatic_optimization and not fetches

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._trainer is not None and self._optimizers != trainer.optimizers:
            # They were replaced in mid-run, and the new ones must not go unguarded.
            self._finish()
            self._resumed = False
            self.on_train_start(trainer, pl_module)
        self._engine.begin_batch(batch, trainer.current_epoch, batch_idx, _steps_left(trainer))

    def on_before_zero_grad(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if not self._zero and (index := self._index(upstream.unwrap(optimizer))) is not None:
            self._engine.gradients_cleared(index)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor
    ) -> None:
        self._hold_interrupts()
        if loss.numel() != 1:  # a manual backward pass from a vector, with its own gradient
            return
        # Lightning has divided the loss for accumulation, and multiplied it by the loss scale.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        if (scale := upstream.loss_scale(scaler)) is not None:
            loss = loss.detach() / scale
        if (batches := trainer.accumulate_grad_batches) > 1:
            loss = loss.detach() * batches
        self._engine.observe(loss)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if self._clips_by_hand and not self._zero and (index := self._index(optimizer)) is not None:
            self._engine.before_clipping(index, final=False)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        self._let_interrupts_in()
        if self._engine.step == self._logged_step:  # gradients are accumulating
            return
        self._logged_step = self._engine.step
        if (shown := self._engine.progress_bar()) is not None:
            bar = trainer.progress_bar_metrics
            for name in self._on_bar:
                bar.pop(name, None)
            bar.update(shown)
            self._on_bar = tuple(shown)
        actions = self._new_actions()
        axis, every = upstream.logger_step(trainer), trainer.log_every_n_steps  # type: ignore[attr-defined]
        if (actions or (every and (axis + 1) % every == 0)) and self._engine.metrics():
            marks = {f"autoguard/{action}": 1.0 for action in actions}
            for sink in trainer.loggers:
                sink.log_metrics({**self._engine.metrics(), **marks}, step=axis)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.before_evaluation()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._finish()

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._end("interrupted")

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """After `fit`, a save no longer passes through `_save`."""
        states = checkpoint.get("optimizer_states", ())
        if self._trainer is None and states and self._engine.cut is not None:
            groups = [group for state in states for group in state.get("param_groups", ())]
            checkpoint["callbacks"][self.state_key] = self._engine.state_dict_beside(groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._engine.load_state_dict(state_dict)
        self._resumed = True

    def _end(self, outcome: str) -> None:
        self._trainer = None
        super()._end(outcome)

    @property
    def _active(self) -> bool:
        """Not under the learning-rate finder: it takes the callbacks out, and must diverge."""
        return self._trainer is not None and self in self._trainer.callbacks

    def _index(self, optimizer: Optimizer) -> int | None:
        return super()._index(optimizer) if self._active else None

    def _training_step(self, module: Any, original: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._active:
            return original(*args, **kwargs)
        again = None
        if self._repeatable:
            kept = copy_containers(args)
            again = Recompute(partial(_loss_in_silence, module, original, kept, kwargs), kept)
        # Only the last micro-batch is kept, so that they do not pile up on a GPU.
        return self._engine.forward(partial(original, *args, **kwargs), again, only_one=True)

    def _clip_by_norm(self, original: Method, optimizer: Optimizer, clip_val: float) -> None:
        raw = upstream.unwrap(optimizer)
        stock = original.__qualname__ == "Precision.clip_grad_by_norm"
        if stock and not self._engine.is_scaled(raw) and (index := self._index(raw)) is not None:
            self._engine.clip(index, clip_val)  # one norm serves both
        else:
            self._clip_otherwise(original, optimizer, clip_val)

    def _clip_otherwise(self, original: Method, optimizer: Optimizer, clip_val: float) -> None:
        if (index := self._index(upstream.unwrap(optimizer))) is not None:
            self._engine.before_clipping(index, final=True)
        original(optimizer, clip_val)

    def _save(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        if self._active:
            self._engine.ensure_finite()
        with self._engine.saving():
            return original(*args, **kwargs)

    def _after(self, first: Callable[[], Any]) -> Method:
        return partial(preceded_by, lambda: self._active and first())

    def _new_actions(self) -> list[str]:
        decisions, last = self._engine.decisions, self._logged_decision
        if not decisions or decisions[-1] is last:
            return []
        self._logged_decision = decisions[-1]
        return [d.action for d in takewhile(lambda d: d is not last, reversed(decisions))]


class _Average:
    """The weights of an EMA or SWA callback, and the count that SWA keeps beside them."""

    def __init__(self, callback: Any, model: nn.Module) -> None:
        self._callback, self._model = callback, model

    def state_dict(self) -> dict[str, Any]:
        count = getattr(self._callback, "n_averaged", None)
        return {"model": self._model.state_dict(), "count": count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        if (count := getattr(self._callback, "n_averaged", None)) is not None:
            count.fill_(0 if state["count"] is None else state["count"])


def _loss_in_silence(module: Any, training_step: Method, args: Any, kwargs: Any) -> Any:
    trainer, loggers = module.trainer, module.trainer.loggers
    dummy = import_module("lightning.pytorch.loggers.logger").DummyLogger()
    with ExitStack() as stack:
        for name in ("log", "log_dict", "print"):
            patch(stack, module, name, lambda *_, **__: None)
        stack.callback(setattr, trainer, "loggers", loggers)
        stack.callback(setattr, trainer, "should_stop", trainer.should_stop)
        trainer.loggers = [dummy] * len(loggers)
        output = training_step(*copy_containers(args), **kwargs)
    return output if output is None or isinstance(output, Tensor) else output["loss"]


def _write_text(trainer: Any, first_step: int, lines: list[str]) -> None:
    step = upstream.logger_step(trainer)
    for sink in trainer.loggers:
        kinds = upstream.class_names(sink)
        if "TensorBoardLogger" in kinds:
            trackers.to_tensorboard(sink.experiment, lines, step)
        elif "WandbLogger" in kinds:
            trackers.to_wandb(sink.experiment, lines)
        elif "MLFlowLogger" in kinds:
            trackers.to_mlflow(partial(sink.experiment.log_text, sink.run_id), lines, first_step)


def _steps_left(trainer: Any) -> float:
    """Not `estimated_stepping_batches`, which can load the data anew."""
    epochs = math.inf if (trainer.max_epochs or -1) < 0 else trainer.max_epochs
    steps = epochs * trainer.num_training_batches / trainer.accumulate_grad_batches
    by_steps = math.inf if trainer.max_steps < 0 else trainer.max_steps - trainer.global_step
    return min(steps - upstream.logger_step(trainer), by_steps)


def _callbacks(trainer: Any) -> list[Any]:
    return trainer.callbacks


def _may_clip_by_hand(module: pl.LightningModule) -> bool:
    hooks = (module.on_before_optimizer_step, module.configure_gradient_clipping)
    return any(
        not hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks
    )


def _log_folder(trainer: Any) -> str | None:
    folder = trainer.log_dir or trainer.default_root_dir  # collective
    if "://" in folder:
        logger.warning("autoguard: cannot append to a log in %s; pass a local log_path", folder)
    return None if trainer.fast_dev_run or "://" in folder else folder


def _save_at_stop(trainer: Any, path: Path) -> Path:
    unfinished = path.with_name(f".{path.name}.partial")
    errors: list[Exception] = []
    with ExitStack() as stack:
        patch(stack, trainer.strategy, "save_checkpoint", collecting(errors))
        io = trainer.strategy.checkpoint_io
        if "AsyncCheckpointIO" in upstream.class_names(io):
            # The file must be whole before the error is raised, so no thread is to write it.
            at_once = io.checkpoint_io.save_checkpoint
            patch(stack, io, "save_checkpoint", lambda _, *args, **kwargs: at_once(*args, **kwargs))
        trainer.save_checkpoint(unfinished, weights_only=False)
    if errors:
        if trainer.is_global_zero and unfinished.is_file():
            unfinished.unlink()
        raise errors[0]
    if trainer.is_global_zero:
        unfinished.replace(path)
    return path
