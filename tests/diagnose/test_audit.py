"""The checks at start-up."""

import math
from functools import partial

import pytest
import torch

from autoguard import GuardConfig
from tests.diagnose.jobs import Job, classify, mlp, points, stop, train

both = pytest.mark.parametrize("entry", ["wrapper", "direct"])


def reasons(job, entry, folder):
    return [decision.reason for decision in train(job, entry, folder)]


def resumed_adam(job, damage):
    def make(params):
        optimizer = torch.optim.Adam(params)
        classify(job.net, points(0)).backward()
        optimizer.step()
        damage(optimizer.state[job.net[0].weight])
        return optimizer

    job.optimizer = make
    return job


@both
@pytest.mark.parametrize(
    ("kind", "rate", "warned"),
    [(torch.optim.AdamW, 5e5, True), (torch.optim.AdamW, 5e-5, False), (torch.optim.SGD, 1, False)],
)
def test_an_absurd_rate_is_a_warning(entry, kind, rate, warned, tmp_path):
    job = Job(optimizer=partial(kind, lr=rate), steps=1)
    assert ("absurd_lr" in reasons(job, entry, tmp_path)) == warned


@pytest.mark.parametrize(("eps", "warned"), [(1e-8, True), (1e-4, False)])
def test_an_epsilon_that_vanishes_is_a_warning(eps, warned, tmp_path):
    job = Job(mlp().half(), lambda net, b: classify(net, (b[0].half(), b[1])), steps=1)
    job.optimizer = partial(torch.optim.Adam, eps=eps)
    assert ("fp16_epsilon" in reasons(job, "wrapper", tmp_path)) == warned


@both
def test_impossible_moments_start_afresh(entry, tmp_path):
    job = resumed_adam(Job(steps=3), lambda state: state["exp_avg_sq"].zero_())
    before = job.net[0].weight.clone()
    assert reasons(job, entry, tmp_path) == ["inconsistent_optimizer_state"]
    assert (job.net[0].weight - before).abs().max() < 0.01


def test_sound_moments_raise_no_warning(tmp_path):
    assert reasons(resumed_adam(Job(steps=3), lambda state: None), "wrapper", tmp_path) == []


@pytest.mark.parametrize(
    "damage",
    [lambda s: s["exp_avg"].fill_(math.nan), lambda s: s.update(exp_avg=torch.zeros(3))],
    ids=["nan", "shape"],
)
def test_broken_optimizer_state_stops_the_run(damage, tmp_path):
    found = stop(resumed_adam(Job(), damage), "wrapper", tmp_path).diagnosis
    assert (found.cause, found.module) == ("initial_state", "0.weight")
    assert "exp_avg" in found.seen


def test_a_mask_buffer_is_no_fault(tmp_path):
    job = Job(steps=12, config=GuardConfig(mode="stop"))
    job.net.register_buffer("mask", torch.full((3,), -math.inf))
    assert reasons(job, "wrapper", tmp_path) == []


def test_code_that_keeps_spoiling_a_weight(tmp_path):
    job = Job()

    def data(step):
        if step >= 10:
            job.net[2].bias.data[0] = math.nan
        return points(step)

    job.data = data
    error = stop(job, "wrapper", tmp_path)
    assert (error.diagnosis.cause, error.diagnosis.module) == ("stored_state", "2.bias")
    assert "lower_lr" not in error.actions
