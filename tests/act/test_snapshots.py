from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged
from autoguard.act import memory
from autoguard.act.snapshots import Snapshots
from autoguard.act.state import TrainingState
from autoguard.measure import gradients
from autoguard.measure.updates import UpdateSample
from tests.helpers import actions, finite, first, loss_on, make_model, same, spoil, state, train

SNAPSHOT = 3 * 4 * (32 + 8) + 8 + 72  # bytes: weights and two moments, two steps, buffers


class PretendGpu:
    """Stands in for `memory.Gpu`, so that the placement can be followed on a CPU."""

    def __init__(self, room):
        self.room, self.events, self.fails = room, [], False

    def spare(self):
        return self.room

    def allocate(self, like):
        if self.fails:
            raise torch.OutOfMemoryError
        return torch.empty_like(like)

    @contextmanager
    def aside(self):
        self.events.append("aside")
        yield

    def join(self):
        self.events.append("join")


def make_store(model, optimizer, budget=2**30, gpu=None):
    training, warnings = TrainingState(), []
    training.add(optimizer, model)
    training.scan()
    store = Snapshots(training, "auto", budget, warnings.append)
    store.gpu = gpu
    store.take(1)
    store.finish()
    return store, warnings


@pytest.fixture
def job():
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    train(model, optimizer, range(2))
    return model, optimizer


def test_frozen_weights_are_not_copied_and_tied_ones_once():
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(3)))
    model[0].requires_grad_(False)
    model[2].weight = model[1].weight
    store, _ = make_store(model, torch.optim.SGD(model.parameters(), 0.1))
    assert store.nbytes == 16 * 16 * 4


def test_weights_are_copied_aside_and_the_next_update_waits_for_them(job):
    store, _ = make_store(*job, gpu=PretendGpu(0))
    assert store.gpu.events == ["aside", "aside", "join"]  # but not the buffers


def test_the_gpu_copy_comes_with_headroom_and_goes_without(job):
    store, warnings = make_store(*job, gpu=PretendGpu(SNAPSHOT - 1))
    saved, sizes = state(*job), []
    for room in (SNAPSHOT - 1, SNAPSHOT, 0, -1):
        store.gpu.room = room
        store.mirror(1)
        sizes.append(store.nbytes // SNAPSHOT)
        train(*job, range(1))
        store.restore(1)
        assert same(state(*job), saved)
    assert sizes == [1, 2, 2, 1]
    assert not warnings


def test_one_budget_covers_both_and_the_gpu_copy_gives_way_first(job):
    store, _ = make_store(*job, budget=2 * SNAPSHOT, gpu=PretendGpu(2**30))
    store.mirror(1)
    store.take(2)
    store.mirror(1)
    assert (store.nbytes, store.lost) == (2 * SNAPSHOT, set())


def test_a_failed_gpu_allocation_leaves_the_snapshot_on_the_host(job):
    store, warnings = make_store(*job, gpu=PretendGpu(2**30))
    store.gpu.fails = True
    store.mirror(1)
    store.mirror(1)
    assert (store.nbytes, len(warnings)) == (SNAPSHOT, 1)


def guarded(snapshots=None, **config):
    model = make_model()
    budget = None if snapshots is None else snapshots * SNAPSHOT / memory.GIB
    config = GuardConfig(snapshot_memory_gb=budget, **config)
    return model, GuardedOptimizer(torch.optim.Adam(model.parameters(), 3e-3), model, config)


@pytest.mark.parametrize("snapshots", [1, 2.5])
def test_a_small_budget_keeps_fewer_snapshots_and_still_rolls_back(snapshots):
    model, optimizer = guarded(snapshots)
    train(model, optimizer, range(150))
    assert optimizer._engine.actuator.store.nbytes <= snapshots * SNAPSHOT
    assert first(optimizer, "warn").reason == "snapshot_memory"
    spoil(model)
    train(model, optimizer, range(150, 152))
    assert first(optimizer, "rollback").evidence["to_step"] > 80
    assert finite(state(model, optimizer))


@pytest.mark.parametrize("by", ["budget", "allocator"])
def test_with_no_memory_the_guard_still_skips_and_says_what_is_lost(by, monkeypatch):
    if by == "allocator":
        monkeypatch.setattr(memory, "on_host", lambda _: torch.empty(2**60, dtype=torch.uint8))
    model, optimizer = guarded(0 if by == "budget" else None)
    train(model, optimizer, range(30), nan_at=[20])
    assert actions(optimizer) == [(0, "warn"), (20, "skip")]
    assert "no rollback" in optimizer.decisions[0].message
    spoil(model)
    with pytest.raises(TrainingDiverged, match="no snapshot"):
        train(model, optimizer, range(1))


def test_the_slots_are_reused_once_they_are_filled(monkeypatch):
    model, optimizer = guarded(snapshot_interval=10)
    train(model, optimizer, range(80))
    allocations = []
    monkeypatch.setattr(memory, "on_host", allocations.append)
    keys = optimizer._engine.policy.ledger.keys()
    train(model, optimizer, range(80, 200))
    assert optimizer._engine.policy.ledger.keys() != keys
    assert not allocations


def test_one_line_says_where_snapshots_live_and_what_they_cost(caplog):
    with caplog.at_level("INFO", "autoguard"):
        train(*guarded(), range(20))
    assert sum("snapshots of 560.0 B each in host memory" in line for line in caplog.messages) == 1


class HostReads(TorchFunctionMode):
    NAMES = frozenset({"item", "tolist", "cpu", "numpy", "__float__", "__int__", "__bool__"})
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in self.NAMES
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("micro_batches", [1, 4])
@pytest.mark.parametrize("clips", [False, True])
def test_a_healthy_step_reads_from_the_device_once(micro_batches, clips):
    model = make_model()
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.01, 0.5), model)
    counts = []
    for step in range(45):  # snapshots, audits and samples of the update are among these
        optimizer.zero_grad()
        losses = [loss_on(model, step + index) for index in range(micro_batches)]
        sum(losses).backward()
        with HostReads() as reads:
            for loss in losses:
                optimizer.observe(loss)
            if clips:
                optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        counts.append(reads.count)
    assert set(counts[1:]) == {1}


