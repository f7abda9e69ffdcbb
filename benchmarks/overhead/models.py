"""The models. Each returns its own loss for a batch of token ids."""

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


VOCABULARY = 256  # the ids that a batch holds; every table is at least this large
MODELS: dict[str, Callable[[], nn.Module]] = {
    "50k": partial(Transformer, 768, 32, 2),
    "1000-tensors": TinyTensors,
    "5M": partial(Transformer, 1024, 256, 6),
    "50M": partial(Transformer, 8192, 768, 6),
    "gpt2-small": partial(Transformer, 50304, 768, 12),
}
