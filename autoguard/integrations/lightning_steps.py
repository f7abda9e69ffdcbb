"""Takes over a Trainer's optimizer steps, clipping and saving, since no hook can cancel them."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.engine.core import Engine
from autoguard.integrations.stepping import Closure, evaluate, patch, scaler_marks


class Takeover:
    """Lasts until `close`. `channels` are those of the trainer's optimizers, in order."""

    def __init__(self, engine: Engine, trainer: Any, callback: object, channels: list[int]) -> None:
        self.optimizers = list(trainer.optimizers)
        self._engine, self._trainer, self._callback = engine, trainer, callback
        self._channels = dict(zip(map(id, self.optimizers), channels, strict=True))
        self._stepped = False
        self._patches = patches = ExitStack()
        for optimizer in self.optimizers:
            patch(patches, optimizer, "step", partial(self._step, optimizer))
        patch(patches, trainer.precision_plugin, "clip_grad_by_norm", self._clip_by_norm)
        patch(patches, trainer.precision_plugin, "clip_grad_by_value", self._clip_otherwise)
        patch(patches, trainer, "save_checkpoint", self._save_checkpoint)
        if engine.scale.scaler is not None:
            patch(patches, engine.scale.scaler, "step", self._scaler_step)

    def close(self) -> None:
        self._patches.close()

    def measure(self, optimizer: Optimizer, final: bool) -> None:
        """Takes the norm before a clip that the guard does not carry out itself."""
        engine, channel = self._engine, self._channel(optimizer)
        # Manual optimization clips before the step's hook, so the first norm is the true one.
        if channel is not None and (final or channel not in engine.meter.early_norms):
            scaled = upstream.gradients_are_scaled(engine.scale.scaler, optimizer)
            scale = upstream.loss_scale(engine.scale.scaler) if scaled else None
            engine.before_clipping(channel, scale, final)

    def _channel(self, optimizer: Optimizer) -> int | None:
        """None under the learning-rate finder: it takes the callbacks out, and must diverge."""
        active = self._callback in self._trainer.callbacks
        return self._channels.get(id(optimizer)) if active else None

    def _step(
        self,
        optimizer: Optimizer,
        original: Callable[..., Any],
        closure: Closure | None = None,
        **kwargs: Any,
    ) -> Any:
        result, arguments = None, {} if closure is None else {"closure": closure}
        if (channel := self._channel(optimizer)) is None:
            return original(**arguments, **kwargs)
        if closure is not None:
            result, arguments["closure"] = evaluate(closure)
        self._stepped = True
        replay = closure if self._trainer.lightning_module.automatic_optimization else None
        self._run(channel, partial(original, **arguments, **kwargs), replay)
        return result

    def _scaler_step(
        self, original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        """On an overflow the scaler never calls a plain optimizer, but the guard must see it."""
        self._stepped = False
        result = original(optimizer, *args, **kwargs)
        if not self._stepped and (channel := self._channel(optimizer)) is not None:
            self._run(channel, lambda: None, None)
        return result

    @torch.compiler.disable
    def _run(self, channel: int, update: Closure, replay: Closure | None) -> None:
        scale = upstream.loss_scale(self._engine.scale.scaler)
        scaled = scaler_marks(self.optimizers[channel])[0] is not None
        amp = scale is not None
        self._engine.run(channel, update, amp=amp, scale=scale, scaled=scaled, replay=replay)

    def _clip_by_norm(self, original: Any, optimizer: Optimizer, clip_val: float) -> None:
        raw = upstream.unwrap(optimizer)
        stock = original.__qualname__ == "Precision.clip_grad_by_norm"
        scaled = upstream.gradients_are_scaled(self._engine.scale.scaler, raw)
        if stock and not scaled and (channel := self._channel(raw)) is not None:
            self._engine.clip_for_user(channel, clip_val)  # one norm serves both
        else:
            self._clip_otherwise(original, optimizer, clip_val)

    def _clip_otherwise(self, original: Any, optimizer: Optimizer, clip_val: float) -> None:
        self.measure(upstream.unwrap(optimizer), final=True)
        original(optimizer, clip_val)

    def _save_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> None:
        # Not in `on_save_checkpoint`: by then other callbacks may have put the weights elsewhere.
        if self._callback in self._trainer.callbacks:
            self._engine.ensure_finite()
        original(*args, **kwargs)
