"""Which optimizers share a step: those that step on the same backward pass, with the same loss."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.optim import Optimizer

from autoguard.measure.gradients import parameters_of
from autoguard.measure.meter import Meter

FIRST_STEPS = 16  # in which every optimizer is expected to step; a critic may take five a turn


@dataclass(slots=True)
class SharedStep:
    """Made when the first optimizer of a group steps. Its decision holds for the others.

    Attributes:
        members: The optimizers whose gradients were measured, the leader first.
        gradients: For the others, a mark of which tensors those were.
        passes: The backward passes that made them.
        loss: This rank's.
        update: They may step.
        left_to_scaler: Some of the gradients overflowed, and only those optimizers may not.
    """

    members: list[int]
    gradients: dict[int, list[int]]
    passes: float = 0
    loss: float | None = None
    update: bool = False
    left_to_scaler: bool = False
    followed: set[int] = field(default_factory=set)


class OptimizerGroups:
    """It learns who follows whom from the calls, and alike on all ranks."""

    def __init__(self) -> None:
        self._last: SharedStep | None = None
        self._steps = 0
        self._followers: dict[int, set[int]] = defaultdict(set)
        self._have_stepped: set[int] = set()
        self._same_loss: dict[tuple[int, int], bool] = {}

    def is_mid_step(self) -> bool:
        """An optimizer of the last step has yet to make its update."""
        return self._last is not None and len(self._last.followed) < len(self._last.members) - 1

    def lead(self, index: int, optimizers: Sequence[Optimizer]) -> SharedStep:
        """A new step. An optimizer that has yet to step is taken to be of the group."""
        self._steps += 1
        self._have_stepped.add(index)
        is_early = self._steps <= FIRST_STEPS
        unknown = {*range(len(optimizers))} - self._have_stepped if is_early else ()
        partners = sorted(self._followers[index].union(unknown))
        self._last = SharedStep([index, *partners], {i: _mark(optimizers[i]) for i in partners})
        return self._last

    def follow(
        self, index: int, optimizer: Optimizer, passes: int, meter: Meter
    ) -> SharedStep | None:
        """Collective. The step that it shares, if any. `passes` are those since the last step."""
        last, losses = self._last, meter.losses
        if last is None or not last.passes or index in (last.members[0], *last.followed):
            return None
        fresh = bool(passes) or last.gradients.get(index) not in (None, _mark(optimizer))
        if meter.ranks.size > 1:
            fresh = bool(meter.ranks.sum(torch.tensor([float(fresh)])))
        pair = last.members[0], index
        if losses and not fresh and pair not in self._same_loss:
            # A GAN may make both of its passes before either step.
            own = sum(map(float, losses)) / len(losses)
            known = last.loss is not None and math.isfinite(own + last.loss)
            same = last.passes <= 1 or math.isclose(own, last.loss or 0.0, rel_tol=1e-3)
            if verdicts := [same for known, same in meter.ranks.gather((known, same)) if known]:
                self._same_loss[pair] = all(verdicts)
        if fresh or not self._same_loss.get(pair, True):
            self._followers[pair[0]].discard(index)
            return None
        self._have_stepped.add(index)
        self._followers[pair[0]].add(index)
        last.followed.add(index)
        return last if index in last.members else None


def _mark(optimizer: Optimizer) -> list[int]:
    """A gradient that is set by hand comes from no pass that can be seen, but is a new tensor."""
    return [id(param.grad) for param in parameters_of(optimizer)]