def test_measuring_needs_no_values_and_mixes_no_devices():
    """A fake tensor raises on a host read, and on an operation across devices."""
    with FakeTensorMode():
        params = [
            nn.Parameter(torch.empty(4, 4, device="cuda", dtype=dtype))
            for dtype in (torch.float32, torch.bfloat16)
        ]
        for param in params:
            param.grad = torch.empty_like(param)
        norm = gradients.own_norm(params, ranks=2, flat_shards={})
        gradients.multiply(params, 0.5)
    assert (norm.device.type, norm.dtype) == ("cuda", torch.float32)


def test_sampling_the_update_needs_no_values():
    param = nn.Parameter(torch.empty(64, 64, device="meta"))
    param.grad = torch.empty_like(param)
    assert UpdateSample([param]).size().is_meta


def marks(model):
    tensors = [*model.parameters(), *model.buffers()]
    grads = [param.grad.tolist() for param in model.parameters()]
    return [(id(t), t.data_ptr(), t._version) for t in tensors], grads


def test_borrowed_weights_are_given_back_even_after_an_error(job):
    store, _ = make_store(*job)
    store._state.buffers.save()
    old = state(*job)
    train(*job, range(3))
    live, before = state(*job), marks(job[0])
    with pytest.raises(ZeroDivisionError), store.borrow(1):
        assert same(state(*job), {"model": old["model"], "moments": live["moments"]})
        loss_on(job[0], 0)
        job[0][1].running_mean = job[0][1].running_mean + 1
        raise ZeroDivisionError
    assert same(state(*job), live)
    assert marks(job[0]) == before


def test_a_second_exchange_swaps_back(job):
    store, _ = make_store(*job)
    old = state(*job)
    train(*job, range(3))
    store._state.buffers.save()
    live = state(*job)
    for expected in (old, live, old):
        store.exchange(1)
        assert same(state(*job), expected)
