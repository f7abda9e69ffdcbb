"""What happens to a run on the way: faults, and healthy oddities that look like faults."""

import math
from dataclasses import dataclass

import torch

from benchmarks.rescue.workloads.data import Batch
from benchmarks.rescue.workloads.job import STEPS, Learner

MID_RUN = STEPS // 2
RARE = 0.02  # share of batches
IGNORED_LABEL = -100  # the default of `cross_entropy`


@dataclass(frozen=True)
class Event:
    """Changes nothing. A subclass overrides the hooks that it needs."""

    def before_step(self, step: int, learner: Learner) -> None:
        pass

    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        """The batch is a copy, so it may be changed in place."""
        return batch

    def validation_batch(self, batch: Batch) -> Batch:
        """What the run must be good at when it ends. The batch is shared: do not change it."""
        return batch


def _rarely(generator: torch.Generator) -> bool:
    return torch.rand((), generator=generator).item() < RARE


def _transpose(batch: Batch) -> Batch:
    pixels, labels = batch
    return pixels.unflatten(1, (8, 8)).mT.flatten(1), labels


class NanRows(Event):
    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        if _rarely(generator):
            batch[0][0, 0] = math.nan
        return batch


class UnscaledShard(Event):
    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        inputs, targets = batch
        return (inputs * 255, targets) if MID_RUN <= step < MID_RUN + 12 else batch


class OutlierTargets(Event):
    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        if _rarely(generator):
            batch[1][0] = 1e6
        return batch


@dataclass(frozen=True)
class CorruptedWeight(Event):
    value: float

    def before_step(self, step: int, learner: Learner) -> None:
        if step == MID_RUN:
            weights = next(learner.model.parameters()).detach().view(-1)
            # The largest weight is sure to be in use; a random one may feed a dead unit.
            weights[weights.argmax()] = self.value


class DamagedMoments(Event):
    def before_step(self, step: int, learner: Learner) -> None:
        if step == MID_RUN:
            for state in learner.optimizer.state.values():
                state["exp_avg_sq"].zero_()
                state["exp_avg"].mul_(100)


class TaskSwitch(Event):
    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        return batch if step < MID_RUN else self.validation_batch(batch)

    def validation_batch(self, batch: Batch) -> Batch:
        pixels, labels = batch
        return pixels, (3 * labels + 1) % 10  # a permutation that moves every label


class DomainShift(Event):
    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        return batch if step < MID_RUN else _transpose(batch)

    def validation_batch(self, batch: Batch) -> Batch:
        return _transpose(batch)


class HardSource(Event):
    """Every 25th batch is transposed. Validation has both kinds, so dropping those costs."""

    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        return _transpose(batch) if step % 25 == 24 else batch

    def validation_batch(self, batch: Batch) -> Batch:
        pixels, labels = batch
        hard_pixels, hard_labels = _transpose((pixels[::4], labels[::4]))
        return torch.cat([pixels, hard_pixels]), torch.cat([labels, hard_labels])


class Unfreeze(Event):
    """Only the last layer trains until mid-run."""

    def before_step(self, step: int, learner: Learner) -> None:
        if step in (0, MID_RUN):
            *body, _head = learner.model.children()
            for layer in body:
                layer.requires_grad_(step == MID_RUN)


class ShortLastBatch(Event):
    """Each epoch of 43 batches ends on one of two rows."""

    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        inputs, targets = batch
        return (inputs[:2], targets[:2]) if step % 43 == 42 else batch


class MaskedLabels(Event):
    """A mean over no labels: the loss is NaN and the gradient is zero."""

    def train_batch(self, step: int, batch: Batch, generator: torch.Generator) -> Batch:
        if _rarely(generator):
            batch[1].fill_(IGNORED_LABEL)
        return batch
