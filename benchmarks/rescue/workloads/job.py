"""What the training loop needs from a workload."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

STEPS = 600


@dataclass(frozen=True)
class Learner:
    """One model and what updates it. A GAN has two."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler
    scaler: torch.amp.GradScaler | None = None


class Training(Protocol):
    """The live state of one run."""

    learners: list[Learner]

    def losses(self, step: int) -> Iterator[Tensor]:
        """Yield one loss for each learner. Each is applied before the next is computed."""
        ...

    def validate(self) -> float:
        """Measure the present weights on held-out data. Lower is better."""
        ...


class Job(Protocol):
    """A recipe for a run. Its fields are its cache key, so give it named functions only."""

    def start(self, seed: int) -> Training: ...


def generators(seed: int, count: int) -> list[torch.Generator]:
    """Make random streams that no guard can rewind or use up, unlike the global one."""
    root = torch.Generator().manual_seed(seed)
    seeds = torch.randint(2**31, (count,), generator=root).tolist()
    return [torch.Generator().manual_seed(each) for each in seeds]
