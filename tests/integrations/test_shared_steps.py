"""One backward pass is one step, whatever optimizers it feeds and however they are put together."""

import math
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn, optim

from autoguard import AutoGuard, GuardedOptimizer, read_metrics
from tests.helpers import (
    actions,
    clone,
    finite,
    first,
    in_step,
    loss_on,
    make_model,
    make_trainer,
    same,
    spoil,
    state,
    total_norm,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def optimizers_of(model):
    return optim.AdamW([model[0].weight], 3e-3), optim.SGD([model[3].weight], 0.01, 0.5)


class Pair:
    """Two optimizers on one loss. `history` has the state before each step."""

    def __init__(self, guarded=True, scale=None, loss_to=(0, 1), **settings):
        self.model, self.loss_to, self.history = make_model(), loss_to if guarded else (), []
        self.inner = self.optimizers = optimizers_of(self.model)
        self.scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
        if guarded:
            self.guard = GuardedOptimizer(self.inner[0], self.model, **settings)
            self.optimizers = (
                self.guard,
                GuardedOptimizer(self.inner[1], self.model, share_with=self.guard),
            )

    def train(self, steps, factors=None, after_backward=lambda index: None):
        for index in range(len(self.history), len(self.history) + steps):
            self.history.append(state(self.model, *self.inner))
            self.model.zero_grad()
            loss = loss_on(self.model, index) * (factors or {}).get(index, 1)
            self.scaler.scale(loss).backward()
            after_backward(index)
            for place, optimizer in enumerate(self.optimizers):
                self.scaler.step(optimizer, **{"loss": loss} if place in self.loss_to else {})
            self.scaler.update()
        return self


@pytest.mark.parametrize("scale", [None, 8.0])
def test_idle_is_identical_and_a_step_has_the_whole_norm(scale, log):
    def note(_):
        norms.append(total_norm(p.grad for p in pair.model.parameters()) / (scale or 1))

    pair, norms = Pair(scale=scale, log_path=log), []
    pair.train(20, after_backward=note).guard.close()
    assert same(pair.history, Pair(False, scale).train(20).history)
    assert [row.grad_norm for row in read_metrics(log)] == pytest.approx(norms, rel=1e-4)


@pytest.mark.parametrize("loss_to", [(0,), (0, 1)])
@pytest.mark.parametrize(("at", "factor"), [(0, math.nan), (30, math.nan), (30, 1e7)])
def test_a_bad_batch_is_skipped_once_by_both(at, factor, loss_to):
    pair = Pair(loss_to=loss_to).train(33, {at: factor})
    assert actions(pair.guard) == [(at, "skip")] and same(pair.history[at], pair.history[at + 1])


def test_a_nan_in_the_second_gradient_stops_the_first_update_too():
    pair = Pair()
    pair.train(8, after_backward=lambda i: i == 5 and pair.model[3].weight.grad.fill_(math.nan))
    assert actions(pair.guard) == [(5, "skip")] and same(pair.history[5], pair.history[6])


def test_a_snapshot_holds_both_updates_of_its_step():
    pair = Pair().train(50)
    in_step(pair.inner[1], partial(spoil, pair.model))
    pair.train(3)
    assert same(pair.history[51], pair.history[first(pair.guard, "rollback").evidence["to_step"]])


@pytest.mark.parametrize("layer", [0, 3])
def test_an_overflow_stays_the_scalers_business_and_damage_is_still_found(layer):
    def run(guarded):
        pair = Pair(guarded, 8.0, loss_to=(0,))
        weight = pair.model[layer].weight
        return pair.train(60, after_backward=lambda i: i == 1 and weight.grad.fill_(math.inf))

    pair = run(True)
    assert same(pair.history, run(False).history) and pair.guard.decisions == []
    pair.inner[0].param_groups[0]["lr"] = pair.inner[1].param_groups[0]["lr"] = 1e-5
    in_step(pair.inner[1], partial(spoil, pair.model, 3.0))
    assert first(pair.train(150).guard, "rollback")


def test_nan_losses_do_not_collapse_the_scale():
    pair = Pair(scale=1024.0, loss_to=(0,)).train(200, dict.fromkeys(range(20, 200, 6), math.nan))
    assert pair.scaler.get_scale() >= 1024 / 32


def test_a_cut_holds_for_both():
    pair = Pair().train(40)
    for optimizer in pair.inner:
        optimizer.param_groups[0]["lr"] *= 1e4
    pair.train(40)
    assert first(pair.guard, "lower_lr") and loss_on(pair.model, 0) < 2


def test_two_losses_make_two_steps_even_if_both_passes_come_first(log):
    nets = make_model(), make_model()
    one = GuardedOptimizer(optim.SGD(nets[0].parameters(), 0.01), nets[0], log_path=log)
    other = GuardedOptimizer(optim.SGD(nets[1].parameters(), 0.01), nets[1], share_with=one)
    for index in range(4):
        losses = loss_on(nets[0], index), 10 * loss_on(nets[1], index)
        for net, loss in zip(nets, losses, strict=True):
            net.zero_grad()
            loss.backward()
        one.step(loss=losses[0])
        other.step(loss=losses[1])
    one.close()
    assert [row.loss > 5 for row in read_metrics(log)] == [False, True] * 4


def test_lightnings_manual_optimization(tmp_path):
    class Manual(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization, self.history = make_model(), False, []

        def configure_optimizers(self):
            return optimizers_of(self.net)

        def training_step(self, index):
            self.history.append(clone(self.state_dict()))
            self.zero_grad()
            self.manual_backward(loss_on(self.net, index) * (1e7 if index == 30 else 1))
            for optimizer in self.optimizers():
                optimizer.step()

    make_trainer(tmp_path, guard := AutoGuard()).fit(module := Manual(), range(32))
    assert actions(guard) == [(30, "skip")] and same(module.history[30], module.history[31])


class Combined(optim.Optimizer):
    def __init__(self, parts):
        self.parts = dict(enumerate(parts))
        super().__init__([group for part in parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts.values():
            part.step()


def test_the_optimizers_inside_a_combined_one_are_checked_and_rolled_back():
    model, history = make_model(), []
    parts = optimizers_of(model)
    guard = GuardedOptimizer(Combined(parts), model)
    for index in range(30):
        history.append(state(model, *parts))
        train(model, guard, [index])
    parts[0].state[model[0].weight]["exp_avg_sq"].fill_(math.inf)
    assert guard.ensure_finite()
    assert same(state(model, *parts), history[first(guard, "rollback").evidence["to_step"]])


class Climbing(optim.SGD):
    """Sharpness-aware: its gradient is that of weights a little uphill."""

    @torch.no_grad()
    def step(self, closure):
        params = self.param_groups[0]["params"]
        moves = [0.01 * param.grad.sign() for param in params]
        for param, move in zip(params, moves, strict=True):
            param.data += move
        with torch.enable_grad():
            loss = closure()
        for param, move in zip(params, moves, strict=True):
            param.data -= move
        super().step()
        return loss


class Ordinary(optim.SGD):
    def step(self, closure):
        return super().step(closure)


@pytest.mark.parametrize("kind", [Climbing, Ordinary])
def test_a_closure_is_called_as_often_as_without_the_guard_and_is_still_judged(kind):
    def run(guarded, nan_at=None):
        model, calls = make_model(), []
        optimizer = kind(model.parameters(), 0.01)
        optimizer = GuardedOptimizer(optimizer, model) if guarded else optimizer
        for index in range(10):

            def closure(index=index):
                calls.append(index)
                optimizer.zero_grad()
                (loss := loss_on(model, index) * (math.nan if index == nan_at else 1)).backward()
                return loss

            if kind is Climbing:
                closure()
            optimizer.step(closure)
        return state(model), calls, optimizer

    assert same(run(True)[:2], run(False)[:2])
    weights, _, guard = run(True, nan_at=5)
    assert finite(weights) and actions(guard) == [(5, "skip")]


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize("clip", ["torch", "wrapper"])
def test_any_clip_gives_torchs_bits_and_the_log_has_the_norm_before_it(clip, scale, log):
    def run(guarded):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(7)), nn.Linear(4, 1))
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        optimizer, norms = optim.AdamW(groups), []
        scaler = torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))
        optimizer = GuardedOptimizer(optimizer, model, log_path=log) if guarded else optimizer
        for index in range(30):
            optimizer.zero_grad()
            scaler.scale(loss_on(model, index)).backward()
            scaler.unscale_(optimizer)
            own = guarded and clip == "wrapper"
            by = (
                optimizer.clip_grad_norm_
                if own
                else partial(nn.utils.clip_grad_norm_, model.parameters())
            )
            norms.append(float(by(0.5 if index < 15 else 1e-3)))
            scaler.step(optimizer)
            scaler.update()
        return state(model), norms

    plain = run(False)
    assert same(run(True), plain)
    assert [row.grad_norm for row in read_metrics(log)] == pytest.approx(plain[1], rel=1e-4)


def test_a_division_of_the_gradients_is_no_clip(log):
    model, norms = make_model(), []
    guard = GuardedOptimizer(optim.AdamW(model.parameters()), model, log_path=log)
    for index in range(12):
        guard.zero_grad()
        loss_on(model, index).backward()
        for param in model.parameters():
            param.grad /= 100 + 7 * index
        norms.append(total_norm(param.grad for param in model.parameters()))
        guard.step()
    guard.close()
    assert [row.grad_norm for row in read_metrics(log)] == pytest.approx(norms, rel=1e-4)


def test_only_a_scaler_takes_the_wrapper_for_a_fused_optimizer():
    model = make_model()
    for fused in (False, True):
        guard = GuardedOptimizer(optim.AdamW(model.parameters(), fused=fused), model)
        assert guard._step_supports_amp_scaling is fused
