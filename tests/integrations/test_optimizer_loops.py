"""The plain loops that people really write."""

import math

import pytest
import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn, optim
from torch.optim import lr_scheduler, swa_utils

from autoguard import GuardedOptimizer, read_metrics
from tests.helpers import (
    CountingBackend,
    Lookup,
    actions,
    batch,
    clone,
    finite,
    first,
    load,
    loss_on,
    make_model,
    same,
    saved,
    spoil,
    state,
    train,
)


def roll_back(step, look, optimizer, damage):
    """Trains, damages and steps once more. Returns the state now, and at the rollback's target."""
    history = []
    for index in range(30):
        history.append(clone(look()))
        step(index)
    damage()
    step(30)
    to_step = first(optimizer, "rollback").evidence["to_step"]
    assert to_step > 0
    return look(), history[to_step]


def test_a_gan_rolls_back_as_a_whole():
    maker, critic = make_model(), nn.Linear(1, 1)
    one = GuardedOptimizer(optim.Adam(critic.parameters()), critic)
    two = GuardedOptimizer(optim.Adam(maker.parameters()), maker, share_with=one)
    history = []
    for index in range(21):
        if index == 20:
            spoil(maker)
        x, real = batch(index)
        for optimizer, sign in ((one, 1), (two, -1)):
            history.append(clone([critic.weight, critic.bias, maker[0].weight, maker[3].weight]))
            optimizer.zero_grad()
            scores = torch.cat([sign * critic(maker(x)), -critic(real)])
            (loss := nn.functional.softplus(scores).mean()).backward()
            optimizer.step(loss=loss)
    now = [critic.weight, critic.bias, maker[0].weight, maker[3].weight]
    assert same(now, history[first(two, "rollback").evidence["to_step"]])
    assert finite([state(critic, one), state(maker, two)])


@pytest.mark.parametrize("how", ["unfrozen", "added"])
def test_parameters_that_join_mid_run_are_covered(how):
    model = make_model()
    late = model[0].weight.requires_grad_(False)
    inner = optim.AdamW(model.parameters() if how == "unfrozen" else [model[3].weight])
    optimizer = GuardedOptimizer(inner, model)

    def step(index):
        if index == 27:
            late.requires_grad_(True)
        if index == 27 and how == "added":
            optimizer.add_param_group({"params": [late], "lr": 1e-3})
        train(model, optimizer, [index])

    def look():
        return dict(model.state_dict()), inner.state.get(late, {})

    def damage():
        assert optimizer.decisions == [] and inner.state[late]["step"] == 3
        late.data.fill_(math.nan)

    assert same(*roll_back(step, look, optimizer, damage))


def test_tied_weights_stay_tied_and_count_once(log):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 4), nn.Linear(4, 6, bias=False))
    model[1].weight = model[0].weight
    optimizer = GuardedOptimizer(optim.AdamW(model.parameters()), model, log_path=log)
    norms = []

    def step(index):
        optimizer.zero_grad()
        ids = torch.randint(6, (2, 64))
        (loss := nn.functional.cross_entropy(model(ids[0]), ids[1])).backward()
        norms.append(model[0].weight.grad.norm().item())
        optimizer.step(loss=loss)

    assert same(*roll_back(step, lambda: state(model, optimizer), optimizer, lambda: spoil(model)))
    assert model[1].weight is model[0].weight
    assert read_metrics(log)[0].grad_norm == pytest.approx(norms[0])


@pytest.mark.parametrize(
    "kind", [optim.SparseAdam, optim.Adagrad, lambda p: optim.SGD(p, momentum=0.5)]
)
def test_sparse_gradients(kind, log):
    torch.manual_seed(0)
    model = nn.Embedding(6, 4, sparse=True)
    optimizer = GuardedOptimizer(kind(model.parameters()), model, log_path=log)
    norms = []

    def step(index):
        optimizer.zero_grad()
        loss = model(torch.randint(6, (64,))).square().mean() * (math.nan if index == 3 else 1)
        loss.backward()
        norms.append(model.weight.grad.to_dense().norm().item())
        optimizer.clip_grad_norm_(0.1)
        optimizer.step(loss=loss)

    assert same(*roll_back(step, lambda: state(model, optimizer), optimizer, lambda: spoil(model)))
    assert actions(optimizer)[0] == (3, "skip")
    assert read_metrics(log)[0].grad_norm == pytest.approx(norms[0])


def test_missing_complex_empty_and_mixed_gradients(log):
    kinds = (torch.complex64, torch.float64, torch.bfloat16, torch.float16, torch.float32)
    used = [torch.ones(2, dtype=kind) for kind in kinds] + [torch.ones(0)]
    model = nn.ParameterList([*used, torch.ones(2)])
    optimizer = GuardedOptimizer(optim.SGD(model.parameters(), lr=2**-4), model, log_path=log)
    optimizer.step()
    for factor in (1.0, math.nan, 1.0):
        optimizer.zero_grad()
        (loss := factor * sum(param.real.sum() for param in model[:-1])).backward()
        optimizer.step(loss=loss)
    assert [param[0].item() for param in model if len(param)] == [0.875] * 5 + [1]
    assert read_metrics(log)[0].grad_norm == pytest.approx(10**0.5)


