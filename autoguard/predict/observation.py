"""What the float side of the guard knows of one step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(slots=True)
class Observation:
    """Reduced over ranks, so every rank decides alike.

    Attributes:
        step: Attempts before this one.
        loss: None when it is not given.
        grad_norm: Unscaled and before clipping. None only in the replay of a log without it.
        rates: The scheduled learning rate of each parameter group, of all the optimizers in turn.
        optimizer: The index of the one that is stepping, or of the first that shares the step.
        decay: The sum of the groups' weight decays.
        has_scheduler: A scheduler sets the rates, so a sudden drop is no correction by hand.
        sgd_rate: Under SGD, how far a gradient of norm 1 moves the weights in the end, momentum
            included, at the scheduled rate. Zero under optimizers that normalise their updates.
        overflow: The gradient is non-finite in a way that a lower loss scale may cure.
        relative_updates: For each group, how far its weights have moved since this was last
            measured, as a share of their first size.
        weight_norm: The size of all the weights, at the steps where the state was checked.
        remaining: The steps that the run has left, where a trainer says so.
        may_end_unseen: Nobody will tell the guard when the run is over.
        regrouped: Parameters were added or unfrozen, so the norm may settle at a new level.
        can_compare: This batch can be evaluated again, on other weights.
        origin: The cause that an inspection found for a non-finite value.
        corrupt: The weights or the optimizer state hold a non-finite value.
    """

    step: int
    loss: float | None
    grad_norm: float | None
    rates: Sequence[float] = ()
    optimizer: int = 0
    decay: float = 0.0
    has_scheduler: bool = False
    sgd_rate: float = 0.0
    overflow: bool = False
    relative_updates: Sequence[float] = ()
    weight_norm: float | None = None
    remaining: float = math.inf
    may_end_unseen: bool = False
    regrouped: bool = False
    can_compare: bool = False
    origin: str | None = None
    corrupt: bool = False

    @property
    def is_finite(self) -> bool:
        return all(value is None or math.isfinite(value) for value in (self.loss, self.grad_norm))
