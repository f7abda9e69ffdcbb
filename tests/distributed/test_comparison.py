"""Comparisons, errors and full disks on several ranks: all act alike, and none is left waiting."""

import math
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import nn

from autoguard import AutoGuard, GuardedOptimizer, TrainingDiverged
from autoguard.measure import gradients
from tests import helpers
from tests.distributed import jobs
from tests.distributed.jobs import Job, agreed
from tests.distributed.launch import gather, on_ranks
from tests.distributed.test_lightning import Module, fit
from tests.helpers import assert_same, comparing, probing, vouching_for_the_start


def forward(job, step):
    ids, x, y = jobs.batch(step, jobs.data_part(job.layout, dist.get_rank()))
    return nn.functional.mse_loss(job.model(ids, x), y)


def train(job, steps):
    for step in range(steps):
        job.optimizer.step(loss=job.backward(), recompute=partial(forward, job, step))
    return job


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tp"])
@on_ranks(2)
def test_a_comparison_is_true_and_one_that_fails_on_one_rank_fails_on_all(layout):
    def run_out_of_memory(*_):
        if dist.get_rank() and job.steps == 3 and not torch.is_grad_enabled():
            raise torch.cuda.OutOfMemoryError

    job = Job(layout)
    getattr(job.model, "module", job.model).norm.register_forward_hook(run_out_of_memory)
    with comparing({1, 2, 4}) as heard:
        train(job, 6)
    assert gather(heard)[0] == heard and heard[2] is None
    loss, live, old = heard[4]
    assert live == pytest.approx(loss) and old != live
    assert_same(job.state(), Job(layout, guarded=False).train(6).state())


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "tp"])
@on_ranks(2)
def test_the_slope_of_a_true_loss_is_one_on_every_rank(layout):
    with probing({2, 3}) as readings:
        job = train(Job(layout), 5)
    assert gather(readings)[0] == readings == pytest.approx([1, 1], abs=0.1)
    assert_same(job.state(), Job(layout, guarded=False).train(5).state())


@on_ranks(2)
def test_a_closure_leaves_ddps_buffers_and_buckets_as_they_would_be():
    def run(guarded):
        model = nn.parallel.DistributedDataParallel(
            helpers.make_model(), gradient_as_bucket_view=True
        )
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer = GuardedOptimizer(optimizer, model.module) if guarded else optimizer

        def closure():
            optimizer.zero_grad(set_to_none=False)
            (loss := helpers.loss_on(model, 2 * step + dist.get_rank())).backward()
            dist.all_reduce(loss := loss.detach())
            return loss

        for step in range(5):  # noqa: B007
            optimizer.step(closure)
        return helpers.state(model, optimizer)

    with comparing({0, 1, 3}) as heard:
        assert helpers.same(run(True), run(False))
    assert len(heard) == 3 and all(heard.values())


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_lightning_compares_without_a_trace(layout, tmp_path):
    with comparing({1, 3}) as heard:
        guarded = fit(Module(layout), tmp_path, AutoGuard(), steps=5)
    assert heard[3][1] == pytest.approx(heard[3][0])
    assert_same(guarded.weights(), fit(Module(layout), tmp_path, steps=5).weights())


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_the_vouched_state_is_lent_on_all_ranks(layout):
    start, job = Job(layout, guarded=False).state(), Job(layout).train(3)
    with vouching_for_the_start():
        if not dist.get_rank():
            job.optimizer.state_dict()  # one rank may save alone
        with job.optimizer.trusted_state():
            assert_same(job.state(), start)
    assert_same(job.train(2).state(), Job(layout, guarded=False).train(5).state())


@on_ranks(2)
def test_an_error_of_the_guards_own_on_one_rank_is_logged_by_all():
    del os.environ["AUTOGUARD_RAISE"]
    job = Job("ddp").train(2)
    with mock.patch.object(gradients, "own_norm", side_effect=TypeError) as broken:
        if not dist.get_rank():
            broken.side_effect, broken.return_value = None, torch.ones(())
        job.train(1)
    job.train(3)
    assert agreed(job.optimizer.decisions) == [(2, "warn", None)]
    assert_same(job.state(), Job("ddp", guarded=False).train(6).state())


@on_ranks(2)
def test_a_numerical_error_on_one_rank_rises_with_a_diagnosis_and_a_checkpoint(log):
    job = Job("ddp", log_path=log).train(3)
    if dist.get_rank():
        with pytest.raises(ValueError, match="Expected parameter") as caught:
            job.optimizer.step(
                lambda: torch.distributions.Normal(torch.tensor(math.nan), 1.0, True)
            )
        (saved,) = log.parent.glob("*-rank1.ckpt")
        assert (
            "Likely cause" in caught.value.__notes__[0] and str(saved) in caught.value.__notes__[0]
        )
        assert_same(torch.load(saved, weights_only=True)["model"], job.model.state_dict())


@on_ranks(2)
def test_every_rank_raises_the_diagnosis_when_the_disk_is_full(tmp_path):
    full = mock.patch.object(TorchCheckpointIO, "save_checkpoint", side_effect=OSError(28, "full"))
    with full, pytest.raises(TrainingDiverged) as caught:
        fit(Module("ddp", nan_batches=[2]), tmp_path, AutoGuard({"mode": "stop"}), steps=4)
    assert caught.value.checkpoint_path is None
