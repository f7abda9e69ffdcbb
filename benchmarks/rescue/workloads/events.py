"""What happens to a run on the way: faults, and healthy oddities that look like faults."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from benchmarks.rescue.workloads.data import Batch

RARE = 0.02  # share of batches
IGNORED_LABEL = -100  # the default of `cross_entropy`


@dataclass(frozen=True)
class Event:
    """Changes nothing. A subclass overrides the hooks that it needs.

    Attributes:
        at: The step at which it begins.
        length: The steps that it lasts, or that one of its cycles lasts.
        size: How strong it is, in a unit that the subclass names.
    """

    at: int = 0
    length: int = 1
    size: float = 1.0

    def active(self, step: int) -> bool:
        return self.at <= step < self.at + self.length

    def rate_factor(self, step: int) -> float:
        return 1.0

    def kl_weight(self, step: int) -> float:
        return 1.0

    def prepare(self, model: nn.Module) -> None:
        pass

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        pass

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        """The batch is a copy, so it may be changed in place."""
        return batch

    def train_loss(self, step: int, loss: Tensor, batch: Batch, model: nn.Module) -> Tensor:
        """May be called several times in a step, and must give the same result each time."""
        return loss

    def validation_batch(self, batch: Batch) -> Batch:
        """What the run must be good at when it ends. The batch is shared: do not change it."""
        return batch


def _rarely(random: Generator) -> bool:
    return torch.rand((), generator=random).item() < RARE


def _transpose(batch: Batch) -> Batch:
    pixels, labels = batch
    return pixels.unflatten(1, (8, 8)).mT.flatten(1), labels


def _join(first: Batch, second: Batch) -> Batch:
    return torch.cat([first[0], second[0]]), torch.cat([first[1], second[1]])


def _shuffle_targets(batch: Batch, random: Generator) -> Batch:
    inputs, targets = batch
    return inputs, targets[torch.randperm(len(targets), generator=random)]


def _matrices(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.ndim > 1 and param.requires_grad]


def _head(model: nn.Module) -> nn.Linear:
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1]


# Faults of the rate


class RateJump(Event):
    """The rate is multiplied by `size` for good."""

    def rate_factor(self, step: int) -> float:
        return self.size if step >= self.at else 1.0


class RateDoubles(Event):
    """The rate grows smoothly, to twice as much every `length` steps."""

    def rate_factor(self, step: int) -> float:
        return 2 ** (max(0, step - self.at) / self.length)


class RateDoublesInSteps(Event):
    def rate_factor(self, step: int) -> float:
        return 2 ** max(0, (step - self.at) // self.length + 1)


# Rates that rise on purpose, to the sound one


class SteppedWarmUp(Event):
    """The rate is raised once an epoch of `length` steps, `size` times in all."""

    def rate_factor(self, step: int) -> float:
        return min(1.0, (step // self.length + 0.1) / self.size)


class ExponentialWarmUp(Event):
    """The rate is `size` times too low until `at`, and then grows smoothly for `length` steps."""

    def rate_factor(self, step: int) -> float:
        return self.size ** min(0.0, max(0, step - self.at) / self.length - 1)


class Triangles(Event):
    """The rate climbs from a tenth for `length` steps and falls again, until step `at`."""

    def rate_factor(self, step: int) -> float:
        return 1.0 if step >= self.at else 1 - 0.9 * abs(step / self.length % 2 - 1)


# Faults of the data


class BadRows(Event):
    """One input of a rare batch is `size`."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        if _rarely(random):
            batch[0][0, 0] = self.size
        return batch


class UnscaledShard(Event):
    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        inputs, targets = batch
        return (inputs * 255, targets) if self.active(step) else batch


class OutlierTargets(Event):
    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        if _rarely(random):
            batch[1][0] = 1e6
        return batch


class JunkShard(Event):
    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        return _shuffle_targets(batch, random) if self.active(step) else batch


class ScaledLoss(Event):
    """The loss is multiplied by `size` for a while, as by a wrong sample weight."""

    def train_loss(self, step: int, loss: Tensor, batch: Batch, model: nn.Module) -> Tensor:
        return loss * self.size if self.active(step) else loss


# Faults of the state


