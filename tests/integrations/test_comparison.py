"""Evaluating a batch again gives true losses, and leaves no trace."""

import math
import random
from functools import partial

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from torch import nn, optim
from torch.nn.utils import prune

from autoguard import AutoGuard, GuardedOptimizer
from tests.helpers import (
    ENTRIES,
    CountingBackend,
    Job,
    actions,
    batch,
    clone,
    comparing,
    first,
    loss_on,
    make_model,
    make_trainer,
    same,
    spoil,
    state,
    train_with_recompute,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def guarded(model, **settings):
    return GuardedOptimizer(optim.AdamW(model.parameters(), lr=0.01), model, **settings)


def test_the_losses_are_those_of_the_live_and_the_old_weights():
    model = make_model().eval()
    with comparing({9}) as heard:
        train_with_recompute(model, guarded(model), range(10))
    loss, live, old = heard[9]
    assert live == loss and old == loss_on(make_model().eval(), 9).item() != live


def test_a_healthy_run_seldom_asks_and_a_setting_forbids_it():
    def count(**settings):
        model, calls = make_model(), []
        forward = lambda index: (calls.append(index), loss_on(model, index))[1]  # noqa: E731
        train_with_recompute(model, guarded(model, **settings), range(40), forward)
        return len(calls)

    assert count() == 40
    with comparing(range(40)):
        assert count(config={"recompute": False}) == 40 < count()


class Meter:
    total = 0.0


class Busy(nn.Module):
    """Its forward pass changes all that a training step is known to."""

    def __init__(self):
        super().__init__()
        self.net, self.teacher = make_model(), nn.Linear(4, 1).requires_grad_(False)
        self.register_buffer("queue", torch.zeros(2**17))
        self.register_buffer("replaced", torch.zeros(()))
        self.calls, self.seen, self.meters = 0, [], {"loss": Meter()}
        self.plain, self.generator = torch.zeros(()), torch.Generator().manual_seed(0)
        self.numpy, self.error = np.random.default_rng(0), torchmetrics.MeanSquaredError()

    def forward(self, x, y):
        noise = random.random() + np.random.rand() + self.numpy.random()
        noise += torch.rand((), generator=self.generator)
        out = self.net(x + noise / 100)
        loss = nn.functional.mse_loss(out, y) * (1 + self.calls / 1000)
        self.calls += 1
        self.seen.append(self.calls)
        self.meters["loss"].total += loss.item()
        self.error.update(out.detach(), y)
        self.queue[self.calls] = loss.detach()
        self.replaced = self.replaced + 1
        self.plain += 1
        self.teacher.weight.data.mul_(0.9)
        self.teacher.bias.data = self.teacher.bias.data * 0.9
        return loss

    def everything(self):
        own = self.calls, self.seen, self.meters["loss"].total, self.plain, self.error.compute()
        streams = random.random(), np.random.rand(), self.numpy.random(), torch.rand(())
        return clone([dict(self.state_dict()), own, streams, self.generator.get_state()])


@pytest.mark.parametrize("how", ["step", "observe", "closure", "compute_loss"])
def test_a_plain_loop_keeps_no_trace(how):
    def run(guard):
        pl.seed_everything(0, verbose=False)
        model, other = Busy(), nn.BatchNorm1d(4)
        optimizer = guarded(model) if guard else optim.AdamW(model.parameters(), lr=0.01)
        outside, metric, norms = torch.Generator().manual_seed(1), torchmetrics.SumMetric(), []

        def forward():
            metric.update(torch.rand((), generator=outside))
            return model(other(batch(index)[0]), batch(index)[1])

        def closure():
            optimizer.zero_grad()
            other.zero_grad(set_to_none=False)
            (loss := forward()).backward()
            assert model.net[0].weight.grad.norm() >= 0
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            return loss

        for index in range(8):  # noqa: B007
            if not guard or how == "closure":
                optimizer.step(closure)
            elif how == "compute_loss":
                optimizer.zero_grad()
                other.zero_grad()
                (loss := optimizer.compute_loss(forward)).backward()
                optimizer.clip_grad_norm_(0.5)
                optimizer.step(loss=loss)
            elif how == "observe":
                optimizer.observe(closure(), recompute=forward)
                optimizer.step()
            else:
                optimizer.step(loss=closure(), recompute=forward)
            norms += [param.grad.clone() for param in (*model.net.parameters(), other.weight)]
        outsiders = dict(other.state_dict()), outside.get_state(), metric.compute()
        return model.everything(), state(model, optimizer), norms, outsiders

    with comparing(range(8)) as heard:
        assert same(run(True), run(False))
    assert len(heard) == 8 and all(heard.values())
    assert heard[0][1] == heard[0][2]  # the same weights meet the same noise and the same counter


class Logging(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Busy()

    def training_step(self, data):
        loss = self.model(data.pop("x"), data.pop("y"))
        self.log_dict({"loss": loss}, on_step=True, on_epoch=True, batch_size=64)
        self.logger.log_metrics({"by hand": loss.item()}, self.global_step)
        return {"loss": loss}

    def configure_optimizers(self):
        return optim.AdamW(self.model.net.parameters())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_lightning_keeps_no_trace(accumulate, tmp_path):
    def run(*guard):
        pl.seed_everything(0, verbose=False)
        module, logger = Logging(), CSVLogger(tmp_path, flush_logs_every_n_steps=10**6)
        rows = []
        logger.log_metrics = lambda metrics, step: rows.append(metrics)
        options = {"accumulate_grad_batches": accumulate, "log_every_n_steps": 1}
        data = (dict(zip("xy", batch(index), strict=True)) for index in range(8))
        make_trainer(tmp_path, *guard, logger=logger, **options).fit(module, data)
        return module.model.everything(), [row for row in rows if "autoguard/risk" not in row]

    with comparing(range(8)) as heard:
        assert same(run(AutoGuard()), run())
    assert len(heard) == 8 // accumulate and all(heard.values())


@pytest.mark.parametrize("precision", ["bf16-mixed", "fp16"])
def test_mixed_precision_under_lightning(precision, tmp_path):
    make = partial(Job, 8, precision=precision, accumulate=2, keep_history=False)
    with comparing(range(4)) as heard:
        job = make().run("callback", tmp_path)
    assert same(job.end, make().run("callback", tmp_path, guarded=False).end)
    assert heard[3][1] == pytest.approx(heard[3][0], rel=0.5) and heard[3][1] != heard[3][2]


def test_a_step_inside_autocast_sees_no_stale_casts():
    def run(optimizer_of):
        model = make_model()
        optimizer = optimizer_of(model)
        for index in range(6):
            with torch.autocast("cpu", torch.bfloat16):
                train_with_recompute(model, optimizer, [index])
        return state(model, optimizer)

    with comparing(range(6)) as heard:
        assert same(run(guarded), run(lambda model: optim.AdamW(model.parameters(), lr=0.01)))
    assert heard[5][1] != heard[5][2]


def test_a_step_that_differentiates_inside_itself():
    def penalised(index):
        x = batch(index)[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    model = make_model().eval()
    with comparing({3}) as heard:
        train_with_recompute(model, guarded(model), range(4), penalised)
    assert heard[3][0] == heard[3][1] != heard[3][2]


@pytest.mark.skipif(not hasattr(torch.compiler, "set_stance"), reason="needs torch 2.6")
def test_a_compiled_model_is_not_compiled_again():
    model, backend = make_model(), CountingBackend()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with comparing(range(5)) as heard:
        train_with_recompute(compiled, guarded(model), range(5))
    assert backend.graphs == 1 and len(heard) == 5 and all(heard.values())


@pytest.mark.parametrize("trouble", ["memory", "new batch"])
def test_a_comparison_that_fails_changes_nothing_and_is_given_up(trouble, caplog):
    def again():
        loss = loss_on(model, next(later))
        if trouble == "memory":
            raise torch.cuda.OutOfMemoryError("no room")
        return loss

    plain, model, later = make_model(), make_model(), iter(range(100, 200))
    torch.manual_seed(1)
    train_with_recompute(plain, optim.AdamW(plain.parameters(), lr=0.01), range(8))
    torch.manual_seed(1)
    optimizer = guarded(model)
    with comparing(range(8)) as heard:
        for index in range(8):
            optimizer.zero_grad()
            (loss := loss_on(model, index)).backward()
            optimizer.step(loss=loss, recompute=again)
    assert same(state(model), state(plain)) and set(heard.values()) == {None} and len(heard) <= 3
    assert caplog.text.count("could not evaluate a batch again") == 1


def test_damage_is_told_from_bad_batches():
    def forward(index):
        return loss_on(model, index) * (1e6 if 30 <= index < 34 else 1)

    model = make_model()
    optimizer = guarded(model)
    train_with_recompute(model, optimizer, range(50), forward)
    assert {action for _, action in actions(optimizer)} == {"skip"}
    spoil(model, 300.0)
    train_with_recompute(model, optimizer, range(50, 60), forward)
    done = {action for _, action in actions(optimizer)}
    assert "rollback" in done and loss_on(model, 0) < 2


def test_a_bad_micro_batch_that_is_gone_does_not_condemn_the_weights(tmp_path):
    job = Job(80, accumulate=2, factors=dict.fromkeys(range(60, 70, 2), 1e6), keep_history=False)
    assert {action for _, action in actions(job.run("callback", tmp_path).guard)} == {"skip"}


@pytest.mark.parametrize("entry", ENTRIES)
def test_no_rollback_crosses_an_announced_change(entry, tmp_path):
    class Changed(Job):
        def before(self, index):
            if index == 40:
                self.guard.expect_change("a new head")
                self.model[3].weight.data.fill_(2.0)
            super().before(index)

    job = Changed(60, spoil_at={55: math.nan}).run(entry, tmp_path)
    said, rollback = job.guard.decisions[0], first(job.guard, "rollback")
    assert (said.step, said.action) == (40, "rebaseline") and "a new head" in said.message
    assert rollback.evidence["to_step"] >= 40
    assert job.model[3].weight.min() > 1.5


def test_pruning_and_edits_in_a_plain_loop_need_no_call():
    model = make_model()
    optimizer = guarded(model)
    train_with_recompute(model, optimizer, range(30))
    for start in (30, 45):
        prune.l1_unstructured(model[0], "weight", 0.5)
        train_with_recompute(model, optimizer, range(start, start + 15))
    with torch.no_grad():
        model[3].weight.fill_(1.0)
    train_with_recompute(model, optimizer, range(60, 75))
    spoil(model)
    train_with_recompute(model, optimizer, range(75, 77))
    assert [d.step for d in optimizer.decisions if d.action == "rollback"] == [75]
    assert model[0].weight_mask.sum() == 8 and model[3].weight.min() > 0.7


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model[0], optimizer, initial_denom_lr=1)


@pytest.mark.parametrize(
    "callback", [partial(callbacks.ModelPruning, "l1_unstructured", amount=0.6), Thaw]
)
def test_lightnings_pruning_and_fine_tuning_need_no_call(callback, tmp_path):
    def run(*guard):
        job = Job(30, lambda ps: optim.AdamW([p for p in ps if p.requires_grad], lr=0.01))
        job.keep_history = False
        job.fit(tmp_path, callback(), *guard, max_epochs=3)
        return state(job.model)

    assert same(run(AutoGuard()), run())
