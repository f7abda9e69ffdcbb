"""Snapshots on several ranks, without the rest of the guard."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from autoguard import GuardedOptimizer
from autoguard.act import memory
from autoguard.act.snapshots import Snapshots
from autoguard.measure.ranks import Ranks
from tests.distributed import jobs
from tests.distributed.jobs import Job
from tests.distributed.launch import gather, on_ranks
from tests.helpers import assert_same, in_step, training_state


def store_for(model, optimizer, budget=2**30, group=None):
    store = Snapshots(training_state(model, optimizer), "auto", budget, pytest.fail, Ranks(group))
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


@pytest.mark.parametrize("strategy", ["FULL_SHARD", "SHARD_GRAD_OP"])
@on_ranks(2)
def test_borrowing_under_nested_fsdp1_in_bf16_whose_root_is_not_the_given_model(strategy):
    def make():
        job = Job("ddp", guarded=False)
        job.model = fsdp.FullyShardedDataParallel(
            jobs.Net(),
            sharding_strategy=fsdp.ShardingStrategy[strategy],
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({nn.Linear}),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16),
            use_orig_params=True,
            device_id=torch.device("cpu"),
        )
        job.model.register_forward_hook(lambda _, __, result: result.float())
        job.params = list(job.model.parameters())
        job.optimizer = job.inner = torch.optim.AdamW(job.params, lr=0.1)
        return job.train(1)

    job, twin, old = make(), make(), make()
    store = store_for(job.model.module, job.inner)
    loss = job.train(1).backward()
    output(job)
    with store.borrow(1):
        assert_same(output(job), output(old))
    job.step(loss)
    assert_same(job.train(1).state(), twin.train(3).state())


class Replica:
    """Large enough to be divided. Every rank trains on the same batches."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Conv2d(31, 65, 3), nn.Conv2d(65, 33, 3))
        self.model.to(memory_format=torch.channels_last)
        self.model.register_buffer("own", torch.full((2048,), float(dist.get_rank())))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.train()

    def train(self):
        self.model(torch.randn(1, 31, 5, 5)).sum().backward()
        self.optimizer.step()

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])

    @property
    def nbytes(self):
        return 3 * sum(param.nbytes for param in self.model.parameters())


@on_ranks(3)
def test_replicas_keep_one_copy_between_them_and_get_their_own_bits_back():
    job = Replica()
    if dist.get_rank() == 1:  # equal as numbers, but not as bits
        job.model[1].weight.data[0, 0, 0, 0] = -0.0
    else:
        job.model[1].weight.data[0, 0, 0, 0] = 0.0
    store, old = store_for(job.model, job.optimizer), job.state()
    store._state.buffers.moving = set(store._state.buffers.slots)
    differing = job.model[1].weight.nbytes + job.model.own.nbytes
    assert sum(gather(store.nbytes)) < 1.05 * job.nbytes + 3 * differing
    job.train()
    job.model[0].weight.data[0] += dist.get_rank()
    job.model.own += 1
    live = job.state()
    with store.borrow(1):
        assert_same(job.state(), [{**old[0], "own": live[0]["own"]}, live[1]])
    assert_same(job.state(), live)
    for expected in (old, live):
        store.exchange(1)
        assert_same(job.state(), expected)
    job.model.to(memory_format=torch.contiguous_format)
    store.restore(1)
    assert_same(job.state(), old)
    assert job.model[1].weight[0, 0, 0, 0].signbit() == (dist.get_rank() == 1)


@on_ranks(3)
def test_state_that_only_one_rank_has_stays_with_it_in_a_group_of_some_ranks():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    job = Replica()
    if dist.get_rank() == 2:
        del job.optimizer.state[job.model[0].weight]
    store, old = store_for(job.model, job.optimizer, group=group), job.state()
    job.train()
    store.restore(1)
    assert_same(job.state(), old)


