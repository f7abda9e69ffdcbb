"""Snapshots on several ranks, without the rest of the guard."""

import pytest
import torch
import torch.distributed as dist

from autoguard.act.snapshots import Snapshots
from autoguard.act.state import TrainingState
from tests.distributed import jobs
from tests.distributed.jobs import Job, assert_same
from tests.distributed.launch import on_ranks


def store_for(model, optimizer):
    state = TrainingState()
    state.add(optimizer, model)
    state.scan()
    store = Snapshots(state, "auto", 2**30, pytest.fail)
    store.take(1)
    store.finish()
    return store


@torch.no_grad()
def output(job):
    return job.model(*jobs.batch(0, dist.get_rank())[:2])


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1", "fsdp1 original"])
@on_ranks(2)
def test_a_forward_pass_on_borrowed_weights_leaves_no_trace(layout):
    job, twin, old = (Job(layout, guarded=False).train(2) for _ in range(3))
    store = store_for(job.model, job.inner)
    loss = job.train(2).backward()
    output(job)
    with store.borrow(1):
        assert_same(output(job), output(old))
    job.step(loss)
    assert_same(job.train(2).state(), twin.train(5).state())
    store.exchange(1)
    assert_same(output(job), output(old))
    store.exchange(1)
    assert_same(job.train(1).state(), twin.train(1).state())
