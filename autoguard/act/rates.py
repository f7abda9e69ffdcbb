"""Reads the optimizers' rates, and lowers them for one update, unseen by any scheduler."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.optim import SGD, Optimizer

T = TypeVar("T")


def scheduled_rates(optimizer: Optimizer) -> list[Any]:
    """Some optimizers work out their own rate, and leave this one None."""
    rates = [group.get("lr") for group in optimizer.param_groups]
    return [rate if isinstance(rate, Tensor) else float(rate or 0.0) for rate in rates]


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


def sgd_rate(
    optimizers: Sequence[Optimizer], stepping: Collection[int], rates: Sequence[float]
) -> float:
    """As in `Observation`. `rates` are those of all the optimizers' groups, in turn."""
    largest, remaining = 0.0, iter(rates)
    for index, optimizer in enumerate(optimizers):
        for group, rate in zip(optimizer.param_groups, remaining, strict=False):
            if index in stepping and isinstance(optimizer, SGD) and group.get("momentum", 0) < 1:
                gain = (1 - group.get("dampening", 0)) / (1 - group.get("momentum", 0))
                largest = max(largest, rate * float(gain))
    return largest


def adam_settings(optimizers: Sequence[Optimizer]) -> list[dict[str, float]]:
    """For each group, its epsilon and its beta2. Empty where the optimizer is no kind of Adam."""
    return [
        {"eps": group["eps"], "beta2": float(group["betas"][1])}
        if isinstance(group.get("eps"), float) and len(group.get("betas") or ()) > 1
        else {}
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]
