"""The host memory that snapshots take under DDP, as the system sees it, with gloo on CPUs."""

import os
import socket
import tempfile
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from autoguard import GuardedOptimizer
from benchmarks.overhead.models import MODELS, VOCABULARY
from benchmarks.overhead.timing import RATE

STEPS = 40  # enough for every snapshot to be taken
# Bytes. glibc gives a freed block of this size back at once, so what stays is in use.
RETURNED_FROM = 2**16


def under_ddp(ranks: int, name: str = "5M") -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(RETURNED_FROM)  # for the new processes
        torch.multiprocessing.spawn(_rank, (ranks, name, Path(folder)), nprocs=ranks)
        return Path(folder, "result").read_text()


def _rank(rank: int, ranks: int, name: str, folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = next(n for _, n in socket.if_nameindex() if n[:2] == "lo")
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    _growth("50k")  # loads the guard's code
    grown, state = _growth(name)
    dist.all_reduce(total := torch.tensor(grown))
    if rank == 0:
        (folder / "result").write_text(
            f"{name} under DDP, {ranks} on one host: the guard takes {total / 2**20:.0f} MiB in "
            f"all, or {total / state:.1f} times the weights and moments"
        )
    dist.destroy_process_group()


def _growth(name: str) -> tuple[int, int]:
    """Bytes: what guarding adds to this process, and the size of the training state."""
    model = DistributedDataParallel(MODELS[name]())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)

    def backward() -> torch.Tensor:
        optimizer.zero_grad()
        (loss := model(torch.randint(VOCABULARY, (2, 4)))).backward()
        return loss

    for _ in range(3):
        backward()
        optimizer.step()
    before = psutil.Process().memory_info().rss
    guarded = GuardedOptimizer(optimizer, model)
    for _ in range(STEPS):
        guarded.step(loss=backward())
    grown = psutil.Process().memory_info().rss - before
    guarded.close()
    return grown, 3 * sum(param.nbytes for param in model.parameters())
