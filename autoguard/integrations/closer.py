"""Ends a plain loop's run, since such a loop has no hook for its end."""

import atexit
import os
import sys
import weakref
from typing import Any

from autoguard.engine.core import Engine

_living: "weakref.WeakSet[Closer]" = weakref.WeakSet()


class Closer:
    """Writes the summary when the last wrapper that holds it is collected, or at exit.

    Not `weakref.finalize`: to be sure of the engine that must hold it, and a model or an
    `on_decision` that refers to the wrapper would then keep the snapshots alive for ever.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pid = os.getpid()
        _living.add(self)

    def close(self, outcome: str) -> None:
        if os.getpid() != self._pid:  # a forked loader worker must not write a second summary
            return
        if (writer := self._engine.recorder.writer) is not None:
            writer.close()  # the collector may have closed its file already; a write reopens it
        self._engine.finish(outcome)

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.close("finished")

    def __reduce__(self) -> tuple[Any, ...]:
        return Closer, (self._engine,)


@atexit.register
def _close_all() -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for closer in list(_living):
        closer.close("interrupted" if crashed else "finished")
