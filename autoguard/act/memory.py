"""How much memory snapshots may take, and the CUDA calls that placing them needs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

GIB = 2**30
# Of the free host memory. Loaders need the rest, and pinning rounds each block up to a power of 2.
HOST_SHARE = 0.25
# Of a GPU's memory, kept free above the run's own peak for fragmentation and longer batches.
HEADROOM = 0.15
ASSUMED_FREE = 8 * GIB  # where the system does not say


def default_budget(ranks: int) -> int:
    """Bytes for one rank."""
    given = os.environ.get("LOCAL_WORLD_SIZE", "")
    gpus = torch.cuda.device_count()
    on_host = int(given) if given.isdigit() else min(ranks, gpus or ranks)
    return int(HOST_SHARE * free_host_memory() / max(on_host, 1))


def free_host_memory(root: Path = Path("/")) -> int:
    """Bytes, within a container's limit: past that the kernel kills, and no allocation fails."""
    limits = []
    with suppress(OSError, ValueError, IndexError):
        info = (root / "proc/meminfo").read_text()
        limits.append(int(info.split("MemAvailable:")[1].split()[0]) * 1024)
    for file in _cgroup_limits(root):
        with suppress(OSError, ValueError):
            limits.append(int(file.read_text()))
    if not limits:
        with suppress(OSError, ValueError, AttributeError):
            limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
    return min(limits, default=ASSUMED_FREE)


def _cgroup_limits(root: Path) -> Iterator[Path]:
    """A scheduler such as Slurm sets the limit on one of the groups above the process's own."""
    groups = [Path()]
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        groups += [Path(line.rpartition(":")[2].lstrip("/")) for line in lines]
    for group in {level for own in groups for level in (own, *own.parents)}:
        yield root / "sys/fs/cgroup" / group / "memory.max"
        yield root / "sys/fs/cgroup/memory" / group / "memory.limit_in_bytes"


def spare_bytes(total: int, free: int, reserved: int, peak: int) -> int:
    """What a GPU can spare above the run's peak and the headroom; negative when it is short."""
    return free + reserved - peak - int(HEADROOM * total)


def on_host(like: Tensor) -> Tensor:
    """Pinned where that helps: only then does a copy from a GPU overlap other work."""
    if like.is_cuda and not like.is_sparse:
        with suppress(RuntimeError):
            return torch.empty_like(like, device="cpu", pin_memory=True)
    return torch.empty_like(like, device="cpu")


class Gpu:
    """One CUDA device: its spare memory, and a side stream for copies."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream: torch.cuda.Stream | None = None

    def spare(self) -> int:
        free, total = torch.cuda.mem_get_info(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        return spare_bytes(total, free, reserved, torch.cuda.max_memory_allocated(self.device))

    def allocate(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device=self.device)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work queued here starts after what is queued so far, and overlaps what follows."""
        if self._stream is None:
            self._stream = torch.cuda.Stream(self.device)
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            yield

    def join(self) -> None:
        """Later work waits for the side stream. The host does not."""
        if self._stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self._stream)
