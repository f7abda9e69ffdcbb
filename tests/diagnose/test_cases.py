"""Faults that no remedy cures, each reached by real training."""

import itertools
import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoguard import GuardConfig
from tests.diagnose.jobs import Job, classify, mlp, named, points, stop

SOON = 60  # steps, for a fault that is in every batch
NO_RATE = "A lower learning rate will not help"
both_precisions = pytest.mark.parametrize(
    ("entry", "fp16"), [("wrapper", False), ("wrapper", True), ("forward", False), ("direct", True)]
)


def tokens(step, bad):
    ids = torch.randint(10, (16,), generator=torch.Generator().manual_seed(step))
    labels = ids % 2
    ids[0] = 12 if bad else ids[0]
    return ids, labels


class Lookup(nn.Module):
    """Imitates a kernel that reads past the end of its table."""

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(10, 4))

    def forward(self, ids):
        return self.table[ids.clamp(max=9)].masked_fill(ids[:, None] > 9, math.nan)


class NaiveSoftmax(nn.Module):
    """The logits never leave the module."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, 4))

    def forward(self, x):
        weights = F.linear(x, self.weight).exp()
        return weights / weights.sum(-1, keepdim=True)


def test_ids_beyond_an_embedding(entry, tmp_path):
    net = nn.Sequential(nn.Embedding(10, 4), mlp())
    error = stop(Job(net, data=lambda step: tokens(step, step == 3)), entry, tmp_path)
    found = error.diagnosis
    assert (found.cause, found.module, error.step) == ("ids_out_of_range", named(entry, "0"), 3)
    assert "id 12, but its table has 10 rows" in found.seen
    assert NO_RATE in found.advice


def test_ids_beyond_an_embedding_in_the_sanity_check(tmp_path):
    net = nn.Sequential(nn.Embedding(10, 4), mlp())
    error = stop(Job(net, data=lambda step: tokens(step, True), validate=True), "direct", tmp_path)
    assert (error.diagnosis.cause, error.diagnosis.module) == ("ids_out_of_range", "net.0")
    assert error.checkpoint_path is None


def test_ids_beyond_an_unchecked_lookup(entry, tmp_path):
    job = Job(nn.Sequential(Lookup(), mlp()), data=lambda step: tokens(step, step % 5 >= 2))
    error = stop(job, entry, tmp_path)
    found = error.diagnosis
    assert (found.cause, found.module) == ("ids_out_of_range", named(entry, "0"))
    assert (found.details["largest_id"], found.details["rows"]) == (12, 10)
    assert error.step < 2 * SOON
    assert "lower_lr" not in error.actions


def test_a_log_of_zero_with_a_zero_gradient_is_not_taken_for_masked_labels(tmp_path):
    job = Job(loss=lambda net, batch: -(net(batch[0]) - 100).relu().log().mean())
    found = stop(job, "wrapper", tmp_path).diagnosis
    assert (found.cause, found.details["operation"]) == ("loss_function", "log")


@both_precisions
def test_log_of_zero_in_a_hand_written_loss(entry, fp16, tmp_path):
    def loss(net, batch):
        p, y = net(batch[0])[:, 0].sigmoid(), batch[1]
        return -(y * p.log() + (1 - y) * (1 - p).log()).mean()

    optimizer = partial(torch.optim.Adam, lr=0.03, betas=(0.9, 0.9))
    job = Job(loss=loss, fp16=fp16, optimizer=optimizer)
    error = stop(job, entry, tmp_path)
    assert error.diagnosis.cause == "loss_function"
    assert "inputs, weights and outputs were finite" in error.diagnosis.seen
    assert ("loss scale" in error.diagnosis.seen) == fp16
    assert "lower_lr" not in error.actions
    assert error.restored_step > 0
    assert job.scaler.get_scale() >= 1


@both_precisions
def test_softmax_without_the_max_shift(entry, fp16, tmp_path):
    def loss(net, batch):  # it rewards large logits, so they go on growing
        x, y = batch
        fit = F.mse_loss(net(x).float(), F.one_hot(y).float())
        return fit - 0.1 * job.net[0].weight[1, 0]

    optimizer = partial(torch.optim.Adam, lr=0.1 if fp16 else 0.8)
    job = Job(nn.Sequential(NaiveSoftmax()), loss, fp16=fp16, optimizer=optimizer)
    error = stop(job, entry, tmp_path)
    found = error.diagnosis
    assert (found.cause, found.module) == (
        "fp16_overflow" if fp16 else "forward",
        named(entry, "0"),
    )
    assert found.details["operation"] == "exp"
    assert 1 < found.details["largest_input"] / (11.08 if fp16 else 88.7) < 2
    assert f"{found.details['largest_input']:.5g}" in found.seen
    assert "subtract the maximum" in found.advice
    assert error.restored_step > 0


@pytest.mark.parametrize(
    ("entry", "frozen"), [("wrapper", False), ("forward", True), ("direct", True)]
)
def test_fp16_forward_overflow(entry, frozen, tmp_path):
    def data(step):
        x, y = points(step)
        x[0] = 700 if step >= 30 else x[0]
        return x, y

    encoder = nn.Linear(4, 4).requires_grad_(not frozen)
    nn.init.constant_(encoder.weight[0], 26.0)
    job = Job(nn.Sequential(encoder, nn.LayerNorm(4), mlp()), data=data, fp16=True)
    error = stop(job, entry, tmp_path)
    found = error.diagnosis
    assert (found.cause, found.module) == ("fp16_overflow", named(entry, "0"))
    assert found.details["largest_input"] == 700
    assert "Loss scaling cannot help" in found.advice
    assert "bf16" in found.advice
    assert error.step < 30 + SOON
    assert "lower_lr" not in error.actions


class Root(nn.Module):
    def forward(self, x):
        return (x * (x > 0)).sqrt()


@both_precisions
def test_sqrt_at_zero(entry, fp16, tmp_path):
    error = stop(Job(mlp(Root()), fp16=fp16, clip=1.0), entry, tmp_path)
    found = error.diagnosis
    assert (found.cause, found.module) == ("backward", named(entry, "0"))
    assert set(found.details["parameters"]) == {named(entry, "0.weight"), named(entry, "0.bias")}
    assert error.step < SOON
    assert "lower_lr" not in error.actions


def test_nan_targets_masked_after_the_loss(entry, tmp_path):
    def data(step):
        x, _ = points(step)
        return x, x[:, :2].masked_fill(x[:, :2] > 1, math.nan)

    def loss(net, batch):
        return (net(batch[0]) - batch[1]).square()[~batch[1].isnan()].mean()

    error = stop(Job(loss=loss, data=data), entry, tmp_path)
    assert (error.diagnosis.cause, error.diagnosis.details["count"]) == ("backward", 4)
    assert error.step < SOON
    assert "lower_lr" not in error.actions


def test_pure_fp16_adam(entry, tmp_path):
    job = Job(mlp().half(), loss=lambda net, b: classify(net, (b[0].half(), b[1])))
    error = stop(job, entry, tmp_path)
    found = error.diagnosis
    assert found.cause == "optimizer_update"
    assert (found.details["dtype"], found.details["eps"]) == ("float16", 1e-8)
    assert "Finite gradients went into the optimizer" in found.seen
    assert error.step < SOON
    assert "lower_lr" not in error.actions


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_nan_before_the_first_step(entry, frozen, tmp_path):
    job = Job()
    job.net[0].requires_grad_(not frozen).bias.data[3] = math.nan
    error = stop(job, entry, tmp_path)
    found = error.diagnosis
    assert (found.cause, found.module, error.step) == ("initial_state", named(entry, "0.bias"), 0)
    assert error.checkpoint_path is None


def test_every_label_masked(entry, tmp_path):
    fp16 = entry == "forward"
    job = Job(data=lambda step: (points(step)[0], torch.full((16,), -100)), fp16=fp16)
    error = stop(job, entry, tmp_path)
    assert error.diagnosis.cause == "no_targets"
    assert "zero" in error.diagnosis.seen
    assert error.step < SOON
    assert not {"lower_lr", "rollback"} & set(error.actions)


@pytest.mark.parametrize(("entry", "accumulate"), [("wrapper", 1), ("forward", 1), ("direct", 2)])
def test_too_much_bad_data(entry, accumulate, tmp_path):
    def is_bad(index):
        return index % accumulate == 0 and index // accumulate % 10 in (2, 5, 6)

    def data(index):
        x, y = points(index)
        x[3, 1] = math.nan if is_bad(index) else x[3, 1]
        return x, y

    job = Job(mlp(nn.BatchNorm1d(8), nn.ReLU()), data=data, accumulate=accumulate)
    if entry != "wrapper":
        job.config = GuardConfig(max_skip_share=0.06)  # the same stop, sooner
    error = stop(job, entry, tmp_path)
    details = error.diagnosis.details
    assert error.diagnosis.cause == "bad_input"
    assert details["share"] == pytest.approx(0.3, abs=0.03)
    assert len(details["steps"]) > 10
    assert all(is_bad(step * accumulate) for step in details["steps"])
    assert bool(details["batches"]) == (entry != "wrapper")
    assert "% of recent" in error.diagnosis.seen
    assert not {"lower_lr", "rollback"} & set(error.actions)


def test_too_many_outlying_batches(tmp_path):
    def data(step):
        x, y = points(step)
        return x, y * (1e6 if step > 30 and step % 3 == 0 else 1.0)

    job = Job(loss=lambda net, b: F.mse_loss(net(b[0])[:, 0], b[1]), data=data, steps=250)
    error = stop(job, "wrapper", tmp_path)
    assert error.diagnosis.cause == "outlying_batches"
    assert "lower_lr" not in error.actions


def growing_fault(place, growth):
    """From step 40 it grows with a count that no rollback resets."""
    job, calls = Job(steps=700), itertools.count(-40)

    def loss(net, batch):
        size = torch.tensor(growth) ** max(next(calls), 0)
        if place == "weights":
            for param in job.net.parameters():
                param.data += 0.01 * (size - 1) * torch.randn_like(param)
        out = net(batch[0])
        if place == "activations":
            out = out + (size - 1) * torch.randn_like(out)
        if place == "gradient":
            out.register_hook(lambda grad: grad + 0.01 * (size - 1) * torch.randn_like(grad))
        value = F.cross_entropy(out, batch[1], label_smoothing=0.2)
        return value * size if place == "loss" else value

    job.loss = loss
    return job


@pytest.mark.parametrize(
    ("entry", "place", "growth"),
    [
        ("forward", "loss", 1.3),
        ("wrapper", "loss", 3.0),
        ("wrapper", "gradient", 3.0),
        ("wrapper", "weights", 3.0),
        ("direct", "activations", 1.3),
    ],
)
def test_a_fault_that_grows_with_a_counter(entry, place, growth, tmp_path):
    found = stop(growing_fault(place, growth), entry, tmp_path).diagnosis
    assert found.cause == "unknown"
    assert found.tried
    assert "lower" not in found.advice
