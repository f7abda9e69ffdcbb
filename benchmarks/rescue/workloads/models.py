"""Small models: the whole suite has to run in minutes on one core."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.rescue.workloads.data import ALPHABET, CONTEXT

WIDTH = 32
HEADS = 2
DEPTH = 2


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )


def batchnorm_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 8, 3),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(16 * 3 * 3, 10),
    )


def regressor() -> nn.Module:
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))


def linear_regressor() -> nn.Module:
    return nn.Linear(10, 1)


def gaussian_regressor() -> nn.Module:
    """Predicts a mean and a log standard deviation."""
    return nn.Linear(10, 2)


class ReluRnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, WIDTH)
        self.rnn = nn.RNN(WIDTH, 2 * WIDTH, nonlinearity="relu", batch_first=True)
        self.head = nn.Linear(2 * WIDTH, ALPHABET)

    def forward(self, characters: Tensor) -> Tensor:
        return self.head(self.rnn(self.embedding(characters))[0])


class Block(nn.Module):
    def __init__(self, pre_norm: bool) -> None:
        super().__init__()
        self.pre_norm = pre_norm
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mix = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.mlp_norm = nn.LayerNorm(WIDTH)

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        return self.mix(heads.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        if self.pre_norm:
            x = x + self.attend(self.attention_norm(x), mask)
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.attend(x, mask))
        return self.mlp_norm(x + self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, pre_norm: bool, depth: int = DEPTH, mask: Tensor | None = None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.ModuleList(Block(pre_norm) for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH) if pre_norm else nn.Identity()
        self.head = nn.Linear(WIDTH, ALPHABET)
        self.register_buffer("mask", mask)

    def forward(self, characters: Tensor) -> Tensor:
        x = self.embedding(characters) + self.positions
        for block in self.blocks:
            x = block(x, self.mask)
        return self.head(self.norm(x))


def pre_norm_transformer() -> nn.Module:
    return Transformer(pre_norm=True)


def post_norm_transformer() -> nn.Module:
    return Transformer(pre_norm=False)


def gpt() -> nn.Module:
    """Begins with small weights, as GPT-2 does, so the same rate moves them much further."""
    model = Transformer(pre_norm=True)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.02)
    return model


def masked_transformer() -> nn.Module:
    """Keeps its causal mask in a buffer, which therefore holds `-inf` on purpose."""
    mask = torch.full((CONTEXT, CONTEXT), -math.inf).triu(1)
    return Transformer(pre_norm=True, depth=1, mask=mask)
