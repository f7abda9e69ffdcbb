"""Lowers the learning rate for the length of one update, unseen by any scheduler."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.optim import Optimizer

T = TypeVar("T")


def scheduled_rates(optimizer: Optimizer) -> list[Any]:
    """Some optimizers work out their own rate, and leave this one None."""
    return [0.0 if (rate := group.get("lr")) is None else rate for group in optimizer.param_groups]


def with_scaled_rates(optimizer: Optimizer, scales: Sequence[float], update: Callable[[], T]) -> T:
    groups = zip(optimizer.param_groups, scales, strict=False)
    scaled = [(group, group["lr"], scale) for group, scale in groups if scale < 1]
    try:
        for group, rate, scale in scaled:
            group["lr"] = rate * scale  # out of place, as the rate may be a tensor
        return update()
    finally:
        for group, rate, _ in scaled:
            group["lr"] = rate
