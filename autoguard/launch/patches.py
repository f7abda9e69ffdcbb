"""The few classes that are patched in each process. The guard loads only once it is needed."""

import logging
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any

logger = logging.getLogger("autoguard")
_said: set[tuple[str, str]] = set()


def patch(module: Any) -> None:
    match module.__name__.partition(".")[0]:
        case "torch":
            for made_by in ("__init__", "__setstate__"):  # the latter for a copy
                _call(module.optim.Optimizer, made_by, "optimizers", "watch")
            _call(module.optim.lr_scheduler.LRScheduler, "__init__", "optimizers", "note_scheduler")
        case "lightning" | "pytorch_lightning":
            _call(module.Trainer, "__init__", "lightning", "add_callback")
        case "transformers":
            _call(module.Trainer, "train", "transformers", "add_callback", before=True)
        case "deepspeed":
            _call(module.DeepSpeedEngine, "__init__", "optimizers", "watch_deepspeed")


def _call(kind: Any, method: str, module: str, function: str, before: bool = False) -> None:
    """Has each call of the method hand its object to a function of this package."""
    original: Callable[..., Any] = getattr(kind, method)

    def tell(subject: Any) -> None:
        try:
            getattr(import_module(f"autoguard.launch.{module}"), function)(subject)
        except Exception as error:
            say_unguarded(type(subject).__name__, error)

    @wraps(original)
    def patched(self: Any, *args: Any, **kwargs: Any) -> Any:
        if before:
            tell(self)
        result = original(self, *args, **kwargs)
        if not before:
            tell(self)
        return result

    setattr(kind, method, patched)


def say_unguarded(what: str, error: Exception) -> None:
    why = str(error).partition(". Remove the guard")[0] or repr(error)
    if (what, why) not in _said:
        _said.add((what, why))
        logger.warning("autoguard: could not attach to %s, which goes on unguarded: %s", what, why)
