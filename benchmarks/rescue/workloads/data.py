"""Data that ships inside Python and scikit-learn. Nothing here depends on a run's seed."""

from dataclasses import dataclass
from functools import cache
from pydoc_data.topics import topics

import torch
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from torch import Tensor

Batch = tuple[Tensor, Tensor]

ALPHABET = 64  # ASCII from the space to the underscore: capitals, digits and punctuation
CONTEXT = 16  # characters in one example
TEXT_VALIDATION_ROWS = 1024
VALIDATION_SHARE = 0.25
PIXEL_NOISE = 0.2  # standard deviation, on pixels from 0 to 1


@dataclass(frozen=True)
class Dataset:
    train: Batch
    validation: Batch

    def sample(self, size: int, generator: torch.Generator) -> Batch:
        inputs, targets = self.train
        rows = torch.randint(len(inputs), (size,), generator=generator)
        return inputs[rows], targets[rows]


def split(inputs: Tensor, targets: Tensor, held_out: int | None = None) -> Dataset:
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    cut = held_out or int(len(inputs) * VALIDATION_SHARE)
    train, validation = order[cut:], order[:cut]
    return Dataset((inputs[train], targets[train]), (inputs[validation], targets[validation]))


@cache
def text() -> Dataset:
    """Next-character prediction on Python's own help pages."""
    # Runs of indentation would be free marks for any model, so collapse them.
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    codes = torch.tensor(list(prose.upper().encode("ascii", errors="ignore"))) - ord(" ")
    characters = codes[(codes >= 0) & (codes < ALPHABET)]
    rows = characters.unfold(0, CONTEXT + 1, CONTEXT + 1)
    return split(rows[:, :-1], rows[:, 1:], TEXT_VALIDATION_ROWS)


@cache
def short_text() -> Dataset:
    """Half the context, since a recurrent net pays for each position in turn."""
    whole, half = text(), CONTEXT // 2
    train, validation = (
        (inputs.reshape(-1, half), targets.reshape(-1, half))
        for inputs, targets in (whole.train, whole.validation)
    )
    return Dataset(train, validation)


def _digits(classes: int) -> Dataset:
    pixels, labels = load_digits(n_class=classes, return_X_y=True)
    return split(torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(labels))


@cache
def digits() -> Dataset:
    """Handwritten digits, as rows of 64 pixels from 0 to 1."""
    return _digits(10)


@cache
def noisy_digits() -> Dataset:
    """Many noisy copies of each digit, so that a long run cannot learn its rows by heart."""
    generator = torch.Generator().manual_seed(0)

    def copies(batch: Batch, count: int) -> Batch:
        pixels, labels = batch[0].repeat(count, 1), batch[1].repeat(count)
        return pixels + PIXEL_NOISE * torch.randn(pixels.shape, generator=generator), labels

    return Dataset(copies(digits().train, 48), copies(digits().validation, 4))


@cache
def zeros_and_ones() -> Dataset:
    """Two digits so easy to tell apart that the loss falls towards zero."""
    return _digits(2)


def _diabetes(unit: float) -> Dataset:
    inputs, targets = (
        torch.tensor(array, dtype=torch.float32) for array in load_diabetes(return_X_y=True)
    )
    return split((inputs - inputs.mean(0)) / inputs.std(0), targets[:, None] * unit)


@cache
def diabetes() -> Dataset:
    """Standardised features, and targets as they come: 25 to 346."""
    return _diabetes(1)


@cache
def diabetes_large_targets() -> Dataset:
    return _diabetes(100)


@cache
def diabetes_small_targets() -> Dataset:
    return _diabetes(0.003)


def _friedman(mean: float, deviation: float) -> Dataset:
    inputs, targets = (
        torch.tensor(array, dtype=torch.float32)
        for array in make_friedman1(16384, noise=1.0, random_state=0)
    )
    targets = mean + deviation * (targets - targets.mean()) / targets.std()
    return split((inputs - inputs.mean(0)) / inputs.std(0), targets[:, None], 2048)


@cache
def friedman() -> Dataset:
    """A smooth function of ten features, plus noise. Features and targets are standardised."""
    return _friedman(0, 1)


@cache
def friedman_unscaled() -> Dataset:
    return _friedman(300, 200)
