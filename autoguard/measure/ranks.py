"""The collectives. Every method here must be called by all ranks together."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Ranks:
    """The processes that train one model; just this one outside `torch.distributed`."""

    def __init__(self, group: Any = None) -> None:
        running = dist.is_available() and dist.is_initialized()
        self.group = group
        self.size = dist.get_world_size(group) if running else 1
        self.rank = dist.get_rank(group) if running else 0

    def sum(self, values: Tensor) -> Tensor:
        """A sum, because a maximum loses NaN, depending on the rank that holds it."""
        if self.size > 1:
            if values.is_cpu and dist.get_backend(self.group) in ("nccl", "cuda:nccl"):
                values = values.to(torch.device("cuda", torch.cuda.current_device()))
            dist.all_reduce(values, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Slow: for start-up and trouble only."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot be copied.
        return Ranks, ()
