"""Keeps a step whole: signals wait for its end, and the guard's own errors do not end the run."""

import logging
import signal
import threading
import traceback
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

from autoguard import upstream
from autoguard.act.comparison import describe_error

logger = logging.getLogger("autoguard")

T = TypeVar("T")

# Those that people, schedulers and timers send, and whose handlers save or raise.
SIGNALS = [
    int(getattr(signal, name))
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM")
    if hasattr(signal, name)
]


class DeferredSignals:
    """Inside, Python's signal handlers wait. The same signal sent twice gets through at once."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, Any] = {}
        self._inside = False  # so that a handler which an interrupt leaves in place holds nothing
        if threading.current_thread() is threading.main_thread():  # handlers run nowhere else
            for number in SIGNALS:
                if callable(handler := upstream.signal_handler(number)):
                    self._handlers[number] = handler
                    upstream.set_signal_handler(number, self._receive)
        self._inside = True

    def __exit__(self, *_: Any) -> None:
        self._inside = False
        for number, handler in self._handlers.items():
            if upstream.signal_handler(number) == self._receive:
                upstream.set_signal_handler(number, handler)
        self._deliver()

    def _receive(self, number: int, frame: Any) -> None:
        if self._inside and number not in self._waiting:
            self._waiting[number] = frame
        else:
            self._waiting.pop(number, None)
            self._handlers[number](number, frame)

    def _deliver(self) -> None:
        if self._waiting:
            number = next(iter(self._waiting))
            try:
                self._handlers[number](number, self._waiting.pop(number))
            finally:
                self._deliver()


class Task(Enum):
    """The guard's own work. Each value completes the sentence "the guard goes on without"."""

    GRADIENTS = "the gradient norm"
    UPDATES = "the update size"
    GROWTH = "naming the layers whose gradients grow"
    AUDIT = "checking the stored state"
    CHECKS = "its checks for quiet faults"
    EDITS = "noticing edits of the weights"
    DIAGNOSIS = "searching for where a bad value is born"
    BUFFERS = "copies of the buffers"
    SNAPSHOTS = "snapshots"
    POLICY = "any remedy but skipping non-finite steps"
    RECORDS = "its log"

    __hash__ = object.__hash__  # Enum's own runs in Python, a dozen times in each step


class OptionalWork:
    """Runs the guard's own measuring and bookkeeping. A task that fails is given up.

    Attributes:
        failures: Each newly failed task and its error, until the ranks have told each other.
    """

    def __init__(self) -> None:
        self.given_up: set[Task] = set()
        self.failures: dict[Task, str] = {}

    def attempt(self, task: Task, work: Callable[..., T], *arguments: Any) -> T | None:
        if task in self.given_up:
            return None
        try:
            return work(*arguments)
        except Exception as error:
            if is_fatal(error):
                raise
            logger.debug("autoguard: an error in %s", task.value, exc_info=True)
            self.given_up.add(task)
            self.failures[task] = describe_error(error)
            return None

    def agree(self, failures_by_rank: list[dict[Task, str]]) -> list[str]:
        """Gives up whatever failed on any rank. Returns a message for each task."""
        failed = {task: error for own in failures_by_rank for task, error in own.items()}
        self.given_up.update(failed)
        self.failures = {}
        return [
            f"the guard goes on without {t.value}, after {error}" for t, error in failed.items()
        ]


def is_fatal(error: BaseException) -> bool:
    """A device or a process group that has failed stays so, and the error is not the guard's."""
    frames = traceback.walk_tb(error.__traceback__)
    in_collective = any("c10d" in frame.f_globals.get("__name__", "") for frame, _ in frames)
    return in_collective or is_device_assert(error)


def is_device_assert(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error).partition("\n")[0]
