"""What only a GPU can show: streams, pinned memory, fp16 and running out of memory."""

import math

import pytest
import torch
from torch import nn

from autoguard import GuardConfig, GuardedOptimizer
from tests.helpers import finite, first, same, spoil, state

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]
WIDTH = 2048  # wide enough that a copy is still running when the next step is queued


class Run:
    def __init__(self, guarded=True, fp16=False, fused=True, **config):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1)
        ).cuda()
        self.scaler = torch.amp.GradScaler("cuda", init_scale=2.0**20, enabled=fp16)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=fused)
        if guarded:
            config = GuardConfig(**config)
            self.optimizer = GuardedOptimizer(
                self.optimizer, self.model, config, scaler=self.scaler
            )

    def train(self, steps, factor=1.0):
        for _ in range(steps):
            x = torch.randn(64, WIDTH, device="cuda")
            self.optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16, enabled=self.scaler.is_enabled()):
                loss = nn.functional.mse_loss(self.model(x * factor).float(), x[:, :1])
            self.scaler.scale(loss).backward()
            if isinstance(self.optimizer, GuardedOptimizer):
                self.optimizer.observe(loss)
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    @property
    def state(self):
        return state(self.model, self.optimizer)

    @property
    def store(self):
        return self.optimizer._engine.actuator.store


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("fp16", [False, True])
def test_idle_means_identical(fp16, fused):
    plain, guarded = (Run(guard, fp16, fused).train(40).state for guard in (False, True))
    assert same(plain, guarded)


@pytest.mark.parametrize("placement", ["auto", "cpu", "cuda"])
def test_a_snapshot_taken_on_the_side_stream_is_exact(placement):
    expected = Run(guarded=False).train(32).state
    run = Run(snapshot_device=placement).train(50)
    spoil(run.model)
    run.train(1)
    assert first(run.optimizer, "rollback").evidence["to_step"] == 32
    assert same(run.state, expected)


def test_host_snapshots_are_pinned_and_the_newest_trusted_is_on_the_gpu_too():
    store = Run().train(30).store
    weights = [t for held in store._held.values() for t in held["weights 0"].tensors]
    assert all(tensor.is_pinned() for tensor in weights)
    assert store._mirror["weights 0"][0].is_cuda


def test_the_gpu_copy_is_given_up_when_the_peak_grows():
    run = Run().train(30)
    torch.empty(int(0.95 * torch.cuda.mem_get_info()[0]), dtype=torch.uint8, device="cuda")
    try:
        assert not run.train(10).store._mirror
    finally:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def test_running_out_of_gpu_memory_moves_snapshots_to_the_host():
    run = Run(snapshot_device="cuda").train(5)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 4 * 4 * WIDTH**2  # for the step, and one snapshot
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        assert run.train(140).store.placement == "cpu"
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_nan_batches_do_not_collapse_the_loss_scale():
    run = Run(fp16=True).train(30)
    scale = run.scaler.get_scale()
    run.train(25, math.nan).train(5)
    assert run.scaler.get_scale() >= scale / 32
    assert finite(run.state)


def test_a_healthy_step_waits_for_the_gpu_once():
    run = Run().train(10)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            run.train(40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("synchroniz" in str(warning.message) for warning in caught) == 40
