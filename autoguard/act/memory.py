"""How much host memory snapshots may take, and the blocks in which they lie."""

import mmap
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

import psutil
import torch
from torch import Tensor

from autoguard.act.tree import dense_strides, size_of

GIB = 2**30
HOST_SHARE = 0.25  # of the free host memory; loaders and checkpoints need the rest
ALIGNMENT = 64  # bytes: a cache line
MADV_WIPEONFORK = 18  # Linux's number, which Python does not name
# Where torchrun, Slurm, Open MPI and MPICH say how many processes share the host.
NEIGHBOURS = (
    "LOCAL_WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
)
# For each version of cgroups: its folder, a limit, the usage, and the prefix of the statistics.
CGROUPS = (
    ("", "memory.max", "memory.current", ""),
    ("", "memory.high", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def default_budget(ranks: int, on_this_host: int = 0) -> int:
    """Bytes for one rank. Where nothing says otherwise, all ranks are taken to share the host."""
    # Slurm writes "8(x2),4" for two nodes of eight tasks and one of four.
    said = ",".join(os.environ.get(name, "") for name in NEIGHBOURS)
    neighbours = max([on_this_host, *map(int, re.findall(r"(?:^|,)(\d+)", said))]) or ranks
    return int(HOST_SHARE * min([free_host_memory() / neighbours, *_free_address_space()]))


def free_host_memory(root: Path = Path("/")) -> int:
    """Bytes, within a container's limit: past that the kernel kills, and no allocation fails."""
    return max(min([psutil.virtual_memory().available, *_free_in_cgroups(root)]), 0)


def _free_in_cgroups(root: Path) -> Iterator[int]:
    """A scheduler such as Slurm sets the limit on one of the groups above the process's own."""
    groups = [Path()]
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        groups += [Path(line.rpartition(":")[2].lstrip("/")) for line in lines]
    for group in {level for own in groups for level in (own, *own.parents)}:
        for mount, limit, usage, prefix in CGROUPS:
            folder = root / "sys/fs/cgroup" / mount / group
            if (free := _number_in(folder / limit)) is not None:
                # The kernel drops cached files before it kills.
                kinds = (f"{prefix}active_file ", f"{prefix}inactive_file ")
                cached = sum(_number_in(folder / "memory.stat", kind) or 0 for kind in kinds)
                yield free - max((_number_in(folder / usage) or 0) - cached, 0)


def _number_in(file: Path, label: str = "") -> int | None:
    with suppress(OSError):
        if found := re.search(rf"^{label}(\d+)$", file.read_text(), re.MULTILINE):
            return int(found[1])
    return None


def _free_address_space() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave to this process."""
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(limit - taken, 0)


class _Block(mmap.mmap):
    """Host memory that goes back to the system with the last tensor in it.

    torch's own pinned memory would be rounded up to a power of two, and never given back.
    """

    pinned: tuple[int, int, torch.device] | None = None  # by which process, where, for which GPU
    pin_has_failed = False  # for any block of this process

    def pin(self, address: int, device: torch.device) -> None:
        """Only with pinned memory does a copy from a GPU run at the speed of the bus."""
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(self), 1)) == 0:  # any GPU
                self.pinned = os.getpid(), address, device
            else:
                _Block.pin_has_failed = True
                with suppress(RuntimeError):  # CUDA reports the failure again at the next kernel
                    torch.empty(1, device=device).add_(1)

    def __del__(self) -> None:
        if self.pinned and not sys.is_finalizing() and self.pinned[0] == os.getpid():
            # After a device-side assert every call raises, and no copy is on its way.
            with suppress(RuntimeError), torch.cuda.device(self.pinned[2]):
                torch.cuda.synchronize()
                torch.cuda.cudart().cudaHostUnregister(self.pinned[1])


def on_host(nbytes: int, pinned_for: torch.device | None = None) -> Tensor:
    """One block of bytes. A forked process sees zeros in it.

    Raises:
        MemoryError: If the host has no room.
    """
    try:
        block = _Block(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"the host has no room for {nbytes} bytes") from error
    # Otherwise a forked loader would keep the old pages each time a snapshot is written over.
    for advice in (MADV_WIPEONFORK, mmap.MADV_HUGEPAGE) if sys.platform == "linux" else ():
        with suppress(OSError):
            block.madvise(advice)
    raw = torch.frombuffer(block, dtype=torch.uint8)
    if nbytes and pinned_for is not None and pinned_for.type == "cuda":
        block.pin(raw.data_ptr(), pinned_for)
    return raw[:nbytes]


def pinning_works() -> bool:
    return not _Block.pin_has_failed


def span(likes: Iterable[Tensor]) -> int:
    """The bytes that `carve` needs."""
    return sum(map(_aligned_size, likes))


def carve(block: Tensor, likes: Sequence[Tensor]) -> list[Tensor]:
    """Tensors like these, in a block's memory. A sparse one has its own."""
    starts = accumulate(map(_aligned_size, likes), initial=0)
    return [
        torch.empty_like(like, device="cpu")
        if like.is_sparse
        else block[start : start + _aligned_size(like)]
        .view(like.dtype)
        .as_strided(like.shape, dense_strides(like))
        for like, start in zip(likes, starts, strict=False)
    ]


def _aligned_size(like: Tensor) -> int:
    return 0 if like.is_sparse else -(-size_of(like) // ALIGNMENT) * ALIGNMENT