@dataclass(frozen=True)
class Corruption(Event):
    """Damages one matrix inside the optimizer's step, as faulty hardware would.

    Attributes:
        place: Where the matrix lies, from 0 for the first to just under 1 for the last.
    """

    place: float = 0.0

    def damage(self, weights: Tensor) -> None:
        raise NotImplementedError

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        def strike(*_: object) -> None:
            if waiting:
                self.damage(waiting.pop().data.view(-1))

        if step == self.at:
            matrices = _matrices(model)
            waiting = [matrices[int(self.place * len(matrices))]]
            optimizer.register_step_post_hook(strike)


class CorruptedWeight(Corruption):
    """One weight becomes `size`."""

    def damage(self, weights: Tensor) -> None:
        # The largest weight is sure to be in use; a random one may feed a dead unit.
        weights[weights.argmax()] = self.size


class GarbledMatrix(Corruption):
    """The matrix becomes noise, `size` times as large as it was."""

    def damage(self, weights: Tensor) -> None:
        noise = torch.randn(weights.shape, generator=Generator().manual_seed(self.at))
        weights.copy_(noise * weights.std() * self.size)


class DamagedMoments(Event):
    """Second moments are zeroed, and first moments multiplied by `size`."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        if step != self.at:
            return
        for state in optimizer.state.values():
            for name, value in state.items():
                if name == "exp_avg_sq":
                    value.zero_()
                elif name in ("exp_avg", "momentum_buffer"):
                    value.mul_(self.size)


# Data that changes on purpose


class TaskSwitch(Event):
    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        return batch if step < self.at else self.validation_batch(batch)

    def validation_batch(self, batch: Batch) -> Batch:
        pixels, labels = batch
        return pixels, (3 * labels + 1) % 10  # a permutation that moves every label


class DomainShift(Event):
    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        return batch if step < self.at else _transpose(batch)

    def validation_batch(self, batch: Batch) -> Batch:
        return _transpose(batch)


class HardSource(Event):
    """Every 25th batch is transposed. Validation has both kinds, so dropping those costs."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        return _transpose(batch) if step % 25 == 24 else batch

    def validation_batch(self, batch: Batch) -> Batch:
        pixels, labels = batch
        return _join(batch, _transpose((pixels[::4], labels[::4])))


class TasksTakeTurns(Event):
    """Turns of `length` steps. The second task has transposed images, and `size` times the loss."""

    def active(self, step: int) -> bool:
        return step // self.length % 2 == 1

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        return _transpose(batch) if self.active(step) else batch

    def train_loss(self, step: int, loss: Tensor, batch: Batch, model: nn.Module) -> Tensor:
        return loss * self.size if self.active(step) else loss

    def validation_batch(self, batch: Batch) -> Batch:
        return _join(batch, _transpose(batch))


