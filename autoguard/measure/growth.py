"""Which modules' gradients have grown most since the run was last calm."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from torch import Tensor

from autoguard.measure import gradients

SHOWN = 5

Profile = tuple[Sequence[Tensor], Tensor, float]


class Growth:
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
        return {name: float(f"{growth[name]:.3g}") for name in grown[:SHOWN]}


def _profile(params: Sequence[Tensor], norm: float) -> Profile | None:
    moving = [param for param in params if param.grad is not None]
    grads = [gradients.values_of(param.grad) for param in moving if param.grad is not None]
    norms = gradients.norm_of_each(grads)
    return (moving, gradients.stack(norms), norm) if moving else None


def _by_module(profile: Profile, names: Mapping[int, str]) -> dict[str, float]:
    params, parts, true_norm = profile
    norms = parts.tolist()
    # The gradients may have been scaled or clipped, which the true total undoes.
    factor = true_norm / (math.hypot(*norms) or 1.0)
    modules: dict[str, float] = defaultdict(float)
    for param, norm in zip(params, norms, strict=True):
        name = names.get(id(param), "(unnamed)")
        module = name.rpartition(".")[0] or name
        modules[module] = math.hypot(modules[module], norm * factor)
    return modules
