"""Each check names its fault, and is silent on the healthy runs that look most like it."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.diagnose.jobs import Inspected, classify, mlp, points


class Tracks(nn.Module):
    """Writes `value(x)` into a buffer that training never reads."""

    def __init__(self, value, start=0.0):
        super().__init__()
        self.value = value
        self.register_buffer("spread", torch.full((8,), start))

    def forward(self, x):
        self.spread = self.value(x.detach()).expand(8).clone()
        return x


def one_sample_at_step_2(step):
    return tuple(part[: 1 if step == 2 else None] for part in points(step))


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize(
    ("mode", "remedy"), [("protect", "restore_buffers"), ("stop", "stop"), ("observe", "none")]
)
def test_a_spoilt_buffer_is_named_in_its_own_step(mode, remedy):
    run = Inspected(mlp(Tracks(lambda x: x.var(0))), mode=mode)
    run.train(steps=5, data=one_sample_at_step_2)
    ((step, alert),) = run.alerts
    assert (step, alert.fault.module, alert.remedy) == (2, "1.spread", remedy)


@pytest.mark.parametrize(
    ("value", "start"),
    [(-math.inf, 0.0), (math.nan, math.nan), (math.inf, math.inf), (torch.finfo().min, 0.0)],
)
def test_masks_and_placeholders_are_no_fault(value, start):
    run = Inspected(mlp(Tracks(lambda _: torch.tensor(value), start))).train()
    assert not run.alerts
    assert math.isfinite(run.inspector.screen_buffers(True))


def test_the_buffer_screen_launches_a_handful_and_reads_nothing():
    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            launched.append(str(func))
            return func(*args, **(kwargs or {}))

    launched, run = [], Inspected(mlp(*(nn.BatchNorm1d(8) for _ in range(20))))
    with Count():
        screen = run.inspector.screen_buffers(True)
    assert screen == 0
    assert len(launched) <= 5
    assert not [name for name in launched if "scalar_dense" in name]


def loop(before_backward, steps=12):
    run = Inspected(mlp())
    for step in range(steps):
        before_backward(run, step)
        loss = classify(run.net, points(step))
        loss.backward()
        run.step(loss)
    return run


@pytest.mark.parametrize("period", [1000, 5, 2])
def test_gradients_that_pile_up(period):
    run = loop(lambda run, step: step % period or run.optimizer.zero_grad())
    assert "zero_grad()" in run.only_alert().message
    assert run.known_bug().cause == "uncleared_gradients"


def test_the_blame_ends_when_the_gradients_are_cleared_again():
    run = loop(lambda run, step: step < 6 or run.optimizer.zero_grad(), steps=14)
    assert run.only_alert().fault.cause == "uncleared_gradients"
    assert run.known_bug() is None


def in_place(run, _):
    run.optimizer.zero_grad(set_to_none=False)


def through_data(run, _):
    for param in run.net.parameters():
        if param.grad is not None:
            param.grad.data.zero_()


def accumulating(run, step):
    through_data(run, step)
    for _ in range(step):
        classify(run.net, points(step)).backward()


def as_a_discriminator(run, step):
    classify(run.net, points(step)).backward()  # the generator's pass
    in_place(run, step)


@pytest.mark.parametrize("clear", [in_place, through_data, accumulating, as_a_discriminator])
def test_other_ways_to_clear_gradients(clear):
    run = loop(clear)
    assert (run.alerts, run.known_bug()) == ([], None)


def test_gradients_that_are_written_by_hand():
    run = Inspected(mlp())
    params = list(run.net.parameters())
    for step in range(10):
        loss = classify(run.net, points(step))
        for param, grad in zip(params, torch.autograd.grad(loss, params), strict=True):
            param.grad = grad if param.grad is None else param.grad.copy_(grad)
        run.step(loss)
    assert not run.alerts


@pytest.mark.parametrize(
    ("criterion", "words"),
    [
        (lambda out, y: F.binary_cross_entropy_with_logits(out[:, 0], 255.0 * y), "0 to 255"),
        (F.nll_loss, "log_softmax"),
    ],
)
def test_one_of_torchs_losses_without_a_floor(criterion, words):
    net = mlp()
    run = Inspected(net, torch.optim.Adam(net.parameters(), lr=0.1))
    run.train(lambda net, batch: criterion(net(batch[0]), batch[1]), steps=20)
    assert words in run.only_alert().message
    assert run.known_bug().cause == "unbounded_loss"


def test_a_hand_written_loss_without_a_floor():
    run = Inspected(mlp()).train(lambda net, batch: -20 * net(batch[0]).mean(), steps=80)
    assert "without bound" in run.only_alert().message


def test_the_look_at_a_healthy_negative_loss_changes_nothing():
    def loss(net, batch):  # a policy gradient, with advantages as weights
        out = net(batch[0])[:, 0]
        advantages = torch.full((16,), -20.0 if looked else 0.1)
        looked.append(bool(net._forward_hooks))
        return F.binary_cross_entropy_with_logits(out.tanh(), batch[1].float(), advantages)

    looked, net = [], mlp()
    plain = copy.deepcopy(net)
    run = Inspected(net).train(loss, steps=10)
    assert (run.alerts, sum(looked)) == ([], 1)
    looked, optimizer = [], torch.optim.SGD(plain.parameters(), lr=0.01)
    for step in range(10):
        optimizer.zero_grad()
        loss(plain, points(step)).backward()
        optimizer.step()
    assert all(map(torch.equal, net.parameters(), plain.parameters()))


@pytest.mark.parametrize(
    ("values", "remedy"),
    [
        ([3e30, 0.0], "stop"),
        ([1e14, 1e14], "none"),  # the same for both classes, so the loss is sound
        ([2e11, 2e11], None),
    ],
)
def test_a_huge_parameter(values, remedy):
    net = mlp()
    net[2].bias.data = torch.tensor(values)
    run = Inspected(net).train(steps=2)
    found = [(step, alert.fault.module, alert.remedy) for step, alert in run.alerts]
    assert found == ([(0, "2.bias", remedy)] if remedy else [])


def test_a_trained_mask_is_not_a_huge_parameter():
    net = mlp()
    net[0].bias.data[:3] = -1e30
    assert not Inspected(net).train().alerts


def half_run(dtype, lr, schedule=lambda step: 1.0):
    def loss(net, batch):
        optimizer.param_groups[0]["lr"] = lr * schedule(run.steps)
        return classify(net, (batch[0].to(dtype), batch[1]))

    net = mlp().to(dtype)
    optimizer = torch.optim.Adam(net.parameters(), lr=lr)
    run = Inspected(net, optimizer)
    return run.train(loss, steps=100)


def test_updates_that_round_to_nothing():
    run = half_run(torch.bfloat16, 1e-5)
    alert = run.only_alert()
    assert alert.evidence["share"] > 0.9
    assert f"{alert.evidence['share']:.0%} of the sampled bfloat16 weights" in alert.message
    assert run.known_bug() is None


@pytest.mark.parametrize(
    ("dtype", "lr", "schedule"),
    [
        (torch.bfloat16, 3e-3, lambda step: 1.0),
        (torch.bfloat16, 3e-3, lambda step: step / 1e5),
        (torch.bfloat16, 3e-3, lambda step: 1.0 if step < 20 else 1e-4),
        (torch.float32, 1e-5, lambda step: 1.0),
    ],
    ids=["sound rate", "warm-up", "decay", "fp32"],
)
def test_updates_that_are_not_lost(dtype, lr, schedule):
    assert not half_run(dtype, lr, schedule).alerts
