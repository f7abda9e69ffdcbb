"""Tiny models, each made from a width and a depth: a run has to take about a second."""

import copy
import math
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.rescue.workloads.data import ALPHABET, CONTEXT, digits

PIXELS, CLASSES, FEATURES = 64, 10, 10
HEADS = 2
LATENT = 8  # dimensions of the VAE's code
NOISE = 16  # dimensions of the GAN's input
PRETRAINING_STEPS = 400


def stack(
    inputs: int, width: int, depth: int, outputs: int, activation: type[nn.Module] = nn.ReLU
) -> nn.Sequential:
    layers = []
    for _ in range(depth):
        layers += [nn.Linear(inputs, width), activation()]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


def mlp(width: int, depth: int) -> nn.Module:
    return stack(PIXELS, width, depth, CLASSES)


def batchnorm_mlp(width: int, depth: int) -> nn.Module:
    layers = []
    for inputs in [PIXELS] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.BatchNorm1d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(width, CLASSES))


def cnn(width: int, depth: int) -> nn.Module:
    """Has two convolutions, and `depth - 2` hidden layers after them."""
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, width, 3),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        *stack(2 * width * 3 * 3, 4 * width, depth - 2, CLASSES),
    )


def regressor(width: int, depth: int) -> nn.Module:
    return stack(FEATURES, width, depth, 1)


def gaussian_regressor(width: int, depth: int) -> nn.Module:
    """Predicts a mean and a log standard deviation."""
    return stack(FEATURES, width, depth, 2)


def value_net(width: int, depth: int) -> nn.Module:
    return stack(PIXELS, width, depth, 1)


def denoiser(width: int, depth: int) -> nn.Module:
    """Takes noisy pixels, and the weights of signal and noise in them."""
    return stack(PIXELS + 2, width, depth, PIXELS, nn.SiLU)


def vae(width: int, depth: int) -> nn.Module:
    encoder = stack(PIXELS, width, depth, 2 * LATENT)
    return nn.ModuleList([encoder, stack(LATENT, width, depth, PIXELS)])


def gan(width: int, depth: int) -> nn.Module:
    discriminator = nn.Sequential(
        nn.Linear(PIXELS, 2 * width), nn.LeakyReLU(0.2), nn.Linear(2 * width, 1)
    )
    generator = nn.Sequential(*stack(NOISE, width, depth, PIXELS), nn.Sigmoid())
    return nn.ModuleList([discriminator, generator])


class Recurrent(nn.Module):
    def __init__(self, width: int, depth: int, cell: type[nn.RNNBase], **options: str) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, width)
        self.rnn = cell(width, 2 * width, depth, batch_first=True, **options)
        self.head = nn.Linear(2 * width, ALPHABET)

    def forward(self, characters: Tensor) -> Tensor:
        return self.head(self.rnn(self.embedding(characters))[0])


def relu_rnn(width: int, depth: int) -> nn.Module:
    return Recurrent(width, depth, nn.RNN, nonlinearity="relu")


def lstm(width: int, depth: int) -> nn.Module:
    return Recurrent(width, depth, nn.LSTM)


class Block(nn.Module):
    def __init__(self, width: int, pre_norm: bool, causal: bool = True) -> None:
        super().__init__()
        self.pre_norm, self.causal = pre_norm, causal
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp = stack(width, 2 * width, 1, width)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp_norm = nn.LayerNorm(width)

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        causal = self.causal and mask is None
        heads = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
        return self.mix(heads.transpose(1, 2).flatten(2))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.pre_norm:
            x = x + self.attend(self.attention_norm(x), mask)
            return x + self.mlp(self.mlp_norm(x))
        x = self.attention_norm(x + self.attend(x, mask))
        return self.mlp_norm(x + self.mlp(x))


