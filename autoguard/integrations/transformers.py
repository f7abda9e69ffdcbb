"""The guard for the `Trainer` of Hugging Face transformers."""

import copy
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.config import GuardConfig
from autoguard.diagnose.diagnosis import TrainingDiverged
from autoguard.engine import setups
from autoguard.integrations.callback import GuardCallback
from autoguard.integrations.stepping import patch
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
STEP_IN_BACKWARD = ("lomo", "layerwise")  # endings of `TrainingArguments.optim`

Method = Callable[..., Any]


class AutoGuardCallback(GuardCallback, TrainerCallback):
    """Guards a `transformers.Trainer`: `Trainer(..., callbacks=[AutoGuardCallback()])`.

    Args:
        config: The settings. The defaults suit most runs.
        log_path: The file that decisions are appended to. By default, `decisions.jsonl` in the
            trainer's `output_dir`.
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
        self._loss: Tensor | None = None  # of the micro-batches so far
        self._judged = False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        _check(args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._detach("interrupted")  # the Trainer has no hook for an exception
        trainer, engine = _calling_trainer(), self._engine
        _check(args)
        if sum(isinstance(c, AutoGuardCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError("one AutoGuardCallback guards the run: remove the second")
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        self._begin([optimizer], trainer.model, args.output_dir)
        saved = state.stateful_callbacks.pop(STATE_KEY, {})
        # An unguarded run hands our entry on to its own checkpoints, where it is out of date.
        if saved.get("global_step") == state.global_step:
            engine.load_state_dict(saved["guard"])
        else:
            engine.new_optimizers()
        engine.scale.scaler = trainer.accelerator.scaler
        engine.save_checkpoint = partial(_save_at_stop, trainer)
        self._patches, self._loss = ExitStack(), None
        self._take_over(self._patches, trainer, optimizer)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        with self._detaching_on_error():
            self._engine.ensure_finite()
        self._detach("finished")

    def _take_over(self, patches: ExitStack, trainer: Any, optimizer: Optimizer) -> None:
        """The hooks give no loss, come after clipping, and cannot cancel a step."""
        patch(patches, trainer, "training_step", partial(self._training_step, trainer))
        patch(patches, trainer, "log", self._log)
        patch(patches, trainer, upstream.SAVE_CHECKPOINT, partial(self._save, trainer))
        patch(patches, trainer.accelerator, "backward", partial(self._backward, trainer))
        look_again = partial(upstream.look_up_step_again, trainer.optimizer)
        patches.callback(look_again)
        patch(patches, optimizer, "step", self._step)
        look_again()
        if (scaler := trainer.accelerator.scaler) is not None:
            patch(patches, scaler, "step", self._scaler_step)

    def _detach(self, outcome: str) -> None:
        if self._patches is not None:
            self._patches.close()
            self._patches = self._engine.save_checkpoint = None
            self._end(outcome)

    @contextmanager
    def _detaching_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._detach("interrupted")
            raise

    def _training_step(
        self, trainer: Any, original: Method, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._engine.journal.epoch = int(trainer.state.epoch or 0)
        self._engine.inspector.batches.append(inputs)
        with self._detaching_on_error():
            return original(model, inputs, *args, **kwargs)

    def _backward(self, trainer: Any, original: Method, loss: Tensor, **kwargs: Any) -> None:
        original(loss, **kwargs)
        # Each micro-batch's loss comes weighted, by its tokens or evenly, so they are summed.
        share = loss.detach().float() / trainer.accelerator.gradient_accumulation_steps
        self._loss = share if self._loss is None else self._loss + share
        if trainer.accelerator.sync_gradients:
            scale = upstream.loss_scale(self._engine.scale.scaler)
            self._engine.before_clipping(0, scale, final=False)

    def _step(self, original: Method, *args: Any, **kwargs: Any) -> None:
        self._run(partial(original, *args, **kwargs))

    def _scaler_step(self, original: Method, optimizer: Optimizer, *args: Any) -> None:
        """On an overflow the scaler never calls a plain optimizer, but the guard must see it."""
        scaler, self._judged = self._engine.scale.scaler, False
        try:
            original(optimizer, *args)
            if not self._judged:
                self._run(lambda: None)
        except TrainingDiverged:
            scaler.update(scaler.get_scale())  # ends its step, so that this trainer can resume
            raise

    @torch.compiler.disable
    def _run(self, update: Callable[[], Any]) -> None:
        engine, loss = self._engine, self._loss
        self._judged, self._loss = True, None
        if loss is not None:
            engine.meter.observe(loss)
        scale = upstream.loss_scale(engine.scale.scaler)
        scaled = upstream.gradients_are_scaled(engine.scale.scaler, engine.state.optimizers[0])
        with self._detaching_on_error():
            engine.run(0, update, amp=scale is not None, scale=scale, scaled=scaled)

    def _log(self, original: Method, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """`on_log` would be too late for the history, and for the reporters ahead of us."""
        original({**logs, **self._metrics()} if "loss" in logs else logs, *args, **kwargs)

    def _save(self, trainer: Any, original: Method, *args: Any, **kwargs: Any) -> None:
        with self._detaching_on_error():
            self._engine.ensure_finite()
        entry = {"global_step": trainer.state.global_step, "guard": self._engine.state_dict()}
        trainer.state.stateful_callbacks[STATE_KEY] = entry
        original(*args, **kwargs)


def _check(args: Any) -> None:
    if args.deepspeed or getattr(args, "deepspeed_plugin", None):
        setups.refuse(setups.DEEPSPEED)
    if args.optim.endswith(STEP_IN_BACKWARD):
        setups.refuse(setups.IN_BACKWARD)


def _calling_trainer() -> Any:
    """A callback is never handed its trainer, and nothing that it is handed leads there."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), Trainer):
            return caller
        frame = frame.f_back
    raise RuntimeError(
        "AutoGuardCallback works only in a transformers.Trainer: elsewhere, use GuardedOptimizer"
    )


def _save_at_stop(trainer: Any, folder: Path) -> Path:
    """In a folder of its own, so that no earlier checkpoint is overwritten or rotated out."""
    args, trainer.args = trainer.args, copy.copy(trainer.args)
    trainer.args.output_dir = str(folder)
    trainer.args.push_to_hub = trainer.args.save_only_model = False
    try:
        getattr(trainer, upstream.SAVE_CHECKPOINT)(trainer.model_wrapped, None)
    finally:
        trainer.args = args
    return folder / f"checkpoint-{trainer.state.global_step}"