@on_ranks(2)
def test_what_one_rank_lacks_raises_on_all_and_changes_nothing():
    def no_room(*_):
        raise MemoryError

    job = Replica()
    lacking = store_for(job.model, job.optimizer, budget=2**30 * dist.get_rank())
    whole = store_for(job.model, job.optimizer)
    job.train()
    live = job.state()
    with pytest.raises(KeyError):
        lacking.restore(1)
    if dist.get_rank():
        memory.on_host = no_room
    with pytest.raises(MemoryError), whole.borrow(1):
        pass
    whole.reserve(3)
    assert_same(job.state(), live)


@pytest.mark.parametrize("damage", [torch.nan, 30.0])
@on_ranks(2)
def test_a_guard_under_ddp_shares_its_snapshots_and_rolls_back_exactly(damage):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(128, 128), nn.BatchNorm1d(128), nn.Linear(128, 8))
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters()), model)
    torch.manual_seed(dist.get_rank())
    past = []
    while not (rollbacks := [d for d in optimizer.decisions if d.action == "rollback"]):
        assert len(past) < 150, optimizer.decisions
        past.append(copy.deepcopy(net.state_dict()))
        if dist.get_rank() == 0:
            optimizer.state_dict()  # as many loops do, on one rank
        elif len(past) == 40:
            in_step(optimizer._inner, lambda: net[2].bias[0].fill_(damage))
        x = torch.randn(64, 128)

        def batch_loss(x=x):
            return (model(x) - x[:, :8]).square().mean()

        optimizer.zero_grad()
        (loss := batch_loss()).backward()
        optimizer.step(loss=loss, recompute=batch_loss)
    assert_same(net.state_dict(), past[rollbacks[0].evidence["to_step"]])
    whole = 3 * sum(param.nbytes for param in net.parameters())
    assert sum(gather(optimizer._engine._run.store.nbytes)) < 1.2 * 5 * whole


class Traffic:
    """Counts the bytes that this rank hands to collectives, and the calls that wait for objects."""

    def __init__(self):
        self.bytes = self.gathers = 0
        for name in ("all_reduce", "broadcast", "all_gather_object"):
            setattr(dist, name, partial(self._count, getattr(dist, name)))

    def _count(self, real, *args, **kwargs):
        self.gathers += not torch.is_tensor(args[0])
        self.bytes += args[0].nbytes if torch.is_tensor(args[0]) else len(pickle.dumps(args[1]))
        return real(*args, **kwargs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in ("all_reduce", "broadcast", "all_gather_object"):
            setattr(dist, name, getattr(dist, name).args[0])


def guarded_replica():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256))
    optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters(), 1e-4), model)

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            (loss := model(torch.randn(64, 256)).square().mean()).backward()
            optimizer.step(loss=loss)

    return model, optimizer, train


@on_ranks(2)
def test_a_snapshot_sends_next_to_nothing_and_adds_no_wait():
    model, optimizer, train = guarded_replica()
    train(10)
    with Traffic() as traffic:
        train(60)  # three snapshots
    state = 3 * sum(param.nbytes for param in model.parameters())
    assert traffic.gathers == 0 and traffic.bytes < 0.01 * state
    assert optimizer._engine._run.store.nbytes < 0.52 * 5 * state


@pytest.mark.parametrize("change", ["two errors that cancel", "a sign", "new state"])
@on_ranks(2)
def test_replicas_that_have_parted_since_the_last_snapshot_get_their_own_state_back(change):
    model, optimizer, train = guarded_replica()
    train(31)
    entries = optimizer.state[model[0].weight]

    def part():
        bits = entries["exp_avg_sq"].view(torch.int32)
        if change == "two errors that cancel":
            bits[-1, -1] += 1
            bits[-1, -2] -= 1
        elif change == "a sign":
            entries["exp_avg"].neg_()
        else:
            entries["more"] = torch.randn(64, 64, generator=torch.Generator())

    if dist.get_rank() == 0:
        in_step(optimizer._inner, part)
    train(1)
    saved = copy.deepcopy([model.state_dict(), optimizer._inner.state_dict()["state"]])
    train(12)
    in_step(optimizer._inner, lambda: model[0].bias.fill_(torch.nan))
    train(2)
    assert [(d.action, d.evidence.get("to_step")) for d in optimizer.decisions] == [
        ("rollback", 32)
    ]
    assert_same([model.state_dict(), optimizer._inner.state_dict()["state"]], saved)