class Transformer(nn.Module):
    def __init__(self, width: int, depth: int, pre_norm: bool, mask: Tensor | None = None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(ALPHABET, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.blocks = nn.ModuleList(Block(width, pre_norm) for _ in range(depth))
        self.norm = nn.LayerNorm(width) if pre_norm else nn.Identity()
        self.head = nn.Linear(width, ALPHABET)
        self.register_buffer("mask", mask)

    def forward(self, characters: Tensor) -> Tensor:
        x = self.embedding(characters) + self.positions[: characters.shape[1]]
        for block in self.blocks:
            x = block(x, self.mask)
        return self.head(self.norm(x))


def pre_norm_transformer(width: int, depth: int) -> nn.Module:
    return Transformer(width, depth, pre_norm=True)


def post_norm_transformer(width: int, depth: int) -> nn.Module:
    return Transformer(width, depth, pre_norm=False)


def gpt(width: int, depth: int) -> nn.Module:
    """Begins with small weights, as GPT-2 does, so the same rate moves them much further."""
    model = Transformer(width, depth, pre_norm=True)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.02)
    return model


def masked_transformer(width: int, depth: int) -> nn.Module:
    """Keeps its causal mask in a buffer, which therefore holds `-inf` on purpose."""
    mask = torch.full((CONTEXT, CONTEXT), -math.inf).triu(1)
    return Transformer(width, depth, pre_norm=True, mask=mask)


class Encoder(nn.Module):
    """BERT in small: post-norm blocks over four strips of a digit, and a tanh pooler."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Linear(PIXELS // 4, width)
        self.positions = nn.Parameter(0.2 * torch.randn(4, width))
        self.blocks = nn.Sequential(*(Block(width, False, causal=False) for _ in range(depth)))
        self.pooler = nn.Linear(width, width)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        x = self.blocks(self.embedding(pixels.unflatten(1, (4, -1))) + self.positions)
        return self.head(self.pooler(x[:, 0]).tanh())


@cache
def _pretrain(width: int, depth: int) -> Encoder:
    with torch.random.fork_rng(devices=[]):
        generator = torch.manual_seed(0)
        model = Encoder(width, depth)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
        for _ in range(PRETRAINING_STEPS):
            pixels, labels = digits().sample(32, generator)
            F.cross_entropy(model(pixels), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    return model


def pretrained_encoder(width: int, depth: int) -> nn.Module:
    """Trained on the clean digits once in each process, and given a new head."""
    model = copy.deepcopy(_pretrain(width, depth))
    model.head.reset_parameters()
    return model


class Experts(nn.Module):
    """Each row goes to the two experts that a router picks."""

    EXPERTS = 4

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.stem, self.router = nn.Linear(PIXELS, width), nn.Linear(width, self.EXPERTS)
        self.experts = nn.ModuleList(stack(width, width, depth, width) for _ in range(self.EXPERTS))
        self.head = nn.Linear(width, CLASSES)

    def forward(self, pixels: Tensor) -> Tensor:
        x = F.gelu(self.stem(pixels))
        scores = self.router(x)
        shares = scores.masked_fill(scores < scores.topk(2).values[:, 1:], -math.inf).softmax(1)
        outputs = torch.stack([expert(x) for expert in self.experts], dim=2)
        return self.head(x + (outputs * shares[:, None]).sum(2))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def residual_net(width: int, depth: int) -> nn.Module:
    """Its blocks have dropout, so that no batch can be evaluated exactly again."""
    blocks = (
        Residual(nn.LayerNorm(width), *stack(width, 2 * width, 1, width, nn.GELU), nn.Dropout(0.1))
        for _ in range(depth)
    )
    return nn.Sequential(nn.Linear(PIXELS, width), *blocks, nn.Linear(width, CLASSES))


class Rounded(nn.Module):
    """Four levels, and a straight-through gradient."""

    def forward(self, x: Tensor) -> Tensor:
        x = x.clamp(0, 3)
        return x + (x.round() - x).detach()


def quantised_mlp(width: int, depth: int) -> nn.Module:
    return stack(PIXELS, width, depth, CLASSES, Rounded)


def gru(width: int, depth: int) -> nn.Module:
    return Recurrent(width, depth, nn.GRU)


def projector(width: int, depth: int) -> nn.Module:
    return stack(PIXELS, width, depth, 2 * LATENT)


def forecaster(width: int, depth: int) -> nn.Module:
    """Predicts three quantiles."""
    return stack(FEATURES, width, depth, 3, nn.Tanh)


def with_frozen_copy(width: int, depth: int) -> nn.Module:
    """A network, and a reference policy or a target network."""
    net = mlp(width, depth)
    return nn.ModuleList([net, copy.deepcopy(net).requires_grad_(False)])


def actor_critic(width: int, depth: int) -> nn.Module:
    return nn.ModuleList(stack(PIXELS, width, depth, outputs, nn.Tanh) for outputs in (CLASSES, 1))
