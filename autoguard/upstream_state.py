"""Private names of other libraries that snapshots and measurements need."""

from typing import Any

import torch
from torch import Tensor

# A context manager: the tensor's count of writes in place is afterwards what it was before.
same_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
# Where FSDP2 was before torch 2.6.
OLD_FSDP2 = "torch.distributed._composable.fsdp"


def free_gathered_weights(fsdp1_unit: Any) -> None:
    """What FSDP1 does for itself only after a backward pass."""
    handle = fsdp1_unit._handle
    if handle is None or not handle.uses_sharded_strategy:
        return
    if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False


def foreach_multiply(tensors: list[Tensor], factor: float | Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_zero(tensors: list[Tensor]) -> None:
    torch._foreach_zero_(tensors)
