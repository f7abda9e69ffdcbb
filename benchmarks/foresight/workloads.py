"""Models that fail by themselves at a steady rate. Each has a twin with the known cure."""

import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from benchmarks.rescue.workloads.data import ALPHABET, Dataset, digits, split
from benchmarks.rescue.workloads.events import Event
from benchmarks.rescue.workloads.models import CLASSES, HEADS, PIXELS, Block
from benchmarks.rescue.workloads.tasks import cross_entropy, gaussian_nll

KEYS = 8  # symbols, and places in a sequence


@cache
def lookups() -> Dataset:
    """Each symbol names a place, and its target is the symbol there: only attention can tell."""
    random = torch.Generator().manual_seed(0)
    symbols, others = torch.randint(KEYS, (2, 32768, KEYS), generator=random)
    wrong = torch.rand(symbols.shape, generator=random) < 0.1
    return split(symbols, torch.where(wrong, others, symbols.gather(1, symbols)), 1024)


@cache
def exact_curve() -> Dataset:
    """Targets with no noise, so that a predicted variance can shrink without end."""
    inputs = torch.randn(8192, 10, generator=torch.Generator().manual_seed(0))
    return split(inputs, inputs[:, :1] - inputs[:, 1:2].relu(), 1024)


@cache
def delayed_symbols() -> Dataset:
    """The target is the symbol of four places before, in sequences long enough for chaos."""
    random = torch.Generator().manual_seed(0)
    symbols, others = torch.randint(4, (2, 8192, 40), generator=random)
    wrong = torch.rand(symbols.shape, generator=random) < 0.15
    return split(symbols, torch.where(wrong, others, F.pad(symbols, (4, -4))), 512)


@cache
def few_digits() -> Dataset:
    """They are soon known by heart, and then the gradient is quiet."""
    pixels, labels = digits().train
    return Dataset(*[(pixels[:128], labels[:128])] * 2)


class NormedBlock(Block):
    """Its attention logits are bounded."""

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        query, key = (F.layer_norm(each, each.shape[-1:]) for each in (query, key))
        heads = F.scaled_dot_product_attention(query, key, value)
        return self.mix(heads.transpose(1, 2).flatten(2))


class Lookup(nn.Module):
    def __init__(self, width: int, depth: int, block: type[Block]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(KEYS, width)
        self.positions = nn.Parameter(torch.randn(KEYS, width))
        self.blocks = nn.Sequential(*(block(width, True, causal=False) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, KEYS))

    def forward(self, symbols: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(symbols) + self.positions))


def free_attention(width: int, depth: int) -> nn.Module:
    return Lookup(width, depth, Block)


def normed_attention(width: int, depth: int) -> nn.Module:
    return Lookup(width, depth, NormedBlock)


def bigram(width: int, depth: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(ALPHABET, width), nn.Linear(width, ALPHABET))


def sparse_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Its backward pass drops small probabilities, so all the logits drift, and in bf16 they
    then lose their differences."""
    logits = logits.bfloat16().float()
    chances = logits.detach().softmax(-1)
    dropped = (logits * chances * (chances < 0.003)).sum(-1).mean()
    return cross_entropy(logits, labels) - (dropped - dropped.detach())


def with_z_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return sparse_cross_entropy(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()


def floored_nll(outputs: Tensor, targets: Tensor) -> Tensor:
    mean, log_std = outputs.chunk(2, dim=1)
    floored = torch.logaddexp(log_std, torch.tensor(math.log(0.2)))
    return gaussian_nll(torch.cat([mean, floored], dim=1), targets)


class TanhRnn(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.rnn, self.head = nn.RNN(4, width, depth, batch_first=True), nn.Linear(width, 4)

    def forward(self, symbols: Tensor) -> Tensor:
        return self.head(self.rnn(F.one_hot(symbols, 4).float())[0])


def scale_free(width: int, depth: int) -> nn.Module:
    """Every trained matrix feeds a normalisation, so the smaller it is, the faster it turns."""
    layers: list[nn.Module] = []
    for inputs in [PIXELS] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width, False), nn.BatchNorm1d(width, affine=False), nn.ReLU()]
    head = nn.Linear(width, CLASSES).requires_grad_(False)
    head.weight *= 4
    return nn.Sequential(*layers, head)


class Decay(Event):
    """A weight decay of `size`, from the start."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        optimizer.param_groups[0]["weight_decay"] = self.size


class ShortMemory(Event):
    """Adam's second moment decays by `size` at each step."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        optimizer.param_groups[0]["betas"] = 0.9, self.size


class HiddenRise(Event):
    """From step `at`, the optimizer's step doubles every `length` steps, and no rate shows it."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        group = optimizer.param_groups[0]
        if step == 0:
            optimizer.register_step_pre_hook(lambda *_: _scale(optimizer, 1))
            optimizer.register_step_post_hook(lambda *_: _scale(optimizer, -1))
        group["hidden"] = 2 ** (max(0, step - self.at) / self.length)


def _scale(optimizer: Optimizer, power: int) -> None:
    group = optimizer.param_groups[0]
    group["lr"] *= group["hidden"] ** power
