"""What only a GPU can show: late copies, pinned memory, fp16, NCCL and running out of memory.

It needs only pytest beside the guard's own dependencies, and not even Lightning.
"""

import gc
import math

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from autoguard import GuardConfig, GuardedOptimizer
from autoguard.act import memory
from autoguard.measure.ranks import Ranks

pytestmark = pytest.mark.cuda
DEVICE = "cuda"
WIDTH = 2048  # wide enough that a copy would still be running when the next step is queued
STATE = 3 * 4 * WIDTH**2  # bytes, roughly


class Run:
    def __init__(self, guarded=True, fp16=False, fused=True, wrap=lambda model: model, **config):
        torch.manual_seed(0)
        layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.1)]
        self.model = wrap(nn.Sequential(*layers, nn.Linear(WIDTH, 1)).to(DEVICE))
        self.scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**20, enabled=fp16)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=fused)
        self.guarded, self.recomputed = guarded, 0
        if guarded:
            config = GuardConfig(**config)
            self.optimizer = GuardedOptimizer(
                self.optimizer, self.model, config, scaler=self.scaler
            )

    def loss(self, x, shift):
        with torch.autocast(DEVICE, torch.float16, enabled=self.scaler.is_enabled()):
            return nn.functional.mse_loss(self.model(x).float(), x[:, :1] + shift)

    def train(self, steps, factor=1.0, shift=0.0, after_step=lambda: None):
        def recompute():
            self.recomputed += 1
            return self.loss(x, shift)

        for _ in range(steps):
            x = torch.randn(256, WIDTH, device=DEVICE) * factor
            self.optimizer.zero_grad()
            self.scaler.scale(loss := self.loss(x, shift)).backward()
            given = {"loss": loss, "recompute": recompute} if self.guarded else {}
            self.scaler.step(self.optimizer, **given)
            self.scaler.update()
            after_step()
        return self

    def spoil(self, value):
        list(self.model.parameters())[-1].data.fill_(value)
        return self

    @property
    def state(self):
        moments = [t for entries in self.optimizer.state.values() for t in entries.values()]
        return [t.detach().cpu().clone() for t in (*self.model.state_dict().values(), *moments)]

    @property
    def store(self):
        return self.optimizer._engine._run.store

    @property
    def rollbacks(self):
        return [d for d in self.optimizer.decisions if d.action == "rollback"]


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_rolls_back_exactly(run, **twin):
    state = run.spoil(math.nan).train(1).state
    assert_same(state, Run(guarded=False, **twin).train(run.rollbacks[0].evidence["to_step"]).state)


@pytest.fixture(autouse=True)
def clean_device():
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def limit_memory(extra):
    """To the peak so far and this many bytes more."""
    if not hasattr(torch.cuda, "get_per_process_memory_fraction"):
        pytest.skip("before torch 2.6 the guard cannot read the limit")
    room = torch.cuda.max_memory_reserved() + extra
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    return room


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fp16", [False, True])
def test_idle_means_identical(fp16, fused):
    assert_same(*(Run(guard, fp16, fused).train(40).state for guard in (False, True)))


@pytest.mark.parametrize("placement", ["auto", "cpu", "cuda"])
def test_a_snapshot_is_exact_though_the_weights_are_swapped_straight_after_each_step(placement):
    def evaluate_an_average():
        weight = run.model[0].weight.data
        trained = weight.clone()
        weight.zero_()
        for _ in range(20):
            weight @ weight
        weight.copy_(trained)

    run = Run(snapshot_device=placement)
    assert_rolls_back_exactly(run.train(50, after_step=evaluate_an_average))


@pytest.mark.parametrize("placement", ["auto", "cuda"])
def test_nothing_is_written_to_memory_that_close_has_freed(placement):
    for steps in (1, 8, 9, 16, 17):
        Run(snapshot_device=placement).train(steps).optimizer.close()
        fresh = [torch.zeros(WIDTH, WIDTH, device=DEVICE) for _ in range(8)]
        torch.cuda.synchronize()
        assert not any(tensor.any() for tensor in fresh)


def test_host_memory_is_pinned_at_its_own_size_and_given_back():
    def resident():
        return psutil.Process().memory_info().rss

    like = torch.empty(2**28 + 2**20, dtype=torch.uint8, device=DEVICE)
    memory.on_host(1, like.device).copy_(like[:1])
    before = resident()
    block = memory.on_host(like.nbytes, like.device)
    assert block.copy_(like).is_pinned()
    assert resident() - before == pytest.approx(like.nbytes, rel=0.1)
    del block
    assert resident() - before < 0.1 * like.nbytes


def test_snapshots_on_the_host_and_their_comparisons_take_no_gpu_memory():
    def needs(guarded):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        run = Run(guarded, snapshot_device="cpu").train(40)
        run.train(10, shift=3.0)  # the shift sets off a comparison
        return torch.cuda.max_memory_allocated()

    assert needs(guarded=False) > needs(guarded=True) - 0.2 * STATE


def test_snapshots_on_the_gpu_leave_room_for_the_next_forward_pass():
    Run(guarded=False).train(3)
    gc.collect()
    limit_memory(2 * STATE)
    assert_rolls_back_exactly(Run(snapshot_device="cuda").train(80))


@pytest.mark.parametrize("placement", ["auto", "cuda"])
def test_a_run_may_grow_all_at_once_and_the_snapshots_then_leave(placement):
    limit = limit_memory(20 * STATE)
    run = Run(snapshot_device=placement).train(70)
    taken = run.store._taken()
    assert taken >= STATE
    torch.cuda.empty_cache()
    growth = int(0.85 * limit) - (torch.cuda.memory_reserved() - taken)
    torch.empty(growth, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(torch.cuda.OutOfMemoryError):  # as a search for the batch size does
        torch.empty(2 * limit, dtype=torch.uint8, device=DEVICE)
    assert run.train(16).store._taken() == 0
    assert_rolls_back_exactly(run)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_comparison_that_finds_no_damage_leaves_no_trace(fp16):
    plain, guarded = (Run(guard, fp16).train(60).train(30, shift=2.0) for guard in (False, True))
    assert guarded.recomputed and not guarded.rollbacks
    assert_same(guarded.state, plain.state)


def test_a_comparison_finds_finite_damage():
    run = Run().train(60).spoil(30.0).train(100)
    assert run.recomputed and run.rollbacks
    assert run.model[-1].bias.abs() < 1


def test_nan_batches_do_not_collapse_the_loss_scale():
    run = Run(fp16=True).train(30)
    scale = run.scaler.get_scale()
    run.train(25, math.nan).train(5)
    assert run.scaler.get_scale() >= scale / 32
    assert all(tensor.isfinite().all() for tensor in run.state)


@pytest.mark.parametrize("backend", ["nccl", None])
def test_nccl_with_one_rank(backend, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        ranks = Ranks(device=torch.device(DEVICE, torch.cuda.device_count() - 1))
        ranks.size = 2  # a lone rank would leave its collectives out
        assert ranks.sum(torch.ones(1, dtype=torch.float64)).item() == 1
        ranks.broadcast(torch.ones(1, dtype=torch.uint8, device=ranks.device), 0)
        ranks.size = 1
        assert_rolls_back_exactly(Run(wrap=nn.parallel.DistributedDataParallel).train(30))
    finally:
        dist.destroy_process_group()


def test_a_healthy_step_waits_for_the_gpu_once_even_if_it_takes_a_snapshot():
    run = Run().train(110)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            run.train(40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchroniz" in str(warning.message) for warning in caught) == 40
