"""The guard's own errors do not end the run."""

import logging
from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import Any, TypeVar

from autoguard.measure.ranks import is_collective_failure
from autoguard.record.text import describe_error

logger = logging.getLogger("autoguard")

T = TypeVar("T")

MOST_FAILURES = 3  # of one task; a single one may be a passing shortage of memory


class Task(Enum):
    """The guard's own work. Each value completes the words "an error in"."""

    GRADIENTS = "measuring the gradients"
    BACKWARD = "following the backward pass"
    UPDATES = "measuring how far the weights move"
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
            # A device or a process group that has failed stays so, and it is not the guard's error.
            if is_collective_failure(error) or is_device_assert(error):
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


def is_device_assert(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "device-side assert" in str(error).partition("\n")[0]
