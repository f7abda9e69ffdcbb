"""Gives each of Lightning's trainers the callback."""

from typing import Any

from autoguard.integrations.base import Guard
from autoguard.integrations.lightning import AutoGuard
from autoguard.launch.attached import Attached, mark_guarded, settings


def add_callback(trainer: Any) -> None:
    trainer.callbacks.insert(0, AttachedAutoGuard(**settings()))  # checkpoints must come last


class AttachedAutoGuard(Attached, AutoGuard):
    subject = "a Lightning Trainer"
    _owner: Any = None

    @property
    def state_key(self) -> str:
        return AutoGuard.__qualname__  # so a checkpoint resumes with either

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._owner = trainer
        if any(isinstance(other, Guard) and other is not self for other in trainer.callbacks):
            mark_guarded()
            return self.step_aside()
        with self.or_step_aside():
            super().setup(trainer, pl_module, stage)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._owner = trainer
        if any(isinstance(optimizer, Guard) for optimizer in trainer.optimizers):
            mark_guarded()
            return self.step_aside()
        with self.or_step_aside():
            super().on_train_start(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._owner = None

    def step_aside(self) -> None:
        super().step_aside()
        self._owner.callbacks = [other for other in self._owner.callbacks if other is not self]
