"""The guard for Lightning's Trainer."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import pytorch_lightning
import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.config import GuardConfig
from autoguard.engine import setups
from autoguard.integrations.callback import GuardCallback
from autoguard.integrations.stepping import Closure, evaluate, patch, scaler_marks
from autoguard.record.types import Decision

logger = logging.getLogger("autoguard")


# `pytorch_lightning` comes with Lightning, and is a second copy of its classes.
class AutoGuard(GuardCallback, pl.Callback, pytorch_lightning.Callback):
    """Guards every optimizer of a `Trainer`: `Trainer(callbacks=[AutoGuard()])`.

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
        self._patches: ExitStack | None = None
        self._channels: dict[int, int] = {}
        self._awaiting: int | None = None  # the channel whose step Lightning is about to take
        self._logged_decision: Decision | None = None
        self._logged_step = -1
        self._resumed = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
        if stage == "fit" and "DeepSpeedStrategy" in kinds:
            setups.refuse(setups.DEEPSPEED)
        if stage == "fit" and any("XLA" in kind for kind in kinds):
            setups.refuse(setups.XLA)
        if sum(isinstance(callback, AutoGuard) for callback in _callbacks(trainer)) > 1:
            raise ValueError("one AutoGuard guards every optimizer: remove the second")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        engine, plugin = self._engine, trainer.precision_plugin
        if not self._resumed:
            engine.new_optimizers()
        self._resumed = False
        channels = self._begin(trainer.optimizers, pl_module, _log_folder(trainer))
        self._channels = dict(zip(map(id, trainer.optimizers), channels, strict=True))
        engine.scale.scaler = getattr(plugin, "scaler", None)
        engine.save_checkpoint = partial(_save_checkpoint, trainer)
        for index, callback in enumerate(_callbacks(trainer)):
            if (averaged := upstream.averaged_model(callback)) is not None:
                engine.register_state(
                    f"{type(callback).__name__} {index}", _Average(callback, averaged)
                )
        self._patches = patches = ExitStack()
        for optimizer in trainer.optimizers:
            patch(patches, optimizer, "step", partial(self._step, trainer, optimizer))
        patch(patches, plugin, "clip_grad_by_norm", partial(self._clip_by_norm, trainer))
        patch(patches, plugin, "clip_grad_by_value", partial(self._clip_otherwise, trainer))
        if engine.scale.scaler is not None:
            patch(patches, engine.scale.scaler, "step", partial(self._scaler_step, trainer))

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        engine = self._engine
        engine.journal.epoch, engine.journal.batch = trainer.current_epoch, batch_idx
        engine.inspector.batches.append(batch)

    def on_before_backward(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, loss: Tensor
    ) -> None:
        if loss.numel() != 1:  # a manual backward pass from a vector, with its own gradient
            return
        # Lightning has divided the loss for accumulation, and multiplied it by the loss scale.
        if (scale := upstream.loss_scale(self._engine.scale.scaler)) is not None:
            loss = loss.detach() / scale
        if (batches := trainer.accumulate_grad_batches) > 1:
            loss = loss.detach() * batches
        self._engine.meter.observe(loss)

    def on_before_optimizer_step(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, optimizer: Optimizer
    ) -> None:
        if _may_clip_by_hand(pl_module):
            self._measure(optimizer, final=False)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        recorder, step = self._engine.recorder, self._engine.step
        if step == self._logged_step:
            return
        self._logged_step = step
        newest = recorder.decisions[-1] if recorder.decisions else None
        every = trainer.log_every_n_steps
        axis = upstream.logger_step(trainer)
        if newest is self._logged_decision and (not every or (axis + 1) % every):
            return
        metrics = {**self._metrics()}
        for decision in reversed(recorder.decisions):
            if decision is self._logged_decision:
                break
            metrics[f"autoguard/{decision.action}"] = 1.0
        self._logged_decision = newest
        for sink in trainer.loggers:
            sink.log_metrics(metrics, step=axis)

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._engine.ensure_finite():
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()
            if "optimizer_states" in checkpoint:
                states = map(trainer.strategy.optimizer_state, trainer.optimizers)
                checkpoint["optimizer_states"] = list(states)
                checkpoint["callbacks"][self.state_key] = self.state_dict()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.ensure_finite()
        self._detach("finished")

    def on_exception(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        self._detach("interrupted")

    def state_dict(self) -> dict[str, Any]:
        return self._engine.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._engine.load_state_dict(state_dict)
        self._resumed = True

    def _detach(self, outcome: str) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = self._engine.save_checkpoint = None
            self._end(outcome)

    def _is_active(self, trainer: pl.Trainer) -> bool:
        """The learning-rate finder takes the callbacks out, and is meant to diverge."""
        return self in _callbacks(trainer)

    def _step(
        self,
        trainer: pl.Trainer,
        optimizer: Optimizer,
        original: Callable[..., Any],
        closure: Closure | None = None,
        **kwargs: Any,
    ) -> Any:
        result, arguments = None, {} if closure is None else {"closure": closure}
        if not self._is_active(trainer):
            return original(**arguments, **kwargs)
        if closure is not None:
            result, arguments["closure"] = evaluate(closure)
        self._awaiting = None
        can_replay = closure is not None and trainer.lightning_module.automatic_optimization
        update = partial(original, **arguments, **kwargs)
        self._run(optimizer, update, closure if can_replay else None)
        return result

    def _scaler_step(
        self, trainer: pl.Trainer, original: Callable[..., Any], optimizer: Optimizer, **kwargs: Any
    ) -> Any:
        """On an overflow the scaler never calls a plain optimizer, but the guard must see it."""
        self._awaiting = self._channels.get(id(optimizer))
        result = original(optimizer, **kwargs)
        if self._awaiting is not None and self._is_active(trainer):
            self._run(optimizer, lambda: None, None)
        return result

    @torch.compiler.disable
    def _run(self, optimizer: Optimizer, update: Closure, replay: Closure | None) -> None:
        scale = upstream.loss_scale(self._engine.scale.scaler)
        scaled = scaler_marks(optimizer)[0] is not None
        channel, amp = self._channels[id(optimizer)], scale is not None
        self._engine.run(channel, update, amp=amp, scale=scale, scaled=scaled, replay=replay)

    def _clip_by_norm(
        self, trainer: pl.Trainer, original: Any, optimizer: Optimizer, clip_val: float
    ) -> None:
        raw = _raw(optimizer)
        stock = original.__qualname__ == "Precision.clip_grad_by_norm"
        scaled = upstream.gradients_are_scaled(self._engine.scale.scaler, raw)
        if stock and not scaled and id(raw) in self._channels and self._is_active(trainer):
            self._engine.clip_for_user(self._channels[id(raw)], clip_val)  # one norm serves both
        else:
            self._clip_otherwise(trainer, original, optimizer, clip_val)

    def _clip_otherwise(
        self, trainer: pl.Trainer, original: Any, optimizer: Optimizer, clip_val: float
    ) -> None:
        if self._is_active(trainer):
            self._measure(_raw(optimizer), final=True)
        original(optimizer, clip_val)

    def _measure(self, optimizer: Optimizer, final: bool) -> None:
        scaler = self._engine.scale.scaler
        if (channel := self._channels.get(id(optimizer))) is not None:
            scaled = upstream.gradients_are_scaled(scaler, optimizer)
            self._engine.before_clipping(
                channel, upstream.loss_scale(scaler) if scaled else None, final
            )


class _Average:
    """An averaging callback's weights, and the count that SWA keeps beside them."""

    def __init__(self, callback: Any, model: torch.nn.Module) -> None:
        self._callback, self._model = callback, model

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._model.state_dict(),
            "count": getattr(self._callback, "n_averaged", None),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model.load_state_dict(state["model"])
        if (count := getattr(self._callback, "n_averaged", None)) is not None:
            count.fill_(0 if state["count"] is None else state["count"])


def _callbacks(trainer: Any) -> list[Any]:
    return trainer.callbacks


def _raw(optimizer: Any) -> Optimizer:
    """Manual optimization hands out Lightning's wrapper."""
    return optimizer.optimizer if type(optimizer).__name__.startswith("Lightning") else optimizer


def _may_clip_by_hand(module: pl.LightningModule) -> bool:
    hooks = (module.on_before_optimizer_step, module.configure_gradient_clipping)
    return any(
        not hook.__module__.startswith(("lightning.", "pytorch_lightning.")) for hook in hooks
    )


def _log_folder(trainer: pl.Trainer) -> str | None:
    folder = trainer.log_dir or trainer.default_root_dir  # collective
    if "://" in folder:
        logger.warning("autoguard: cannot append to a log in %s; pass a local log_path", folder)
    return None if trainer.fast_dev_run or "://" in folder else folder


def _save_checkpoint(trainer: pl.Trainer, path: Path) -> Path:
    partial_path = path.with_name(f".{path.name}.partial")
    trainer.save_checkpoint(partial_path, weights_only=False)
    if trainer.is_global_zero:
        partial_path.replace(path)
    return path
