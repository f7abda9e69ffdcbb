"""Counts the operations that the guard launches. On a GPU each costs a few microseconds."""

from collections import Counter
from statistics import median_low
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from autoguard import GuardedOptimizer
from benchmarks.overhead.models import resnet50

WARM_UP = 12  # steps that are not counted: the start-up checks are in them
ALLOCATIONS = ("empty", "new_empty", "lift_fresh")


class Launches(TorchDispatchMode):
    """Views are free. A foreach operation on mixed dtypes or devices launches once a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__
        if name.startswith("_foreach"):
            lists = [arg for arg in args if isinstance(arg, list | tuple)]
            kinds = {(t.dtype, t.device) for each in lists for t in each if torch.is_tensor(t)}
            self.counts[name] += 1 if len(kinds) == 1 else len(args[0])
        elif op.namespace == "aten" and not op.is_view and not name.startswith(ALLOCATIONS):
            self.counts[name] += 1
        return op(*args, **kwargs or {})


class _Idle(torch.optim.SGD):
    """It launches nothing of its own. Like any optimizer that is not fused, it cannot unscale."""

    def step(self, closure: Any = None) -> None:
        pass


def count(model: nn.Module, fp16: bool, steps: int) -> list[Counter[str]]:
    """For each step, the guard's operations by name. Under fp16 it also unscales the gradients."""
    device = next(model.parameters()).device
    scaler = torch.amp.GradScaler(device.type, 2.0, enabled=fp16)
    # At any other rate, the guard would go on looking at weights that never move.
    optimizer = GuardedOptimizer(_Idle(model.parameters(), 0.0), model, scaler=scaler)
    guarded_step, counts = optimizer.step, []

    def counted_step(**given: Any) -> None:  # the scaler's own work is not the guard's
        with Launches() as launches:
            guarded_step(**given)
        counts.append(launches.counts)

    optimizer.step = counted_step
    images = torch.randn(4, 3, 33, 33, device=device)
    scaler.scale(loss := model(images).square().mean()).backward()
    grads = [param.grad for param in model.parameters()]
    for _ in range(WARM_UP + steps):
        for param, grad in zip(model.parameters(), grads, strict=True):
            param.grad = grad.clone()
        scaler.step(optimizer, loss=loss)
        scaler.update()
    optimizer.close()
    return counts[WARM_UP:]


def on_resnet50(device: str, steps: int = 64) -> str:
    lines = []
    for fp16 in (False, True):
        totals = [counts.total() for counts in count(resnet50().to(device), fp16, steps)]
        lines.append(
            f"ResNet-50, {'fp16' if fp16 else 'fp32'}: {median_low(totals)} launches on most "
            f"steps, {sum(totals) / steps:.1f} on average, {max(totals)} at most"
        )
    return "\n".join(lines)
