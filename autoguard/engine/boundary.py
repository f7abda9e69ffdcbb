"""The one place where the guard's own errors are caught, so that they do not end the user's run."""

import logging
import os
from collections.abc import Callable
from typing import Any

from autoguard.diagnose.diagnosis import TrainingDiverged
from autoguard.engine.support import Unsupported
from autoguard.measure.ranks import is_collective_failure
from autoguard.record.text import describe_error

logger = logging.getLogger("autoguard")

RAISE_VARIABLE = "AUTOGUARD_RAISE"  # the test suite sets it, so that no error hides


class ErrorBoundary:
    """A `with` block. After an error in it, the rest of the block is left out.

    Attributes:
        unreported: The errors that the log has yet to name.
    """

    def __init__(self) -> None:
        self.unreported: list[str] = []
        self._known: set[tuple[type, object]] = set()

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> bool:
        return error is not None and self.takes(error)

    def takes(self, error: BaseException) -> bool:
        """Notes an error of the guard's own. Returns False for one that must rise."""
        if not _is_ours(error) or os.environ.get(RAISE_VARIABLE):
            return False
        trace = error.__traceback__
        logger.debug("autoguard: an error of the guard's own", exc_info=error)
        while trace is not None and trace.tb_next is not None:
            trace = trace.tb_next
        if (place := (type(error), trace and trace.tb_frame.f_code)) not in self._known:
            self._known.add(place)
            self.unreported.append(describe_error(error))
        return True


class UsersUpdate:
    """The optimizer's own step. What it raises is the user's, and always rises."""

    def __init__(self, update: Callable[[], Any]) -> None:
        self._update = update
        self.was_called = self.has_failed = False

    def __call__(self) -> None:
        self.was_called = self.has_failed = True
        self._update()
        self.has_failed = False


def _is_ours(error: BaseException) -> bool:
    if not isinstance(error, Exception) or isinstance(error, TrainingDiverged | Unsupported):
        return False
    # A device or a process group that has failed stays so.
    return not (is_collective_failure(error) or is_device_assert(error))


def is_device_assert(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error).partition("\n")[0]
