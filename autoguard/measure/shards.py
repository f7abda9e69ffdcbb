"""One view of plain, sharded and quantised tensors: the values that this rank holds."""

import gc
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autoguard import upstream

FSDP = "torch.distributed.fsdp"


def loaded_class(module: str, name: str) -> Any:
    """A class for `isinstance`, without the cost of an import that the user never made."""
    return getattr(sys.modules.get(module), name, ())


def fsdp1_class() -> Any:
    return loaded_class(FSDP, "FullyShardedDataParallel")


def fsdp2_class() -> Any:
    """Wherever this release of torch keeps it."""
    return tuple(loaded_class(home, "FSDPModule") for home in (FSDP, upstream.OLD_FSDP2))


def is_zero_redundancy(optimizer: Any) -> bool:
    return isinstance(optimizer, loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer"))


def instances(kind: Any) -> list[Any]:
    """Every live object of a class. Slow, but what wraps a module leaves no mark on it."""
    return [found for found in gc.get_objects() if issubclass(type(found), kind)] if kind else []


def is_capturing() -> bool:
    """A CUDA graph is being recorded, so no tensor has its values yet, and none may be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_dtensor(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    """This rank's values. Writing to them is hidden from autograd, so a restore between one
    network's forward and backward passes (as in a GAN) raises no version error."""
    if type(tensor) is not Tensor and is_dtensor(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()  # type: ignore[attr-defined]
    return tensor.data


def is_plain(tensor: Tensor) -> bool:
    """Whether its values lie in its own memory, in a form that can be copied."""
    if (kind := type(tensor)) is not Tensor and kind is not nn.Parameter:
        dispatches = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        if dispatches or nn.parameter.is_lazy(tensor):
            return False
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    return tensor.layout is torch.strided or tensor.is_sparse


def is_dense_float(tensor: Tensor) -> bool:
    """The bytes of a quantised tensor are not the numbers that its dtype says."""
    known = type(tensor) in (Tensor, nn.Parameter) or is_dtensor(tensor)
    dense = tensor.layout is torch.strided and not tensor.is_meta
    return known and dense and tensor.is_floating_point() and tensor.element_size() > 1


def plain(tensor: Tensor) -> Tensor:
    """Like `local` for a tensor that `is_plain`, and without any subclass's behaviour."""
    values = tensor.data
    return values if type(values) is Tensor else values.as_subclass(Tensor)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is made of other tensors, as a DTensor and torchao's quantised ones are."""
    return hasattr(tensor, "__tensor_flatten__") and not is_plain(tensor)


def unwrap(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """Its parts by name, and whatever else `__tensor_unflatten__` needs."""
    names, context = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, context


def floats_in(tensor: Tensor) -> list[Tensor]:
    """The plain tensors in it that have a norm: of a quantised one, only the scales."""
    if is_plain(tensor):
        has_norm = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
        return [plain(tensor)] if has_norm else []
    parts = unwrap(tensor)[0].values() if is_wrapper(tensor) else ()
    return [found for part in parts if isinstance(part, Tensor) for found in floats_in(part)]


def summed(tensor: Any) -> Tensor:
    """A DTensor with no sum pending, such as the gradient of a sequence-parallel norm layer has.

    Collective for those: the norm of a sum does not follow from the norms of its terms.
    """
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if p.is_partial() else p for p in tensor.placements]
    return tensor.detach().redistribute(placements=placements)


def shard_count(tensor: Any) -> int:
    """Into how many distinct parts a DTensor is cut."""
    mesh = tensor.device_mesh
    cuts = enumerate(tensor.placements)
    return math.prod(mesh.size(dim) for dim, placement in cuts if not placement.is_replicate())


def is_share(param: Tensor) -> bool:
    """Whether it is this rank's part of a parameter, though it looks like a whole one."""
    return upstream.is_flat_shard(param) or hasattr(param, "whole_shape")


def whole_shape(param: Tensor) -> torch.Size:
    return getattr(param, "whole_shape", param.shape)


def is_sharded(params: Iterable[Tensor]) -> bool:
    return any(is_dtensor(param) or is_share(param) for param in params)


def flat_shard_counts(models: Iterable[nn.Module]) -> dict[int, int]:
    """The shard count of each FSDP1 parameter, by its id."""
    fsdp = fsdp1_class()
    units = [module for model in models for module in model.modules() if isinstance(module, fsdp)]
    if dist.is_available() and dist.is_initialized():
        units += instances(fsdp)  # the outermost may wrap the model that the guard was given
    counts = {}
    # Inner units last, as an outer one lists their parameters too.
    for unit in sorted(set(units), key=lambda unit: -len(list(unit.modules()))):
        whole = unit.sharding_strategy.name == "NO_SHARD"
        count = 1 if whole else unit.process_group.size()
        counts.update({id(param): count for param in unit.parameters()})
    return counts


def flat_units(params: Sequence[Tensor]) -> list[nn.Module]:
    """The FSDP1 modules of these parameters. The outermost may wrap the guard's own model."""
    flat = {id(param) for param in params if upstream.is_flat_shard(param)}
    units = instances(fsdp1_class()) if flat else []
    return [unit for unit in units if any(id(param) in flat for param in unit.parameters())]


def reshard(models: Iterable[nn.Module]) -> None:
    """FSDP keeps gathered weights after a lone forward pass, and would use them though stale."""
    fsdp1, fsdp2 = fsdp1_class(), fsdp2_class()
    units: list[Any] = [module for model in models for module in model.modules()]
    for unit in units:
        if isinstance(unit, fsdp1):
            upstream.free_gathered_weights(unit)
        elif isinstance(unit, fsdp2):
            unit.reshard()
