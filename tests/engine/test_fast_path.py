"""The fast path is a shortcut: with it or without, the run and its log are the same."""

import math
import random
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim

from autoguard import Decision, GuardedOptimizer, read_metrics
from autoguard.decide.policy import Policy
from autoguard.engine import fast_path
from tests.act.test_snapshots import HostReads
from tests.helpers import finite, in_step, loss_on, make_model, same, spoil, state


def eventful_run(seed, log, steps=330):
    """Spikes, bad batches, a change of data, a jump of the rate and a clamp, at random steps."""
    chance, model = random.Random(seed), make_model()
    inner = chance.choice([optim.Adam, partial(optim.SGD, momentum=0.5)])(model.parameters(), 5e-3)
    guard = GuardedOptimizer(inner, model, log_path=log)
    factors = {chance.randrange(20, steps): f for f in (math.nan, 1.5, 1.7, 3.0, 1e5)}
    shift_at, jump_at = chance.randrange(60, 2 * steps), chance.randrange(150, 2 * steps)
    for index in range(steps):
        inner.param_groups[0]["lr"] = 5e-3 * min(1, index / 40) * (150 if index > jump_at else 1)
        factor = factors.get(index, 1.0) * (1.6 if index > shift_at else 1)
        forward = partial(lambda index, factor: factor * loss_on(model, index), index, factor)
        guard.zero_grad()
        (loss := forward()).backward()
        if seed % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        guard.step(loss=loss, recompute=forward)
        if seed % 3 == 0:
            model[0].weight.data.clamp_(-0.4, 0.4)
    guard.close()
    said = [(d.step, d.action, d.reason) for d in guard.decisions]
    rows = [(m.step, repr(m.loss), repr(m.grad_norm), m.risk, m.lr) for m in read_metrics(log)]
    return state(model, inner), said, rows


@pytest.mark.parametrize("seed", range(8))
def test_it_changes_no_weight_no_decision_and_no_logged_number(seed, tmp_path, monkeypatch):
    accepted, accept = [], Policy.accept
    monkeypatch.setattr(Policy, "accept", lambda *given: accepted.append(1) or accept(*given))
    fast = eventful_run(seed, tmp_path / "fast.jsonl")
    monkeypatch.setattr(Policy, "bounds", lambda _: None)
    slow = eventful_run(seed, tmp_path / "slow.jsonl")
    assert accepted and fast[1:] == slow[1:] and same(fast[0], slow[0])


class Loop:
    def __init__(self, steps=40):
        self.model, self.steps = make_model(), 0
        self.inner = optim.SGD(self.model.parameters(), 0.01)
        self.guard = GuardedOptimizer(self.inner, self.model)
        for _ in range(steps):
            self.guard.step(loss=self.backward())

    def backward(self):
        self.guard.zero_grad()
        (loss := loss_on(self.model, self.steps)).backward()
        self.steps += 1
        return loss


def test_few_calls_lie_between_the_read_and_the_update():
    def note(frame, event, function):
        module = frame.f_globals.get("__name__", "")
        if event == "c_return" and function.__name__ == "tolist":
            events.append("read")
        elif event == "call" and module.startswith(("autoguard", "torch.optim")):
            events.append(module)

    loop, events = Loop(), []
    loss = loop.backward()
    sys.setprofile(note)
    loop.guard.step(loss=loss)
    sys.setprofile(None)
    assert fast_path.__name__ in events and "autoguard.engine.slow_path" not in events
    assert events.count("read") == 1
    assert events.index("torch.optim.optimizer") - events.index("read") <= 10


def test_the_gradient_hooks_rest_until_a_clip_comes_in(log):
    loop = Loop()
    assert not any(p._post_accumulate_grad_hooks for p in loop.model.parameters())
    for _ in range(20):
        loss = loop.backward()
        norm = nn.utils.clip_grad_norm_(loop.model.parameters(), 0.01)
        loop.guard.step(loss=loss)
    assert loop.guard._engine.metrics()["autoguard/grad_norm"] == pytest.approx(
        norm.item(), rel=1e-3
    )


def test_the_models_state_dict_reads_nothing():
    loop = Loop()
    with HostReads() as reads:
        loop.model.state_dict()
    assert reads.count == 0


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_no_weight_is_left_non_finite_by_its_step(value):
    loop = Loop()
    in_step(loop.inner, partial(spoil, loop.model, value))
    loop.guard.step(loss=loop.backward())
    assert finite(state(loop.model)) and loop.guard.decisions[0].action == "rollback"


@pytest.mark.parametrize("rate", [math.nan, math.inf])
def test_a_learning_rate_that_is_not_finite_is_skipped(rate):
    loop = Loop()
    before, loop.inner.param_groups[0]["lr"] = state(loop.model), rate
    loop.guard.step(loss=loop.backward())
    assert same(state(loop.model), before)
    assert [(d.action, d.reason) for d in loop.guard.decisions] == [("skip", "non_finite_lr")]


@pytest.mark.parametrize(
    "place",
    [
        "autoguard.measure.meter.Meter.read",
        "autoguard.engine.measuring.is_bad",
        "autoguard.diagnose.inspector.Inspector.end_step",
    ],
)
def test_an_error_of_the_guards_own_costs_no_update_and_lets_no_nan_in(place, monkeypatch):
    plain, broken = Loop(60), Loop(40)
    monkeypatch.delenv("AUTOGUARD_RAISE")
    monkeypatch.setattr(place, lambda *_: 1 / 0)
    for _ in range(20):
        broken.guard.step(loss=broken.backward())
    assert same(state(plain.model), state(broken.model))
    loss = broken.backward()
    broken.model[0].weight.grad[0] = math.nan
    broken.guard.step(loss=loss)
    assert finite(state(broken.model))
    assert "internal_error" in [decision.reason for decision in broken.guard.decisions]


def test_an_error_of_the_optimizers_own_rises(monkeypatch):
    loop = Loop()
    monkeypatch.delenv("AUTOGUARD_RAISE")
    loop.inner.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.guard.step(loss=loop.backward())


def test_reading_the_risk_calls_no_function_of_the_users(monkeypatch):
    """One rank may read it alone, and that function may communicate."""
    loop, heard = Loop(44), []
    loop.guard._engine._run.recorder.on_decision = heard.append
    remark = Decision(step=0, action="warn", reason="rising_risk", message="")
    with monkeypatch.context() as patches:
        accept = Policy.accept
        patches.setattr(Policy, "accept", lambda *given: [*accept(*given), remark])
        assert loop.guard.risk < 0.5 and loop.guard.decisions and not heard
    loop.guard.close()
    assert heard == list(loop.guard.decisions)


def test_batch_norm_that_begins_to_train_late_is_kept_from_an_outlier():
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 1))
    guard = GuardedOptimizer(optim.SGD(model.parameters(), 0.01), model)
    for step in range(106):
        model.train(step >= 100)
        guard.zero_grad()
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(step))
        x *= 1e6 if step == 105 else 1
        (loss := (model(x) - x[:, :1]).square().mean()).backward()
        guard.step(loss=loss)
    assert guard.decisions[-1].action == "skip" and model[0].running_var.max() < 2
