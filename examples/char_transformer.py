"""A job that needs a rollback: a character transformer, with a warm-up that runs too high."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CONTEXT = 32
WIDTH = 48
BATCH = 16
STEPS = 600
PEAK_LR = 0.9  # about a hundred times too high
CHARACTERS = 128


def load_text() -> tuple[Tensor, Tensor]:
    """Python's own help pages, as training and validation windows of CONTEXT + 1 characters."""
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = torch.tensor(list(text.encode("ascii", "ignore")))
    windows = codes.unfold(0, CONTEXT + 1, CONTEXT)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    return windows[512:], windows[:512]


class CharTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters = nn.Embedding(CHARACTERS, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CHARACTERS)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each next character."""
        hidden = self.characters(windows[:, :-1]) + self.positions.weight
        for layer in self.layers:
            hidden = layer(hidden, self.mask, is_causal=True)
        logits = self.head(self.norm(hidden))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def warm_up(step: int) -> float:
    return (step + 1) / STEPS
