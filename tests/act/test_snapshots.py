import os
import threading

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged, upstream
from autoguard.act import memory
from autoguard.act.snapshots import Snapshots
from autoguard.measure import gradients
from tests.helpers import (
    actions,
    clone,
    finite,
    first,
    loss_on,
    make_model,
    same,
    spoil,
    state,
    train,
    training_state,
)

SNAPSHOT = 3 * 4 * (32 + 8) + 8 + 72  # bytes: weights and two moments, two steps, buffers


def make_store(model, optimizer, budget=2**30):
    store = Snapshots(training_state(model, optimizer), "auto", budget, pytest.fail)
    store.take(1)
    store.finish()
    return store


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
    store = make_store(model, torch.optim.SGD(model.parameters(), 0.1))
    assert store.nbytes == 16 * 16 * 4


def interrupt(monkeypatch, calls):
    """These calls to copy stop after their first tensor."""
    real, count = upstream.foreach_copy, iter(range(1000))

    def foreach_copy(targets, sources, **options):
        if next(count) in calls:
            real(targets[:1], sources[:1])
            raise KeyboardInterrupt
        real(targets, sources, **options)

    monkeypatch.setattr(upstream, "foreach_copy", foreach_copy)


@pytest.mark.parametrize("call", range(3))
def test_an_interrupted_snapshot_or_restore_is_completed(job, call, monkeypatch):
    store = make_store(*job)
    train(*job, range(2))
    store._state.buffers.save()
    saved = state(*job)
    store.keep(())
    for action in (store.take, store.restore):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, {call, call + 2})
            action(2)
        assert same(state(*job), saved)
        train(*job, range(1))


def test_a_snapshot_that_cannot_be_completed_is_never_restored(job, monkeypatch):
    store = make_store(*job)
    store.keep(())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt(patch, range(1, 1000))
        store.take(2)
    assert store.lost.keys() == {2}
    with pytest.raises(KeyError, match="snapshot 2"):
        store.restore(2)


@pytest.mark.parametrize("call", range(3))
def test_an_interrupted_loan_gives_the_live_weights_back(job, call, monkeypatch):
    store = make_store(*job)
    train(*job, range(2))
    live = state(*job)
    interrupt(monkeypatch, {call})
    with pytest.raises(KeyboardInterrupt), store.borrow(1):
        pass
    assert same(state(*job), live)


def test_with_no_room_for_the_live_weights_nothing_is_lent(job, monkeypatch):
    store = make_store(*job)
    train(*job, range(2))
    live = state(*job)
    monkeypatch.setattr(memory, "on_host", no_host_memory)
    with pytest.raises(MemoryError), store.borrow(1):
        pass
    assert same(state(*job), live)


def no_host_memory(*_, on_host=memory.on_host):
    return on_host(2**60)


def test_state_that_cannot_be_copied_is_carried_along_with_one_notice(caplog):
    model, optimizer = guarded()
    train(model, optimizer, range(2))
    optimizer.state[model[0].weight]["lock"] = lock = threading.Lock()
    train(model, optimizer, range(2, 80))
    spoil(model)
    assert optimizer.ensure_finite() and optimizer.state[model[0].weight]["lock"] is lock
    assert caplog.text.count("lock cannot be copied") == 1


def test_marked_state_is_the_same_tensor_after_a_rollback_to_before_it_is_undone():
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    store = make_store(model, optimizer)
    train(model, optimizer, range(2))
    paged = optimizer.state[model[0].weight]["exp_avg"]
    paged.is_paged, values = True, paged.clone()
    store.take(2)
    store.restore(1)
    store.restore(2)
    assert optimizer.state[model[0].weight]["exp_avg"] is paged and same(paged, values)


def test_a_forked_process_does_not_trust_the_snapshots(job, monkeypatch):
    store = make_store(*job)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    store.finish()
    assert (set(store.lost), store.nbytes) == ({1}, 0)


def test_the_description_is_of_what_is_reserved():
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    store = make_store(model, optimizer, budget=3 * SNAPSHOT + 1)
    train(model, optimizer, range(1))
    store.reserve(5)
    assert store.describe(5).startswith(f"up to 3 snapshots of {SNAPSHOT}.0 B each")
    assert store.nbytes == 3 * SNAPSHOT


def guarded(snapshots=None, **config):
    model = make_model()
    budget = None if snapshots is None else snapshots * SNAPSHOT / memory.GIB
    config = GuardConfig(snapshot_memory_gb=budget, **config)
    return model, GuardedOptimizer(torch.optim.Adam(model.parameters(), 3e-3), model, config)


@pytest.mark.parametrize("snapshots", [1, 2.5])
def test_a_small_budget_keeps_fewer_snapshots_and_still_rolls_back(snapshots):
    model, optimizer = guarded(snapshots)
    train(model, optimizer, range(150))
    assert optimizer._engine._run.store.nbytes <= snapshots * SNAPSHOT
    assert first(optimizer, "warn").reason == "snapshot_memory"
    spoil(model)
    train(model, optimizer, range(150, 152))
    assert first(optimizer, "rollback").evidence["to_step"] > 80
    assert finite(state(model, optimizer))


@pytest.mark.parametrize("by", ["budget", "allocator"])
def test_with_no_memory_the_guard_still_skips_and_says_what_is_lost(by, monkeypatch):
    if by == "allocator":
        monkeypatch.setattr(memory, "on_host", no_host_memory)
    model, optimizer = guarded(0 if by == "budget" else None)
    train(model, optimizer, range(30), nan_at=[20])
    assert actions(optimizer) == [(0, "warn"), (20, "skip")]
    assert {"budget": "no rollback", "allocator": "no room"}[by] in optimizer.decisions[0].message
    spoil(model)
    with pytest.raises(TrainingDiverged, match="no snapshot"):
        train(model, optimizer, range(1))


def test_the_slots_are_reused_once_they_are_filled(monkeypatch):
    model, optimizer = guarded(snapshot_interval=10)
    train(model, optimizer, range(80))
    allocations = []
    monkeypatch.setattr(memory, "on_host", lambda *size: allocations.append(size))
    keys = optimizer._engine._run.policy.history.keys()
    train(model, optimizer, range(80, 200))
    assert optimizer._engine._run.policy.history.keys() != keys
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
        with HostReads() as reads:
            optimizer.zero_grad()
            losses = [loss_on(model, step + index) for index in range(micro_batches)]
            sum(losses).backward()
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


def marks(model):
    tensors = [*model.parameters(), *model.buffers()]
    grads = [param.grad.tolist() for param in model.parameters()]
    return [(id(t), t.data_ptr(), t._version) for t in tensors], grads


def test_borrowed_weights_are_given_back_even_after_an_error(job):
    store = make_store(*job)
    store._state.buffers.save()
    trained = clone(dict(job[0].named_parameters()))
    train(*job, range(3))
    live, before = state(*job), marks(job[0])
    with pytest.raises(ZeroDivisionError), store.borrow(1):
        assert same(state(*job), {**live, "model": live["model"] | trained})
        raise ZeroDivisionError
    assert same(state(*job), live)
    assert marks(job[0]) == before


def test_a_second_exchange_swaps_back(job):
    store = make_store(*job)
    old = state(*job)
    train(*job, range(3))
    store._state.buffers.save()
    loss_on(job[0], 0)
    live = state(*job)
    for expected in (old, live, old):
        store.exchange(1)
        assert same(state(*job), expected)
