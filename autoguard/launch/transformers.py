"""Gives each `transformers.Trainer` the callback."""

from typing import Any

from autoguard.integrations.base import Guard
from autoguard.integrations.transformers import AutoGuardCallback
from autoguard.launch.attached import Attached, mark_guarded, settings


def add_callback(trainer: Any) -> None:
    parts = (trainer.optimizer, *trainer.callback_handler.callbacks)
    if not (guards := [part for part in parts if isinstance(part, Guard)]):
        trainer.add_callback(AttachedCallback(**settings()))
    elif not isinstance(guards[0], Attached):
        mark_guarded()


class AttachedCallback(Attached, AutoGuardCallback):
    subject = "a transformers Trainer"

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        with self.or_step_aside():
            super().on_train_begin(*args, **kwargs)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        if self._optimizers:
            super().on_step_begin(*args, **kwargs)
