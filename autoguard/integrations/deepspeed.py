"""The guard for a DeepSpeed engine that no trainer drives, with or without accelerate."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from autoguard.config import GuardConfig
from autoguard.integrations.base import GuardCallback, Method
from autoguard.integrations.closures import as_recompute
from autoguard.integrations.saving import STATE_KEY
from autoguard.record.types import Decision


class GuardedEngine(GuardCallback):
    """What `GuardedOptimizer(optimizer, engine)` gives. It passes on whatever it does not know.

    The engine makes the step, and the loss is the one that its `backward` is given.
    """

    def __init__(
        self,
        optimizer: Any,
        model: Any,
        config: GuardConfig | None = None,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
        **others: Any,
    ) -> None:
        if given := [name for name, value in others.items() if value is not None]:
            raise TypeError(f"under DeepSpeed, GuardedOptimizer takes no {given[0]}: leave it out")
        self._optimizer, self._told = optimizer, False
        super().__init__(config, log_path, on_decision)
        if (earlier := vars(model).get("_autoguard")) is not None:
            earlier.make_way()
        self._begin([model.optimizer], model.module, None, None, deepspeed=model)
        vars(model)["_autoguard"] = self
        self._engine.save_stops_with(partial(_save_at_stop, model))
        self._patch(model, "backward", partial(self._backward, model))
        self._patch(model, "save_checkpoint", self._save)
        self._patch(model, "load_checkpoint", self._load)

    def observe(self, loss: Tensor | float, recompute: Callable[[], Any] | None = None) -> None:
        """Call it before `backward`, to give a way to compute this micro-batch's loss again."""
        self._engine.observe(loss, as_recompute(recompute))
        self._told = True

    def compute_loss(self, forward: Callable[[], Any]) -> Any:
        """Returns `forward()`, which also serves as `recompute`."""
        self._engine.observe(loss := self._engine.forward(forward, as_recompute(forward)))
        self._told = True
        return loss

    def step(self, closure: Any = None, *, loss: Any = None, recompute: Any = None) -> Any:
        if recompute is not None:
            raise TypeError(
                "under DeepSpeed the update is over by now: call "
                "optimizer.observe(loss, recompute=...) before backward"
            )
        return self._optimizer.step(*[closure] if closure else [])

    def ensure_finite(self) -> bool:
        return self._engine.ensure_finite()

    def close(self) -> None:
        self._finish()

    def make_way(self) -> None:
        """For another guard of the same engine."""
        if self._patches is not None:
            raise TypeError("this engine is already guarded: wrap it only once")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._optimizer, name)

    def _backward(self, model: Any, original: Method, loss: Tensor, *args: Any, **kw: Any) -> Any:
        told, self._told = self._told, False
        if not told:  # accelerate has divided it for accumulation
            divided = not kw.get("scale_wrt_gas", True)
            self._observe(loss, model.gradient_accumulation_steps() if divided else 1)
        return original(loss, *args, **kw)

    def _observe(self, loss: Tensor, factor: int) -> None:
        self._engine.observe(loss.detach() * factor)

    def _save(
        self,
        original: Method,
        save_dir: Any,
        tag: Any = None,
        client_state: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._engine.ensure_finite()
        with self._engine.saving():
            state = {**(client_state or {}), STATE_KEY: self._engine.state_dict()}
            return original(save_dir, tag, state, *args, **kwargs)

    def _load(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        path, state = original(*args, **kwargs)
        if path is not None:
            self._engine.load_state_dict((state or {}).pop(STATE_KEY, None))
            self._engine.after_load(0)
        return path, state


def _save_at_stop(engine: Any, path: Path) -> Path:
    engine.save_checkpoint(str(path))
    return path
