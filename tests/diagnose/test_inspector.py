"""What a stop leaves behind, and what the search must leave alone."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged, upstream
from autoguard.diagnose.probe import Tracer
from tests.diagnose.jobs import Job, classify, has_hooks, mlp, named, points, stop, train

ONSET = 36
SHORT = {"max_skip_share": 0.04}


class Fragile(nn.Module):
    """Overflows on the batches of `late_fault`, and on no others."""

    def forward(self, x):
        return x.exp().log1p()


def fragile_net():
    return nn.Sequential(Fragile(), mlp(nn.BatchNorm1d(8), nn.Dropout(0.1)))


def late_fault(step):
    x, y = points(step)
    x[0, 0] = 100 if step >= ONSET else x[0, 0]
    return x, y


def failing(**config):
    return Job(fragile_net(), data=late_fault, config=GuardConfig(**SHORT, **config))


def same(net, other):
    return all(map(torch.equal, net.state_dict().values(), other.state_dict().values()))


@pytest.mark.parametrize("entry", ["wrapper", "forward"])
def test_the_checkpoint_holds_the_trusted_weights_and_resumes(entry, tmp_path):
    job = failing()
    twin = Job(copy.deepcopy(job.net))
    torch.manual_seed(1)
    error = stop(job, entry, tmp_path)
    twin.steps = error.restored_step
    torch.manual_seed(1)
    train(twin, entry, tmp_path / "twin")
    assert error.restored_step > 0
    assert same(job.net, twin.net)
    assert not list(tmp_path.glob(".*partial"))

    mended, first = Job(fragile_net(), steps=error.step + 20), []

    def loss(net, batch):
        first.append(same(mended.net, job.net))
        return classify(net, batch)

    mended.loss = loss
    decisions = train(mended, entry, tmp_path, resume=error.checkpoint_path)
    assert first[0]
    assert decisions[-1].step == error.step
    assert not same(mended.net, job.net)


@pytest.mark.parametrize("entry", ["wrapper", "direct"])
def test_the_offending_batch_is_saved(entry, tmp_path):
    error = stop(failing(), entry, tmp_path)
    batch = torch.load(error.batch_path, weights_only=True)
    x = batch["args"][0] if entry == "wrapper" else batch[0]
    assert torch.equal(x, late_fault(error.step)[0])
    assert error.batch_path in str(error)


@pytest.mark.parametrize("config", [{"save_batch": False}, {"max_batch_mb": 1e-4}])
def test_the_batch_can_be_left_out(config, tmp_path):
    error = stop(failing(**config), "wrapper", tmp_path)
    assert error.batch_path is None
    assert not list(tmp_path.glob("*.pt"))
    assert Path(error.checkpoint_path).exists()


def test_the_probe_changes_nothing_and_goes_away():
    def run(guarded):
        torch.manual_seed(0)
        net, hooked = fragile_net(), []
        optimizer = torch.optim.Adam(net.parameters())
        optimizer = GuardedOptimizer(optimizer, net) if guarded else optimizer
        for step in range(30):
            bad, buffers = step in (5, 7, 9), [buffer.clone() for buffer in net.buffers()]
            optimizer.zero_grad()
            loss = classify(net, late_fault(ONSET) if bad else points(step))
            loss.backward()
            if guarded:
                optimizer.step(loss=loss)
            elif bad:
                for buffer, saved in zip(net.buffers(), buffers, strict=True):
                    buffer.copy_(saved)
            else:
                optimizer.step()
            hooked.append(has_hooks(net))
        return net, torch.get_rng_state(), hooked

    (net, rng, hooked), (plain, plain_rng, _) = run(True), run(False)
    assert same(net, plain)
    assert torch.equal(rng, plain_rng)
    assert (any(hooked[:5]), all(hooked[5:10]), hooked[-1]) == (False, True, False)


def test_a_healthy_run_keeps_no_hooks():
    net = nn.Embedding(4, 2)
    optimizer = GuardedOptimizer(torch.optim.SGD(net.parameters(), lr=0.01), net)
    for _ in range(10):
        optimizer.zero_grad()
        loss = net(torch.arange(4)).square().mean()
        loss.backward()
        optimizer.step(loss=loss)
    assert not has_hooks(net)


def test_an_error_in_the_traced_module_ends_the_tracing():
    net = fragile_net()
    optimizer = GuardedOptimizer(torch.optim.Adam(net.parameters()), net)
    for _ in range(2):
        loss = classify(net, late_fault(ONSET))
        loss.backward()
        optimizer.step(loss=loss)
    with pytest.raises(AttributeError):
        net("not a tensor")
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


@pytest.mark.parametrize("entry", ["closure", "forward", "direct"])
def test_stop_mode_replays_the_batch(entry, tmp_path):
    error = stop(failing(mode="stop"), entry, tmp_path)
    found = error.diagnosis
    assert (error.step, found.cause, found.module) == (ONSET, "forward", named(entry, "0"))
    assert (found.details["operation"], found.details["largest_input"]) == ("exp", 100)
    assert set(error.actions) <= {"warn", "stop"}


def test_a_replay_puts_back_the_rng_and_trusts_only_what_it_reproduces():
    net, states = mlp(nn.Dropout()), []
    optimizer = GuardedOptimizer(torch.optim.Adam(net.parameters()), net, GuardConfig(mode="stop"))

    def closure():
        loss = classify(net, points(0)) * (1 if states else math.nan)
        loss.backward()
        states.append(torch.get_rng_state())
        return loss

    with pytest.raises(TrainingDiverged) as caught:
        optimizer.step(closure)
    assert len(states) > 1
    assert torch.equal(torch.get_rng_state(), states[0])
    assert caught.value.diagnosis.cause == "unknown"


def test_stop_mode_blames_a_mistyped_rate(tmp_path):
    job = Job(optimizer=lambda p: torch.optim.Adam(p, lr=5e3), config=GuardConfig(mode="stop"))
    found = stop(job, "wrapper", tmp_path).diagnosis
    assert (found.cause, found.details["lr"]) == ("learning_rate", 5e3)


def test_stop_mode_without_a_replay_says_how_to_learn_more(tmp_path):
    error = stop(failing(mode="stop"), "wrapper", tmp_path)
    assert (error.step, error.diagnosis.cause) == (ONSET, "unknown")
    assert "mode='protect'" in error.diagnosis.advice


def test_a_tracer_that_another_guard_left_behind_makes_way():
    Tracer().start(may_nest=False)
    own = Tracer()
    assert own.start(may_nest=False) is not None
    own.stop()
    assert upstream.function_modes() == []
