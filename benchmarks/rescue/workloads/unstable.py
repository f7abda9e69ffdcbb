"""Models and data whose gradients spike by themselves, at a steady learning rate."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.rescue.workloads.data import Dataset, digits, friedman, split
from benchmarks.rescue.workloads.models import CLASSES, FEATURES, PIXELS, Residual, stack

SYMBOLS, LENGTH = 6, 20  # of the sequences to remember
STATE, ROLLOUT = 2, 12  # of the pendulum: its dimensions, and the steps that are predicted
USERS = ITEMS = 150


def _random() -> torch.Generator:
    return torch.Generator().manual_seed(0)


@cache
def rare_large_rows() -> Dataset:
    """Features that nobody has scaled: each training row has a log-normal size of its own."""
    (inputs, _), (held_out, _) = friedman().train, friedman().validation
    inputs = inputs * (0.9 * torch.randn(len(inputs), 1, generator=_random())).exp()

    def with_targets(x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x[:, :1].relu() - x[:, 1:2].abs() + x[:, 2:3] / 2

    return Dataset(with_targets(inputs), with_targets(held_out))


@cache
def counts() -> Dataset:
    """Poisson counts, whose mean spans three orders of magnitude."""
    random = _random()
    inputs = torch.randn(16384, FEATURES, generator=random)
    means = (inputs[:, :1] + (inputs[:, 1:2] * inputs[:, 2:3]).tanh()).exp()
    return split(inputs, torch.poisson(means, random), 2048)


def poisson_nll(log_means: Tensor, targets: Tensor) -> Tensor:
    return F.poisson_nll_loss(log_means, targets, full=True)


@cache
def quiet_curve() -> Dataset:
    """So little noise that a predicted variance becomes tiny, and the loss very sharp."""
    random = _random()
    inputs = torch.randn(16384, FEATURES, generator=random)
    noise = 0.03 * torch.randn(len(inputs), 1, generator=random)
    return split(inputs, inputs[:, :1].abs() - inputs[:, 1:2] + noise, 2048)


@cache
def echoes() -> Dataset:
    """The target is the symbol of three places before, but for one in twenty."""
    random = _random()
    symbols, others = torch.randint(SYMBOLS, (2, 8192, LENGTH), generator=random)
    wrong = torch.rand(symbols.shape, generator=random) < 0.05
    return split(symbols, torch.where(wrong, others, F.pad(symbols, (3, -3))), 512)


class Echo(nn.Module):
    def __init__(self, width: int, cell: type[nn.RNNBase]) -> None:
        super().__init__()
        self.rnn, self.head = cell(SYMBOLS, width, batch_first=True), nn.Linear(width, SYMBOLS)

    def forward(self, symbols: Tensor) -> Tensor:
        return self.head(self.rnn(F.one_hot(symbols, SYMBOLS).float())[0])


def tanh_echo(width: int, depth: int) -> nn.Module:
    return Echo(width, nn.RNN)


def gru_echo(width: int, depth: int) -> nn.Module:
    return Echo(width, nn.GRU)


def bare_residual_net(width: int, depth: int) -> nn.Module:
    """No normalisation holds the residual stream back."""
    blocks = (Residual(*stack(width, width, 1, width)) for _ in range(depth))
    return nn.Sequential(nn.Linear(PIXELS, width), *blocks, nn.Linear(width, CLASSES))


class Gated(nn.Linear):
    """The product of two branches, so a large input is squared."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = super().forward(x).chunk(2, -1)
        return x + F.silu(gate) * value


def gated_net(width: int, depth: int) -> nn.Module:
    blocks = (Gated(width, 2 * width) for _ in range(depth))
    return nn.Sequential(nn.Linear(PIXELS, width), *blocks, nn.Linear(width, CLASSES))


@cache
def swings() -> Dataset:
    """A pendulum's angle and speed, and those of the steps that follow."""
    states = [1.2 * torch.randn(8192, STATE, generator=_random())]
    for _ in range(ROLLOUT):
        angle, speed = states[-1].unbind(1)
        speed = speed - 0.3 * (angle.sin() + 0.2 * speed)
        states.append(torch.stack([angle + 0.3 * speed, speed], 1))
    return split(states[0], torch.stack(states[1:], 1), 1024)


class Rollout(nn.Module):
    """Learnt dynamics, fed their own output."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.change = stack(STATE, width, depth, STATE)

    def forward(self, state: Tensor) -> Tensor:
        states = []
        for _ in range(ROLLOUT):
            state = state + 0.3 * self.change(state)
            states.append(state)
        return torch.stack(states, 1)


@cache
def ratings() -> Dataset:
    """Of a low rank, from a few users who rate far more, and far more strongly, than the rest."""
    random = _random()
    tastes, traits = torch.randn(2, USERS, 3, generator=random)
    tastes *= (0.6 * torch.randn(USERS, 1, generator=random)).exp()
    users = torch.multinomial(1 / torch.arange(1.0, USERS + 1), 32768, True, generator=random)
    items = torch.randint(ITEMS, users.shape, generator=random)
    scores = (tastes[users] * traits[items]).sum(1) + 0.3 * torch.randn(32768, generator=random)
    return split(torch.stack([users, items], 1), scores, 2048)


class Factors(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.users = nn.Parameter(0.3 * torch.randn(USERS, width))
        self.items = nn.Parameter(0.3 * torch.randn(ITEMS, width))

    def forward(self, pairs: Tensor) -> Tensor:
        return (self.users[pairs[:, 0]] * self.items[pairs[:, 1]]).sum(1)


@cache
def weighted_digits() -> Dataset:
    """Importance weights, as in off-policy learning: the target's second column. Validation has
    none."""
    (pixels, labels), (held_out, truth) = digits().train, digits().validation
    pixels, labels = pixels.repeat(16, 1), labels.repeat(16)
    weights = (2 * torch.randn(len(labels), generator=_random()) - 2).exp()
    return Dataset(
        (pixels, torch.stack([labels, weights], 1)),
        (held_out, torch.stack([truth, torch.ones(len(truth))], 1)),
    )


def weighted_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    labels, weights = targets.unbind(1)
    return (weights * F.cross_entropy(logits, labels.long(), reduction="none")).mean()
