"""The collectives. Every method here must be called by all ranks together."""

import socket
import time
import traceback
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

GLOO_CLEAN_UP = 0.1  # seconds


class Ranks:
    """The processes that train one model; just this one outside `torch.distributed`.

    Attributes:
        device: Where the collectives run: with the parameters, if the backend can work there.
    """

    def __init__(self, group: Any = None, device: torch.device | None = None) -> None:
        """`device` is that of the parameters, which need not be CUDA's current one."""
        running = dist.is_available() and dist.is_initialized()
        self.group = group
        self.size = dist.get_world_size(group) if running else 1
        self.rank = dist.get_rank(group) if running else 0
        self.device = device or torch.device("cpu")
        if running:
            # Not `get_backend`, which is "undefined" for a group that was made without a name.
            self.device = _usable_device(dist.get_backend_config(group), self.device)

    @classmethod
    def alone(cls) -> "Ranks":
        """This process by itself, whatever others there are."""
        ranks = cls()
        ranks.size, ranks.rank = 1, 0
        return ranks

    def sum(self, values: Tensor) -> Tensor:
        """A sum, because a maximum loses NaN, depending on the rank that holds it."""
        if self.size > 1:
            values = values.to(self.device)
            dist.all_reduce(values, group=self.group)
        return values

    def broadcast(self, values: Tensor, source: int) -> None:
        """In place. `source` is a rank within the group."""
        source = source if self.group is None else dist.get_global_rank(self.group, source)
        dist.broadcast(values, source, group=self.group)

    def let_collectives_finish(self) -> None:
        """After the last one. Gloo's thread needs the GIL to free its tensors, and would wait for
        ever if `destroy_process_group` came first."""
        if self.size > 1:
            time.sleep(GLOO_CLEAN_UP)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Slow: not for every step."""
        values = [value] * self.size
        if self.size > 1:
            # Objects travel through the current device.
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                dist.all_gather_object(values, value, group=self.group)
        return values

    def on_this_host(self) -> int:
        name = socket.gethostname()
        return self.gather(name).count(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # A process group cannot be copied.
        return Ranks, ()


def is_collective_failure(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any("c10d" in frame.f_globals.get("__name__", "") for frame, _ in frames)


def _usable_device(backends: str, wanted: torch.device) -> torch.device:
    """`backends` is of the form "cpu:gloo,cuda:nccl"."""
    kinds = [entry.partition(":")[0] for entry in backends.split(",")]
    if wanted.type in kinds and wanted.type != "mps":  # which has no float64
        return wanted
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())