@pytest.mark.filterwarnings("ignore:.*shares no parameter")
def test_master_copies_under_accumulation():
    model = make_model().bfloat16()
    masters = [param.detach().float().requires_grad_() for param in model.parameters()]
    optimizer = GuardedOptimizer(optim.AdamW([*masters, torch.ones(1, requires_grad=True)]), model)

    def step(index):
        for x, y in map(batch, (2 * index, 2 * index + 1)):
            loss = nn.functional.mse_loss(model(x.bfloat16()).float(), y)
            (loss * (math.nan if index == 4 else 1)).backward()
            optimizer.observe(loss)
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad = param.grad.float()
        optimizer.step()
        model.zero_grad()
        for master, param in zip(masters, model.parameters(), strict=True):
            param.data.copy_(master)

    def look():
        return state(model, optimizer), masters

    assert same(*roll_back(step, look, optimizer, lambda: spoil(model)))
    assert actions(optimizer)[0] == (4, "skip")


def test_registered_state_rolls_back():
    model = make_model()
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9))
    optimizer = GuardedOptimizer(optim.AdamW(model.parameters()), model)
    optimizer.register_state("ema", average)

    def step(index):
        train(model, optimizer, [index])
        if index < 30:
            average.update_parameters(model)

    def damage():
        spoil(model)
        average.update_parameters(model)

    assert same(*roll_back(step, lambda: dict(average.state_dict()), optimizer, damage))


@pytest.mark.parametrize("setter", ["hand", "scheduler", "tensor"])
def test_a_cut_holds_whoever_sets_the_rate_and_across_a_resume(setter):
    def build():
        model = make_model()
        rate = torch.tensor(0.01) if setter == "tensor" else 0.01
        optimizer = GuardedOptimizer(optim.SGD(model.parameters(), lr=rate), model)
        return model, optimizer, lr_scheduler.LambdaLR(optimizer, schedule)

    def schedule(index):
        return 1.0 if index < 30 else 1e4

    def step(index):
        train(model, optimizer, [index])
        if setter == "hand":
            optimizer.param_groups[0]["lr"] = 0.01 * schedule(index + 1)
        else:
            scheduler.step()

    model, optimizer, scheduler = build()
    for index in range(60):
        step(index)
    cut = [d for d in optimizer.decisions if d.action == "lower_lr"][-1].lr_after
    stored = saved(model, optimizer, scheduler)
    model, optimizer, scheduler = load(build(), stored)
    for index in range(60, 63):
        before = model[3].weight.detach().clone()
        step(index)
        moved = (model[3].weight - before).norm() / model[3].weight.grad.norm()
        assert moved.item() == pytest.approx(cut, rel=0.01)
    assert cut < 0.1 and float(optimizer.param_groups[0]["lr"]) == pytest.approx(100)


@pytest.mark.parametrize("embedding", [False, True])
def test_the_guard_causes_no_recompile(embedding):
    model, backend = Lookup(), CountingBackend()
    if not embedding:
        model.table = nn.Linear(64, 4)
    optimizer = GuardedOptimizer(optim.AdamW(model.parameters()), model)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for index in range(45):
        if index == 28:
            spoil(model)
        optimizer.zero_grad()
        inputs = torch.randint(6, (64,)) if embedding else torch.randn(32, 64)
        loss = compiled(inputs).square().mean() * (math.nan if index == 12 else 1)
        loss.backward()
        optimizer.step(loss=loss)
    assert actions(optimizer)[:2] == [(12, "skip"), (28, "rollback")]
    assert backend.graphs == 1


@pytest.mark.parametrize("fp16", [False, True], ids=["fp32", "fp16"])
def test_fabric(fp16, log):
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=fp16)
    plugins = MixedPrecision("16-mixed", "cpu", scaler) if fp16 else None
    fabric, raw = Fabric(accelerator="cpu", devices=1, plugins=plugins), make_model()
    wrapper = GuardedOptimizer(optim.AdamW(raw.parameters()), raw, log_path=log, scaler=scaler)
    model, optimizer = fabric.setup(raw, wrapper)

    def step(index):
        optimizer.zero_grad()
        fabric.backward(loss := loss_on(model, index) * (math.nan if index == 3 else 1))
        optimizer.observe(loss)
        optimizer.clip_grad_norm_(0.05)
        optimizer.step()

    assert same(*roll_back(step, lambda: state(raw, wrapper), optimizer, lambda: spoil(raw)))
    assert actions(optimizer)[0] == (3, "skip") and 0.05 < read_metrics(log)[0].grad_norm < 20
    fabric.save(log.with_suffix(".ckpt"), {"model": model, "optimizer": optimizer})
    fabric.load(log.with_suffix(".ckpt"), {"model": model, "optimizer": optimizer})
    with pytest.raises(TypeError, match=r"before fabric\.setup"):
        GuardedOptimizer(fabric.setup_optimizers(optim.AdamW(raw.parameters())), raw)
