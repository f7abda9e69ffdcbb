"""Under DDP, with gloo on CPUs: the host memory that snapshots take, and the bytes they send."""

import os
import pickle
import socket
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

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
    grown, state, sent = _growth(name)
    dist.all_reduce(total := torch.tensor(grown))
    if rank == 0:
        (folder / "result").write_text(
            f"{name} under DDP, {ranks} on one host: the guard takes {total / 2**20:.0f} MiB in "
            f"all, or {total / state:.1f} times the weights and moments; in {STEPS} steps, "
            f"with three snapshots, a rank sent {sent:,} bytes, or {sent / state:.4%} of that state"
        )
    dist.destroy_process_group()


def _growth(name: str) -> tuple[int, int, int]:
    """Bytes: what guarding adds to this process, the training state, and what the guard sends."""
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
    sent = sum(_bytes_sent(partial(guarded.step, loss=backward())) for _ in range(STEPS))
    grown = psutil.Process().memory_info().rss - before
    guarded.close()
    return grown, 3 * sum(param.nbytes for param in model.parameters()), sent


def _bytes_sent(step: Callable[[], object]) -> int:
    names = ("all_reduce", "broadcast", "all_gather_object")
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
    with mock.patch.multiple(dist, **spies):
        step()
    objects = [pickle.dumps(call.args[1]) for call in spies.pop("all_gather_object").call_args_list]
    tensors = [call.args[0] for spy in spies.values() for call in spy.call_args_list]
    return sum(map(len, objects)) + sum(tensor.nbytes for tensor in tensors)
