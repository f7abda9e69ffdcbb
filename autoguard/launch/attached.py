"""What sets a guard that `autoguard run` has put there apart from one that the user has."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from autoguard.config import GuardConfig
from autoguard.engine.support import Unsupported
from autoguard.integrations.base import GuardCallback
from autoguard.integrations.closures import Closure
from autoguard.launch.alerts import alert
from autoguard.launch.command import VARIABLE
from autoguard.launch.patches import say_unguarded
from autoguard.measure.ranks import Ranks
from autoguard.measure.shards import is_capturing

logger = logging.getLogger("autoguard")

ANNOUNCED_AT = 3  # steps


def order() -> dict[str, Any]:
    return json.loads(os.environ.get(VARIABLE, "{}"))


def settings(default_log: str | None = None) -> dict[str, Any]:
    given = order()
    return {
        "config": GuardConfig(**given.get("config", {})),
        "log_path": given.get("log") or default_log,
        "on_decision": partial(alert, given["alert"]) if given.get("alert") else None,
    }


def mark_guarded() -> None:
    with suppress(OSError, KeyError):  # on another host, the launcher's folder does not exist
        Path(order()["mark"]).touch()


class Attached(GuardCallback):
    """It says what it guards, and where it cannot, it steps aside and lets the run go on.

    Attributes:
        subject: What it is attached to.
        limit: What it cannot see or do there.
    """

    subject = limit = ""
    _steps = 0

    def step_aside(self) -> None:
        if not is_capturing():  # which a read, or freeing the snapshots, would break
            self._end("interrupted")

    @contextmanager
    def or_step_aside(self, kind: type[Exception] = Exception) -> Iterator[None]:
        try:
            yield
        except kind as error:
            say_unguarded(self.subject, error)
            self.step_aside()

    def _run(self, index: int, update: Closure) -> None:
        if not self._steps:
            mark_guarded()
            self._engine.join_launch(order().get("launch", ""))
        with self.or_step_aside(Unsupported):
            super()._run(index, update)
            return self._announce()
        update()

    def _announce(self) -> None:
        """Not at once: it takes a few steps to meet every optimizer, and to follow a loss."""
        self._steps += 1
        if self._steps == ANNOUNCED_AT and Ranks().rank == 0:
            words = filter(
                None, (self.subject, self.limit, f"log: {self.log_path}" if self.log_path else "")
            )
            logger.warning("autoguard: guarding %s", "; ".join(words))
