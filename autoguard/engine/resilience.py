"""Keeps a step whole: signals wait for its end, and the guard's own errors do not end the run."""

import logging
import signal
import threading
import traceback
from collections import Counter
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
MOST_FAILURES = 3  # of one task; a single one may be a passing shortage of memory


class DeferredSignals:
    """Makes Python's signal handlers wait. The same signal sent twice gets through at once."""

    def hold(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, Any] = {}
        self._inside = False  # so that a handler which an interrupt leaves in place holds nothing
        if threading.current_thread() is threading.main_thread():  # handlers run nowhere else
            for number in SIGNALS:
                if callable(handler := upstream.signal_handler(number)):
                    self._handlers[number] = handler
                    upstream.set_signal_handler(number, self._receive)
        self._inside = True

    def release(self) -> None:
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
    """The guard's own work. Each value completes the words "an error in"."""

    GRADIENTS = "measuring the gradients"
    UPDATES = "measuring the update"
    GROWTH = "naming the layers whose gradients grow"
    AUDIT = "checking the stored state"
    CHECKS = "the checks for quiet faults"
    EDITS = "noticing edits of the weights"
    DIAGNOSIS = "searching for where a bad value is born"
    BUFFERS = "copying the buffers"
    SNAPSHOTS = "keeping snapshots"
    POLICY = "choosing a remedy"
    METRICS = "logging metrics"
    RECORDS = "logging decisions"

    __hash__ = object.__hash__  # Enum's own runs in Python, a dozen times in each step


class OptionalWork:
    """Runs the guard's own measuring and bookkeeping, which a run can do without.

    A task that fails is left out for the rest of the step, and for good if it keeps failing.

    Attributes:
        failures: Each newly failed task and its error, until the ranks have told each other.
    """

    def __init__(self) -> None:
        self.given_up: set[Task] = set()
        self.failures: dict[Task, str] = {}
        self._counts: Counter[Task] = Counter()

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
        """Leaves out whatever failed on any rank. Returns a message for each first failure."""
        failed = {task: error for own in failures_by_rank for task, error in own.items()}
        self.given_up.update(failed)
        self._counts.update(failed.keys())
        self.failures = {}
        return [
            f"the guard had an error of its own in {task.value} ({error}); training goes on, and "
            "the guard does without that if it keeps failing"
            for task, error in failed.items()
            if self._counts[task] == 1
        ]

    def is_hopeless(self, task: Task) -> bool:
        return self._counts[task] >= MOST_FAILURES

    def end_step(self) -> None:
        if self.given_up:
            self.given_up = {t for t in self.given_up if t in self.failures or self.is_hopeless(t)}


def is_fatal(error: BaseException) -> bool:
    """A device or a process group that has failed stays so, and the error is not the guard's."""
    frames = traceback.walk_tb(error.__traceback__)
    in_collective = any("c10d" in frame.f_globals.get("__name__", "") for frame, _ in frames)
    return in_collective or is_device_assert(error)


def is_device_assert(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error).partition("\n")[0]
