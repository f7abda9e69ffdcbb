"""What the framework callbacks have in common."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig, as_config
from autoguard.engine.core import Engine
from autoguard.integrations.optimizer import GuardedOptimizer
from autoguard.record.format import DEFAULT_NAME
from autoguard.record.types import Decision
from autoguard.record.writer import LogWriter


class GuardCallback:
    def __init__(
        self,
        config: GuardConfig | None = None,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
    ) -> None:
        self._engine = Engine(as_config(config), log_path, on_decision)
        self._chose_path = log_path is not None
        self._registered = TrainingState()

    @property
    def decisions(self) -> list[Decision]:
        """The most recent 10,000 decisions."""
        return list(self._engine.recorder.decisions)

    @property
    def risk(self) -> float:
        """The divergence risk after the last step, from 0 to 1."""
        return self._engine.policy.risk

    @property
    def log_path(self) -> os.PathLike[str] | None:
        """The log file. The default is known once training has begun."""
        writer = self._engine.recorder.writer
        return None if writer is None else writer.path

    def register_state(self, name: str, obj: Stateful) -> None:
        """Rolls `obj` back with the model. It needs `state_dict` and `load_state_dict`."""
        self._registered.register(name, obj)
        if self._engine.state.optimizers:
            self._engine.register_state(name, obj)

    def _begin(
        self, optimizers: Iterable[Optimizer], model: nn.Module, folder: str | None
    ) -> list[int]:
        """Returns the optimizers' channels."""
        engine, optimizers = self._engine, list(optimizers)
        if any(isinstance(optimizer, GuardedOptimizer) for optimizer in optimizers):
            raise TypeError("the callback guards the run by itself: remove GuardedOptimizer")
        engine.release()
        if not self._chose_path:
            engine.recorder.writer = (
                LogWriter(os.path.join(folder, DEFAULT_NAME)) if folder else None
            )
        for name, extra in self._registered.extras.items():
            engine.register_state(name, extra)
        return [engine.attach(optimizer, model) for optimizer in optimizers]

    def _end(self, outcome: str) -> None:
        self._engine.finish(outcome)
        self._engine.release()

    def _metrics(self) -> Mapping[str, float]:
        recorder = self._engine.recorder
        if recorder.latest is None:
            return {}
        _, _, norm, risk, rate, clip = recorder.latest
        values = {"risk": risk, "grad_norm": norm, "lr": rate, "clip_norm": clip}
        values["skipped_steps"] = recorder.tally.skipped
        values["rollbacks"] = recorder.tally.actions.get("rollback", 0)
        return {f"autoguard/{k}": float(v) for k, v in values.items() if v is not None}
