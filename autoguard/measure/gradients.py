"""Norms and scaling for gradients of any kind: missing, sparse, complex, half, sharded."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.measure.shards import is_dtensor, is_share, local, shard_count, summed

# Elements. Past this, an fp32 norm on a CPU reads low (by 1% at 100M), so it is taken in parts.
CPU_CHUNK = 2**21
# Elements in the mean tensor. Below this a CPU joins them faster than it takes their norms singly.
CPU_SMALL = 2**12
# Elements. CUDA's foreach norm reads out of bounds beyond 2**31, as in ZeRO's flat moments. Before
# torch 2.6 it is also wrong if one of the tensors is empty. Those get a plain norm.
DEVICE_CHUNK = 2**31 - 1
HALVES = (torch.float16, torch.bfloat16)
MODULES_SHOWN = 5  # of those whose gradients have grown

Norm = Callable[[list[Tensor]], Tensor]
# The parameters, the norm of each one's gradient, and the true total.
Profile = tuple[Sequence[Tensor], Tensor, float]


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    params: list[Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params


def grads_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [grad for param in params if (grad := param.grad) is not None]


def values_of(tensor: Tensor) -> Tensor:
    """The dense values on this rank. An uncoalesced sparse tensor would give a wrong norm."""
    tensor = local(tensor)
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def by_kind(tensors: Sequence[Tensor]) -> Iterable[Sequence[int]]:
    """Indices, by device and dtype: a foreach operation on a mixed list launches once a tensor."""
    kinds = defaultdict(list)
    for index, tensor in enumerate(tensors):
        kinds[tensor.get_device(), tensor.dtype].append(index)
    return kinds.values()


def norm_of_each(tensors: Sequence[Tensor], order: float = 2) -> list[Tensor]:
    """Of dense tensors that need no gradient, in order. No host read."""
    found = list(tensors)
    for indices in by_kind(tensors):
        group = [tensors[index] for index in indices]
        for index, norm in zip(indices, _norms_of_a_kind(group, order), strict=True):
            found[index] = norm
    return found


def norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Scalars whose squares sum to the squared norm of what this rank holds. No host read."""
    kinds: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if type(tensor) is not Tensor or tensor.is_sparse or tensor.requires_grad:
            tensor = values_of(tensor)
        group = kinds[tensor.get_device(), tensor.dtype]
        if tensor.numel() > CPU_CHUNK and tensor.is_cpu and tensor.is_contiguous():
            group += tensor.view(-1).split(CPU_CHUNK)
        else:
            group.append(tensor)
    return [norm for group in kinds.values() for norm in _norms_of_a_kind(group)]


def _norms_of_a_kind(tensors: list[Tensor], order: float = 2) -> Sequence[Tensor]:
    # The norm of finite halves can pass the largest half.
    dtype = torch.float32 if tensors[0].dtype in HALVES else None
    sizes = [1] if tensors[0].is_cpu else list(map(Tensor.numel, tensors))
    if min(sizes) > 0 and max(sizes) <= DEVICE_CHUNK:
        return upstream.foreach_norm(tensors, order, dtype=dtype)
    usual = [tensor for tensor in tensors if 0 < tensor.numel() <= DEVICE_CHUNK]
    found = iter(upstream.foreach_norm(usual, order, dtype=dtype) if usual else ())
    return [
        next(found) if 0 < size <= DEVICE_CHUNK else _norm_of_one(tensor, order, dtype)
        for tensor, size in zip(tensors, sizes, strict=True)
    ]


def _norm_of_one(tensor: Tensor, order: float, dtype: torch.dtype | None) -> Tensor:
    return torch.linalg.vector_norm(tensor, order if tensor.numel() else 2, dtype=dtype)


def stack(scalars: Sequence[Tensor]) -> Tensor:
    """Scalars from any devices as one vector, on an accelerator where one holds any of them."""
    for scalar in scalars:
        if not scalar.is_cpu:
            device = scalar.device
            moved = [s if s.device == device else s.to(device, non_blocking=True) for s in scalars]
            return torch.stack(moved)
    return torch.stack(list(scalars))


def total(scalars: Sequence[Tensor]) -> Tensor:
    """The norm of norms."""
    return torch.linalg.vector_norm(stack(scalars)) if scalars else torch.zeros(())


def own_norm(params: Sequence[Tensor], ranks: int, flat_shards: Mapping[int, int]) -> Tensor | None:
    """This rank's share of the gradient norm: the shares' squares sum to the whole, over ranks.

    None when no parameter has a gradient.
    """
    if ranks == 1:
        grads = grads_of(params)
        return total(norms(grads)) if grads else None
    by_shards = defaultdict(list)
    for param in params:
        if (grad := param.grad) is None:
            continue
        if is_dtensor(grad):
            grad = summed(grad)
            by_shards[shard_count(grad)].append(grad)
        else:
            flat = is_share(param)
            by_shards[flat_shards.get(id(param), ranks) if flat else 1].append(grad)
    shares = [total(norms(grads)) * (count / ranks) ** 0.5 for count, grads in by_shards.items()]
    return total(shares) if shares else None


