"""The guard for Lightning's Trainer."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.config import GuardConfig
from autoguard.engine import setups
from autoguard.integrations.callback import GuardCallback
from autoguard.integrations.lightning_averages import averages
from autoguard.integrations.lightning_base import Callback
from autoguard.integrations.lightning_steps import Takeover
from autoguard.record.types import Decision

if TYPE_CHECKING:
    import lightning.pytorch as pl

logger = logging.getLogger("autoguard")

KEPT_BATCHES = 64  # for a diagnosis; a whole epoch can pass without a step, as SWA's last does


class AutoGuard(GuardCallback, Callback):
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
        self._takeover: Takeover | None = None
        self._clips_by_hand = False
        self._logged_decision: Decision | None = None
        self._logged_step = -1
        self._resumed = False

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        # A resume loads the state after this. `Tuner.lr_find` loaded it before, and is no resume.
        self._resumed = False
        kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
        if stage == "fit" and "DeepSpeedStrategy" in kinds:
            setups.refuse(setups.DEEPSPEED)
        if stage == "fit" and any("XLA" in kind for kind in kinds):
            setups.refuse(setups.XLA)
        if sum(isinstance(callback, AutoGuard) for callback in _callbacks(trainer)) > 1:
            raise ValueError("one AutoGuard guards every optimizer: remove the second")

    def on_sanity_check_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """An id beyond an embedding's table shows here first, before any training step."""
        # One of several ranks cannot stop alone, and a hook that comes and goes would recompile.
        if trainer.world_size == 1 and not upstream.is_compiled(pl_module):
            self._begin([], pl_module, _log_folder(trainer))
            self._engine.save_checkpoint = lambda path: None  # there is no work to save yet
            self._engine.ids.watch(pl_module)

    def on_sanity_check_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._engine.ids.remove()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        engine = self._engine
        if not self._resumed:
            engine.new_optimizers()
        channels = self._begin(trainer.optimizers, pl_module, _log_folder(trainer))
        engine.scale.scaler = getattr(trainer.precision_plugin, "scaler", None)
        engine.save_checkpoint = partial(_save_checkpoint, trainer)
        for name, average in averages(_callbacks(trainer)):
            engine.register_state(name, average)
        self._takeover = Takeover(engine, trainer, self, channels)
        self._clips_by_hand = _may_clip_by_hand(pl_module)

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._takeover is not None and self._takeover.optimizers != trainer.optimizers:
            # They were replaced in mid-run, and the new ones must not go unguarded.
            self._detach("finished")
            self._resumed = False
            self.on_train_start(trainer, pl_module)
        engine = self._engine
        engine.journal.epoch, engine.journal.batch = trainer.current_epoch, batch_idx
        engine.inspector.batches.append(batch)
        del engine.inspector.batches[:-KEPT_BATCHES]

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
        if self._clips_by_hand and self._takeover is not None:
            self._takeover.measure(optimizer, final=False)

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._engine.step == self._logged_step:  # gradients are accumulating
            return
        self._logged_step = self._engine.step
        actions = self._new_actions()
        axis, every = upstream.logger_step(trainer), trainer.log_every_n_steps  # type: ignore[attr-defined]
        if actions or (every and (axis + 1) % every == 0):
            metrics = {**self._metrics(), **{f"autoguard/{action}": 1.0 for action in actions}}
            for sink in trainer.loggers:
                sink.log_metrics(metrics, step=axis)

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
        if self._takeover is not None:
            self._takeover.close()
        self._takeover = self._engine.save_checkpoint = None
        self._end(outcome)

    def _new_actions(self) -> list[str]:
        decisions, last = self._engine.recorder.decisions, self._logged_decision
        if not decisions or decisions[-1] is last:
            return []
        self._logged_decision = decisions[-1]
        return [d.action for d in takewhile(lambda d: d is not last, reversed(decisions))]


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


def _save_checkpoint(trainer: pl.Trainer, path: Path) -> Path:
    partial_path = path.with_name(f".{path.name}.partial")
    trainer.save_checkpoint(partial_path, weights_only=False)
    if trainer.is_global_zero:
        partial_path.replace(path)
    return path
