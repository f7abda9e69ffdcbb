"""What only one rank sees or does must never leave the others waiting."""

import math
import os
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from autoguard import AutoGuard, GuardedOptimizer, read_metrics
from autoguard.diagnose import checks
from tests.distributed import jobs
from tests.distributed.jobs import Job, agreed, local
from tests.distributed.launch import gather, on_ranks
from tests.distributed.test_lightning import Module, fit
from tests.helpers import assert_same, first, in_step, load, loss_on, saved, train_with_recompute
from tests.interleaving import Interleaving


@on_ranks(2)
def test_any_interleaving_changes_only_what_is_logged_and_loses_no_edit():
    for seed in range(3):
        Interleaving(seed).run(120)


@on_ranks(2)
def test_a_save_from_a_signal_that_finds_the_ranks_on_either_side_of_the_step(tmp_path):
    class Signalled(Module):
        def on_before_optimizer_step(self, optimizer):
            if self.global_step == 2:
                send = partial(os.kill, os.getpid(), signal.SIGUSR1)
                send() if self.global_rank else in_step(optimizer, send)

    module, path = Signalled("ddp"), tmp_path / "requeue.ckpt"
    signal.signal(signal.SIGUSR1, lambda *_: module.trainer.save_checkpoint(path))
    fit(module, tmp_path, AutoGuard(), steps=5)
    assert path.exists() and module.global_step == 5


@on_ranks(2)
def test_gradients_that_pile_up_on_one_rank_are_reported_by_all():
    job = Job("ddp")
    if dist.get_rank():
        job.optimizer.zero_grad = lambda: None
    job.train(10)
    assert len(agreed(job.optimizer.decisions)) == 1
    assert job.optimizer.decisions[0].reason == "uncleared_gradients"


@on_ranks(2)
def test_a_comparison_over_uneven_micro_batches():
    model = nn.Linear(4, 1)
    guard = GuardedOptimizer(optim.SGD(model.parameters(), 0.01), model)
    for index in range(40):
        guard.zero_grad()
        for part in range(1 + dist.get_rank()):
            forward = partial(lambda i: loss_on(model, i) * (1e6 if 30 <= i < 35 else 1), index)
            (loss := forward()).backward()
            guard.observe(loss, None if part else forward)
        guard.step()
    assert [action for _, action, _ in agreed(guard.decisions)] == ["skip"] * 5


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
@on_ranks(2)
def test_an_edit_on_one_rank_is_one_for_all(layout):
    job = Job(layout).train(30)
    job.spoil_a_weight(3.0)
    edited = job.state()
    in_step(job.inner, partial(job.spoil_a_weight, math.nan))
    job.train(2)
    assert agreed(job.optimizer.decisions)[-1][:2] == (31, "rollback")
    assert_same(job.state(), edited)


@on_ranks(2)
def test_join_is_refused_whenever_it_begins():
    job = Job("ddp").train(2)
    job.model.join()
    with pytest.raises(RuntimeError, match="cannot protect DDP's join"):
        job.step(torch.ones(()))


@on_ranks(2)
def test_one_rank_alone_may_ask_for_a_distributed_state_before_training():
    job = Job("ddp")
    if dist.get_rank():
        assert get_optimizer_state_dict(job.model, job.optimizer)["state"]
    assert agreed(job.train(2).optimizer.decisions) == []


@on_ranks(2)
def test_a_check_that_fails_on_one_rank_fails_on_all():
    del os.environ["AUTOGUARD_RAISE"]
    if dist.get_rank():
        checks.huge_parameter = lambda _: 1 / 0
    job = Job("ddp").train(3)
    assert [d.reason for d in job.optimizer.decisions] == ["internal_error"]


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
@on_ranks(2)
def test_torchs_own_clip_does_not_hide_the_norm(layout, log):
    job = Job(layout, log_path=log)
    loss = job.backward()
    nn.utils.clip_grad_norm_(job.params, 1e-3)
    job.step(loss)
    job.optimizer.close()
    dist.barrier()
    assert read_metrics(log)[0].grad_norm == pytest.approx(jobs.reference(layout)[1], rel=1e-4)


@on_ranks(2)
def test_two_optimizers_share_a_step():
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    one = GuardedOptimizer(optim.SGD([model.module.weight], 0.01), model)
    other = GuardedOptimizer(optim.Adam([model.module.bias]), model, share_with=one)
    for index in range(24):
        model.zero_grad()
        factor = math.nan if (index, dist.get_rank()) == (20, 1) else 1
        (loss := loss_on(model, index) * factor).backward()
        one.step(loss=loss)
        other.step(loss=loss)
    assert agreed(one.decisions) == [(20, "skip", 1)] and model.module.bias.isfinite()


@on_ranks(2)
def test_the_first_rank_alone_saves_a_snapshot_that_is_divided_among_all():
    def build():
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(4, 160), nn.Tanh(), nn.Linear(160, 160), nn.Linear(160, 1))
        model = nn.parallel.DistributedDataParallel(net)
        return model, GuardedOptimizer(optim.Adam(model.parameters(), 1e-3), model)

    def train(model, guard, steps):
        for index in steps:
            history[index] = [local(param).clone() for param in model.parameters()]
            train_with_recompute(model, guard, [index])

    (model, guard), history = build(), {}
    train(model, guard, range(30))
    in_step(guard, lambda: model.module[3].bias.add_(30))
    train(model, guard, range(30, 32))
    stored = None if dist.get_rank() else saved(model, guard)
    model, guard = load(build(), gather(stored)[0])
    train(model, guard, range(32, 36))
    rollback = first(guard, "rollback")
    assert rollback.evidence["to_step"] < 30
    assert_same(history[rollback.step + 1], history[rollback.evidence["to_step"]])