def quick_norm_for(params: Sequence[Tensor]) -> Norm | None:
    """A quicker `own_norm` for one rank, if the parameters are alike. It takes dense gradients.

    In a small model, a look at each gradient to sort it costs as much as the norm itself.
    """
    plain = all(type(param) is nn.Parameter and not is_share(param) for param in params)
    if not plain or len({(param.device, param.dtype) for param in params}) != 1:
        return None
    sizes = [param.numel() for param in params]
    if params[0].is_cpu and sum(sizes) <= min(CPU_CHUNK, CPU_SMALL * len(sizes)):
        return _norm_of_joined
    return None if params[0].is_cpu and max(sizes) > CPU_CHUNK else _norm_of_alike


def _norm_of_alike(tensors: list[Tensor]) -> Tensor:
    return torch.linalg.vector_norm(torch.stack(tuple(_norms_of_a_kind(tensors))))


def _norm_of_joined(tensors: list[Tensor]) -> Tensor:
    joined = torch.cat([tensor if tensor.ndim == 1 else tensor.flatten() for tensor in tensors])
    return torch.linalg.vector_norm(joined.float() if joined.dtype in HALVES else joined)


@torch.no_grad()
def multiply(params: Iterable[Tensor], factor: float | Tensor) -> None:
    # An alias of a sparse tensor would be given new values, and the gradient none.
    grads = [grad if type(grad) is Tensor else local(grad) for grad in grads_of(params)]
    for indices in by_kind(grads):
        group = [grads[index] for index in indices]
        near = factor.to(group[0].device).reshape(()) if isinstance(factor, Tensor) else factor
        upstream.foreach_multiply(group, near)


def unscale(params: Iterable[Tensor], scale: Tensor) -> None:
    """As a GradScaler does it, to the same bits."""
    scale = scale.cpu() if scale.device.type == "mps" else scale  # which has no float64
    multiply(params, scale.double().reciprocal().float())


def without_scale(values: Tensor, scale: Tensor | None) -> Tensor:
    return values if scale is None else values / scale.to(values.device).reshape(())


def discard(params: Iterable[Tensor]) -> None:
    """Zeroes in place, so that code which reads `.grad` after the step still finds a tensor."""
    grads = []
    for param in params:
        if (grad := param.grad) is not None and grad.is_sparse:
            param.grad = None
        elif grad is not None:
            grads.append(local(grad))
    for indices in by_kind(grads):
        upstream.foreach_zero([grads[index] for index in indices])


class Growth:
    """Which modules' gradients have grown most since the run was last calm."""

    def __init__(self) -> None:
        # The older of two, since the newer may already hold the start of the trouble.
        self._calm: deque[Profile] = deque(maxlen=2)

    def note_calm(self, params: Sequence[Tensor], norm: float) -> None:
        """No host read."""
        if profile := _profile(params, norm):
            self._calm.append(profile)

    def top(
        self, params: Sequence[Tensor], norm: float, names: Mapping[int, str]
    ) -> dict[str, float]:
        profile = _profile(params, norm) if math.isfinite(norm) else None
        if not profile or not self._calm:
            return {}
        before, now = _by_module(self._calm[0], names), _by_module(profile, names)
        growth = {name: now[name] / before[name] for name in now if before.get(name, 0) > 0}
        grown = sorted((name for name in growth if growth[name] > 1), key=lambda n: -growth[n])
        return {name: float(f"{growth[name]:.3g}") for name in grown[:MODULES_SHOWN]}


def _profile(params: Sequence[Tensor], norm: float) -> Profile | None:
    moving = [param for param in params if param.grad is not None]
    sizes = norm_of_each([values_of(grad) for grad in grads_of(moving)])
    return (moving, stack(sizes), norm) if moving else None


def _by_module(profile: Profile, names: Mapping[int, str]) -> dict[str, float]:
    params, parts, true_norm = profile
    sizes = parts.tolist()
    # The gradients may have been scaled or clipped, which the true total undoes.
    factor = true_norm / (math.hypot(*sizes) or 1.0)
    modules: dict[str, float] = defaultdict(float)
    for param, norm in zip(params, sizes, strict=True):
        name = names.get(id(param), "(unnamed)")
        module = name.rpartition(".")[0] or name
        modules[module] = math.hypot(modules[module], norm * factor)
    return modules
