"""What the float side of the guard knows of one step."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(slots=True)
class Observation:
    """Reduced over ranks, so every rank decides alike.

    Attributes:
        step: Attempts before this one.
        loss: None when it is not given.
        grad_norm: Unscaled and before clipping. None only in the replay of a log without it.
        rates: The scheduled learning rate of each parameter group.
        optimizer: The index of the one that is stepping.
        partners: The rates of the others that step on the same backward pass, by their index.
        has_scheduler: A scheduler sets its rates, so a sudden drop is no correction by hand.
        proportional: Its updates grow with the gradient, as SGD's do and Adam's do not.
        has_momentum: Each of its updates goes on in the direction of the last.
        overflow: The gradient is non-finite in a way that a lower loss scale may cure.
        update_size: |change| / |weights| of this optimizer's last update, if it was sampled.
        weight_size: The size of that sample of the weights.
        weight_norm: The size of all the weights, at the steps where the state was checked.
        regrouped: Parameters were added or unfrozen, so the norm may settle at a new level.
        edited: The user has edited the model since the last step.
        can_compare: This batch can be evaluated again, on other weights.
        origin: The cause that an inspection found for a non-finite value.
        corrupt: The weights or the optimizer state hold a non-finite value.
    """

    step: int
    loss: float | None
    grad_norm: float | None
    rates: Sequence[float] = ()
    optimizer: int = 0
    partners: Mapping[int, Sequence[float]] = field(default_factory=dict)
    has_scheduler: bool = False
    proportional: bool = False
    has_momentum: bool = True
    overflow: bool = False
    update_size: float | None = None
    weight_size: float | None = None
    weight_norm: float | None = None
    regrouped: bool = False
    edited: bool = False
    can_compare: bool = False
    origin: str | None = None
    corrupt: bool = False

    @property
    def is_finite(self) -> bool:
        return all(value is None or math.isfinite(value) for value in (self.loss, self.grad_norm))
