"""How much memory snapshots may take, and where it comes from: the host, or a GPU."""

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
# Of a GPU's memory, kept free above the run's own peak for fragmentation and longer batches.
HEADROOM = 0.15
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

    def pin(self, address: int, device: torch.device) -> None:
        """Only with pinned memory does a copy from a GPU run at the speed of the bus."""
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(self), 1)) == 0:  # any GPU
                self.pinned = os.getpid(), address, device
            else:
                with suppress(RuntimeError):  # CUDA reports the failure again at the next launch
                    torch.zeros(1, device=device)

    def __del__(self) -> None:
        if self.pinned and not sys.is_finalizing() and self.pinned[0] == os.getpid():
            with torch.cuda.device(self.pinned[2]):
                torch.cuda.cudart().cudaHostUnregister(self.pinned[1])


def on_host(likes: Sequence[Tensor]) -> list[Tensor]:
    """Empty tensors like these, in one block. A forked process sees zeros in it.

    Raises:
        MemoryError: If the host has no room.
    """
    sizes = [0 if like.is_sparse else size_of(like) for like in likes]
    starts = [0, *accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]
    try:
        block = _Block(-1, max(starts[-1], 1), access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"the host has no room for {starts[-1]} bytes") from error
    # Otherwise a forked loader would keep the old pages each time a snapshot is written over.
    for advice in (MADV_WIPEONFORK, mmap.MADV_HUGEPAGE) if sys.platform == "linux" else ():
        with suppress(OSError):
            block.madvise(advice)
    raw = torch.frombuffer(block, dtype=torch.uint8)
    if device := next((like.device for like in likes if like.is_cuda), None):
        block.pin(raw.data_ptr(), device)
    return [
        raw[start : start + size].view(like.dtype).as_strided(like.shape, dense_strides(like))
        if size
        else torch.empty_like(like, device="cpu")
        for like, start, size in zip(likes, starts, sizes, strict=False)
    ]


def spare_bytes(total: int, free: int, reserved: int, peak: int) -> int:
    """What a GPU can spare above the run's peak and the headroom; negative when it is short."""
    return min(free + reserved, total) - peak - int(HEADROOM * total)


class Gpu:
    """The CUDA calls that snapshots need."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._own_peak = 0  # bytes that the run has needed without snapshots

    def spare(self, taken: int) -> int:
        """Bytes. `taken` is what snapshots hold there, which the peak may not show yet."""
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(self.device)
        peak = torch.cuda.max_memory_allocated(self.device)
        if not taken:
            self._own_peak = max(self._own_peak, peak)
        peak = max(peak, self._own_peak + taken)
        reserved = torch.cuda.memory_reserved(self.device)
        return spare_bytes(int(allowed * total), free, reserved, peak)

    def allocate(self, likes: Sequence[Tensor]) -> list[Tensor]:
        return [torch.empty_like(like) for like in likes]

    def wait(self, tensors: Iterable[Tensor]) -> None:
        """Returns when the copies from and to these tensors have landed."""
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
