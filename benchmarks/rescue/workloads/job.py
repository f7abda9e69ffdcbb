"""The recipe of one run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from benchmarks.rescue.workloads.data import Dataset
from benchmarks.rescue.workloads.events import Event
from benchmarks.rescue.workloads.schedules import Schedule


@dataclass(frozen=True)
class Family:
    """An objective and a model. Give it named functions only: their names are its cache key.

    Attributes:
        task: A subclass of `Task`.
        model: Takes the job's width and depth.
        loss: Of outputs and targets, for a supervised task.
    """

    name: str
    task: Callable[["Job"], Any]
    data: Callable[[], Dataset]
    model: Callable[[int, int], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Job:
    """Everything that decides the outcome of an unguarded run.

    Attributes:
        optimizer: A key of `OPTIMIZERS`.
        clip: The norm at which the user clips gradients, if at all.
    """

    family: Family
    optimizer: str
    lr: float
    schedule: Schedule
    steps: int
    width: int
    depth: int
    batch_size: int
    clip: float | None = None
    event: Event = field(default_factory=Event)
    fp16: bool = False
    seed: int = 0

    def rate_factor(self, step: int) -> float:
        return self.schedule.factor(step) * self.event.rate_factor(step)
