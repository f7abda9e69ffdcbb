"""The models. Each of `MODELS` returns its own loss for a batch of token ids."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Transformer(nn.Module):
    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    width, 4, 4 * width, 0, batch_first=True, norm_first=True
                )
                for _ in range(depth)
            )
        )
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        logits = F.linear(self.norm(self.layers(self.embedding(ids))), self.embedding.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 0).flatten())


class TinyTensors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(500))

    def forward(self, ids: Tensor) -> Tensor:
        hidden = self.embedding(ids)
        total = torch.stack([layer(hidden) for layer in self.layers]).mean(0)
        return (total - ids.roll(1, 0).unsqueeze(-1) / VOCABULARY).square().mean()


class TenTensors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 96), nn.Linear(96, VOCABULARY, False)
        self.layers = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(96, 96), nn.GELU())))

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embedding(ids)))
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 0).flatten())


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(*_convolution(inputs, width, 1, 1), nn.ReLU()),
            *(*_convolution(width, width, 3, stride), nn.ReLU()),
            *_convolution(width, 4 * width, 1, 1),
        )
        reshapes = _convolution(inputs, 4 * width, 1, stride) if inputs != 4 * width else ()
        self.shortcut = nn.Sequential(*reshapes)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.shortcut(x))


def _convolution(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, ...]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet50(width: int = 64) -> nn.Module:
    """It classifies images. At any width it has 161 parameters and 159 buffers."""
    layers = [*_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    inputs = width
    for stage, blocks in enumerate((3, 4, 6, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width << stage, 2 if stage and not block else 1))
            inputs = 4 * width << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


VOCABULARY = 256  # the ids that a batch holds; every table is at least this large
MODELS: dict[str, Callable[[], nn.Module]] = {
    "50k": partial(Transformer, 768, 32, 2),
    "10-tensors": TenTensors,
    "1000-tensors": TinyTensors,
    "5M": partial(Transformer, 1024, 256, 6),
    "50M": partial(Transformer, 8192, 768, 6),
    "gpt2-small": partial(Transformer, 50304, 768, 12),
}
