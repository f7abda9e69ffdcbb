"""The wrapper under `accelerator.prepare`."""

import math

import pytest
import torch
from torch import nn

from autoguard import GuardedOptimizer, read_metrics
from tests.accelerators import reset_accelerate
from tests.helpers import actions, assert_same, finite

accelerate = pytest.importorskip("accelerate")

PRECISIONS = ["no", "bf16", "fp16"]
pytestmark = pytest.mark.usefixtures("forget_accelerators")


class Run:
    def __init__(self, precision="no", guarded=True, fused=False, log=None):
        reset_accelerate()
        self.accelerator = accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        if precision == "fp16":  # on a CPU, accelerate makes no scaler
            accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
            accelerator.native_amp = True
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, fused=fused)
        self.guard = None
        if guarded:
            optimizer = self.guard = GuardedOptimizer(
                optimizer, model, log_path=log, scaler=accelerator.scaler
            )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        self.parts = accelerator.prepare(model, optimizer, scheduler)
        self.losses, self.norms = [], []

    def train(self, steps, fill=0.0):
        accelerator, (model, optimizer, scheduler) = self.accelerator, self.parts
        for _ in range(2 * steps):
            x = torch.randn(16, 4)
            with accelerator.accumulate(model):
                loss = nn.functional.mse_loss(model(x + fill), x[:, :1])
                accelerator.backward(loss)
                self.losses.append(loss.item())
                if self.guard:
                    self.guard.observe(loss)
                if accelerator.sync_gradients and self.guard:
                    self.guard.clip_grad_norm_(0.1)
                elif accelerator.sync_gradients:
                    self.norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1).item())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        return self

    def state(self):
        model, optimizer, _ = self.parts
        moments = [t for entry in optimizer.state.values() for t in entry.values()]
        return [tensor.clone() for tensor in (*model.state_dict().values(), *moments)]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fused", [False, True])
def test_idle_is_identical_and_reads_the_true_loss_and_norm(precision, fused, log):
    plain = Run(precision, guarded=False, fused=fused).train(8)
    guarded = Run(precision, fused=fused, log=log).train(8)
    assert_same(guarded.state(), plain.state())
    guarded.guard.close()
    row = read_metrics(log)[0]
    assert (row.loss, row.grad_norm) == pytest.approx((sum(plain.losses[:2]) / 2, plain.norms[0]))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_nan_batch_is_a_real_skip(precision):
    run = Run(precision).train(4)
    before = run.state()
    assert_same(run.train(1, math.nan).state(), before)
    assert finite(run.train(2).state())
    assert actions(run.guard) == [(4, "skip")]


def test_save_state_carries_the_guard(tmp_path):
    first = Run().train(4).train(1, math.nan)
    first.accelerator.save_state(tmp_path)
    second = Run()
    second.accelerator.load_state(tmp_path)
    second.train(2).train(1, math.nan)
    (decision,) = second.guard.decisions
    assert (decision.step, decision.run_id) == (7, first.guard.decisions[0].run_id)
    assert finite(second.state())