class LargeSecondTask(Event):
    """From `at`, one batch in `length` is of another task, with targets `size` times as large."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        second = step >= self.at and torch.rand((), generator=random) * self.length < 1
        return self._second(batch) if second else batch

    def validation_batch(self, batch: Batch) -> Batch:
        return _join(batch, self._second(batch))

    def _second(self, batch: Batch) -> Batch:
        """The last feature, which is otherwise noise, says which task it is."""
        inputs, targets = batch
        return inputs.index_fill(1, torch.tensor(inputs.shape[1] - 1), 5.0), self.size * (
            targets + 1
        )


class ClassesInStages(Event):
    """Four classes at first, and three more every `length` steps."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        pixels, labels = batch
        known = labels < 4 + 3 * (step // self.length)
        return (pixels[known], labels[known]) if known.sum() > 1 else batch


class EasyFirst(Event):
    """The noise in the inputs grows to `size` over `length` steps."""

    def _blur(self, batch: Batch, share: float, random: Generator) -> Batch:
        inputs, targets = batch
        return inputs + share * self.size * torch.randn(inputs.shape, generator=random), targets

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        return self._blur(batch, min(1.0, step / self.length), random)

    def validation_batch(self, batch: Batch) -> Batch:
        return self._blur(batch, 1.0, Generator().manual_seed(0))


class ShortLastBatch(Event):
    """Each epoch of `length` batches ends on one of two rows."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        inputs, targets = batch
        return (inputs[:2], targets[:2]) if (step + 1) % self.length == 0 else batch


class MaskedLabels(Event):
    """A mean over no labels: the loss is NaN and the gradient is zero."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        if _rarely(random):
            batch[1].fill_(IGNORED_LABEL)
        return batch


class JunkBursts(Event):
    """Three bursts of `length` batches with shuffled targets, `at` steps apart."""

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        burst, offset = divmod(step, self.at)
        junk = 1 <= burst <= 3 and offset < self.length
        return _shuffle_targets(batch, random) if junk else batch


class GrowingContext(Event):
    """Rows of two characters at first, and twice as long every `length` steps. Losses are summed
    along a row."""

    def positions(self, step: int, most: int) -> int:
        return min(most, 2 << step // self.length)

    def train_batch(self, step: int, batch: Batch, random: Generator) -> Batch:
        inputs, targets = batch
        count = self.positions(step, inputs.shape[1])
        return inputs[:, :count], targets[:, :count]

    def train_loss(self, step: int, loss: Tensor, batch: Batch, model: nn.Module) -> Tensor:
        return loss * batch[1].shape[1]


class SortedBatches(GrowingContext):
    """Each epoch of `length` steps runs from the shortest rows to the longest."""

    def positions(self, step: int, most: int) -> int:
        return 1 + step % self.length * most // self.length


# Losses that change on purpose


class KlRamp(Event):
    """The weight of a VAE's KL term goes from 0 to 1 in `length` steps, `size` times over."""

    def kl_weight(self, step: int) -> float:
        cycle, offset = divmod(step, 2 * self.length)
        return min(1.0, offset / self.length) if cycle < self.size else 1.0


class PenaltyRamp(Event):
    """A penalty on the size of the weights is ramped in, up to a weight of `size`."""

    def train_loss(self, step: int, loss: Tensor, batch: Batch, model: nn.Module) -> Tensor:
        if step <= self.at:
            return loss
        penalty = sum(matrix.square().sum() for matrix in _matrices(model))
        return loss + self.size * min(1.0, (step - self.at) / self.length) * penalty


class WeightDecayRamp(Event):
    """Over `length` steps, the decay grows until each step takes `size` of the weights."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        share = min(max(step - self.at, 0) / self.length, 1.0)
        for group in optimizer.param_groups:
            group["weight_decay"] = share * self.size / group["initial_lr"]


class _CountedNoise:
    """Noise in the inputs, which grows with a count that the model keeps as a buffer."""

    def __init__(self, event: Event) -> None:
        self.event = event

    def __call__(self, model: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        model.count += model.training
        share = ((model.count - self.event.at) / self.event.length).clamp(0, 1)
        noise = (1000 * inputs[0] + torch.arange(inputs[0].shape[1])).sin()  # the same each time
        return inputs[0] + self.event.size * (share if model.training else 1) * noise


class ScheduleInBuffer(Event):
    def prepare(self, model: nn.Module) -> None:
        model.register_buffer("count", torch.zeros(()))
        model.register_forward_pre_hook(_CountedNoise(self))


class EmptyTerm(Event):
    """Every `length` steps one term is a mean over nothing: a NaN loss with right gradients."""

    def train_loss(self, step: int, loss: Tensor, batch: Batch, model: nn.Module) -> Tensor:
        return loss + loss.reshape(1)[:0].mean() if (step + 1) % self.length == 0 else loss


# Weights that change on purpose. None of these tells the guard.


class TinyStart(Event):
    """The matrices begin at `size` of their usual values. If that is 0, only the last does."""

    @torch.no_grad()
    def prepare(self, model: nn.Module) -> None:
        for matrix in _matrices(model) if self.size else [_head(model).weight]:
            matrix.mul_(self.size)


class Unfreeze(Event):
    """Only the last layer trains at first."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        if step in (0, self.at):
            model.requires_grad_(step == self.at)
            _head(model).requires_grad_(True)


class Pruning(Event):
    """The smallest `size` of each matrix is zeroed, and again before each of `length` steps."""

    @torch.no_grad()
    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        if self.active(step):
            for matrix in _matrices(model):
                sizes = matrix.abs()
                limit = sizes.flatten().kthvalue(math.ceil(self.size * sizes.numel())).values
                matrix.mul_(sizes > limit)


class HeadReset(Event):
    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        if step == self.at:
            _head(model).reset_parameters()


class LoadedWeights(Event):
    """Loads weights that are shrunk to `size` of themselves, as a warm start does."""

    def before_step(self, step: int, model: nn.Module, optimizer: Optimizer) -> None:
        if step == self.at:
            shrunk = {name: self.size * param.detach() for name, param in model.named_parameters()}
            model.load_state_dict(shrunk, strict=False)
