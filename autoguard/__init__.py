"""Keeps PyTorch training runs from dying, and says why when it cannot."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autoguard.config import GuardConfig
    from autoguard.diagnose.diagnosis import Diagnosis, TrainingDiverged
    from autoguard.integrations.lightning import AutoGuard
    from autoguard.integrations.optimizer import GuardedOptimizer
    from autoguard.integrations.transformers import AutoGuardCallback as AutoGuardCallback
    from autoguard.record.format import LogError
    from autoguard.record.reader import read_log, read_metrics
    from autoguard.record.types import Decision, Metrics

__all__ = [
    "AutoGuard",
    "Decision",
    "Diagnosis",
    "GuardConfig",
    "GuardedOptimizer",
    "LogError",
    "Metrics",
    "TrainingDiverged",
    "read_log",
    "read_metrics",
]

# Loaded on first use, so that reading a log never waits for torch or Lightning.
_HOMES = {
    "AutoGuard": "integrations.lightning",
    "AutoGuardCallback": "integrations.transformers",  # needs an extra, so it is not in __all__
    "Decision": "record.types",
    "Diagnosis": "diagnose.diagnosis",
    "GuardConfig": "config",
    "GuardedOptimizer": "integrations.optimizer",
    "LogError": "record.format",
    "Metrics": "record.types",
    "TrainingDiverged": "diagnose.diagnosis",
    "read_log": "record.reader",
    "read_metrics": "record.reader",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'autoguard' has no attribute {name!r}")
    return getattr(import_module(f"autoguard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
