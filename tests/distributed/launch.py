"""Runs a test's body on several real ranks.

The ranks are forked from a server that has done the slow imports once, so each test can afford a
group of its own, and one that hangs takes no other with it.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

COLLECTIVE_TIMEOUT = timedelta(seconds=60)
TEST_TIMEOUT = 150  # seconds
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
PRELOADED = [  # the server passes over any that are not installed
    "pytest",
    "scipy.stats",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp.sharded_grad_scaler",
    "torch.distributed.optim",
    "torch.distributed.tensor.parallel",
    "autoguard.integrations.lightning",
    "autoguard.integrations.transformers",
    "transformers.models.bert.modeling_bert",
]


def on_ranks(size):
    """`size` is the number of ranks, or a function of the test's arguments that gives it."""

    def decorate(body):
        @functools.wraps(body)
        def test(**arguments):
            layout = arguments.get("layout", "")
            if torch.__version__ < "2.6" and any(
                name in layout for name in ("fsdp2", "hsdp", "tp")
            ):
                pytest.skip("FSDP2 and DTensor need torch 2.6")
            _launch(body, size(**arguments) if callable(size) else size, arguments)

        return test

    return decorate


def gather(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def preloaded_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


def _launch(body, size, arguments):
    context = preloaded_context()
    with tempfile.TemporaryDirectory() as name:
        folder, target = Path(name), (body.__module__, body.__name__)
        ranks = [
            context.Process(target=_run, args=(target, arguments, rank, size, folder))
            for rank in range(size)
        ]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + TEST_TIMEOUT
            for process in ranks:
                process.join(max(deadline - time.monotonic(), 0))
            codes = [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                if process.is_alive():
                    process.kill()
        if codes != [0] * size:
            errors = [f"{file.stem}: {file.read_text()}" for file in sorted(folder.glob("*.txt"))]
            pytest.fail("\n".join([f"exit codes {codes}", *errors]), pytrace=False)


def _run(target, arguments, rank, size, folder):
    # What torchrun sets. The group meets in a file, so the port is never opened.
    os.environ.update(
        dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)),
        GROUP_RANK="0",
        TORCHELASTIC_RUN_ID="test",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(free_port()),
        GLOO_SOCKET_IFNAME=LOOPBACK,
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    gc.freeze()  # a collection would copy every page that is shared with the server
    try:
        store = dist.FileStore(str(folder / "store"), size)
        dist.init_process_group(
            "gloo", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT
        )
        module, name = target
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
        dist.barrier()
    except BaseException:
        (folder / f"rank {rank}.txt").write_text(traceback.format_exc())
        os._exit(1)
    os._exit(0)
