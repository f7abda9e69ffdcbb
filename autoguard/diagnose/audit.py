"""Checks of the stored state: weights, optimizer state and buffers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard.act.state import TrainingState, state_of
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.ranges import dtype_name
from autoguard.measure import gradients
from autoguard.measure.gradients import values_of

# Adam's |first moment| / sqrt(second moment) stays under 8 with the usual betas.
IMPOSSIBLE_MOMENT_RATIO = 100.0
ABSURD_RATE = 10.0  # for SGD; a rate of 1 is already absurd for the Adam family
# A non-finite one shows in the weights at once, so the screen need not read them.
FIRST_MOMENTS = ("exp_avg", "momentum_buffer")
FP16_ZERO = 2.0**-25  # the largest number that rounds to zero


def non_finite(tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the tensors that hold NaN or infinity. The norms screen; few are searched."""
    if math.isfinite(gradients.total(gradients.norms(tensors))):
        return []
    return [index for index, tensor in enumerate(tensors) if not values_of(tensor).isfinite().all()]


class Audit:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._placeholders: set[str] = set()  # buffers that held NaN from the start

    def screen(self) -> Tensor:
        """The size of the weights; non-finite if `find` may find something. No host read."""
        tensors = [t for _, key, t in self._state.optimizer_tensors() if key not in FIRST_MOMENTS]
        # Infinity in a buffer is most often a mask.
        tensors += [b.nan_to_num(math.nan, 0.0, 0.0) for _, b in self._buffers()]
        others = 0 * gradients.total(gradients.norms(tensors))  # NaN if any is non-finite
        return gradients.total([*gradients.norms(self._state.weights), others])

    def find(self, cause: str) -> Fault | None:
        """The first non-finite piece of the state on this rank."""
        pieces = [(w, "", w) for w in self._state.weights] + list(self._state.optimizer_tensors())
        for index in non_finite([value for _, _, value in pieces]):
            param, key, value = pieces[index]
            kind = f"optimizer state {key} of" if key else "parameter"
            details: dict[str, Any] = {"kind": kind, "dtype": dtype_name(value.dtype)}
            if value.dtype is torch.float16 and (eps := self.vanishing_epsilon()) is not None:
                details["eps"] = eps
            return Fault(cause, self._state.names()[id(param)], details)
        for name, buffer in self._buffers():
            if buffer.isnan().any():
                return Fault(
                    cause.replace("optimizer_update", "stored_state"), name, {"kind": "buffer"}
                )
        return None

    def find_at_start(self) -> Fault | None:
        self._placeholders = {name for name, buffer in self._buffers() if buffer.isnan().any()}
        covered = {id(weight) for weight in self._state.weights}
        params = [param for model in self._state.models for param in model.parameters()]
        frozen = [p for p in params if id(p) not in covered and _has_norm(p)]
        for index in non_finite(frozen):
            if values_of(frozen[index]).isnan().any():  # a frozen infinity may be a mask
                name = self._state.names()[id(frozen[index])]
                return Fault("initial_state", name, {"kind": "parameter"})
        return self._misshapen_state() or self.find("initial_state")

    def impossible_moments(self) -> list[tuple[int, int]]:
        """The channel and index of each parameter whose Adam state no gradients could have made."""
        found = []
        for channel, optimizer in enumerate(self._state.optimizers):
            states = state_of(optimizer)
            for index, param in enumerate(gradients.parameters_of(optimizer)):
                if _impossible(states.get(param), optimizer):
                    found.append((channel, index))
        return found

    def vanishing_epsilon(self) -> float | None:
        for optimizer in self._state.optimizers:
            for group in optimizer.param_groups:
                eps, halves = group.get("eps"), (p.dtype is torch.float16 for p in group["params"])
                if isinstance(eps, float) and eps <= FP16_ZERO and any(halves):
                    return eps
        return None

    def _misshapen_state(self) -> Fault | None:
        for param, key, value in self._state.optimizer_tensors():
            if key in FIRST_MOMENTS and value.numel() != param.numel():
                problem = f"had shape {tuple(value.shape)}, not {tuple(param.shape)}"
                details = {"kind": f"optimizer state {key} of", "problem": problem}
                return Fault("initial_state", self._state.names()[id(param)], details)
        return None

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._state.buffers.named():
            if _has_norm(buffer) and name not in self._placeholders:
                yield name, buffer


def is_absurd(rate: float, optimizer: Optimizer) -> bool:
    """The one absolute threshold. It only warns, as some optimizers are meant to run at 1."""
    adam = isinstance(optimizer, torch.optim.Adam | torch.optim.RMSprop)
    return rate >= (1.0 if adam else ABSURD_RATE)


def _has_norm(tensor: Tensor) -> bool:
    """Quantised and offloaded weights have none."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.element_size() > 1


def _impossible(entries: Any, optimizer: Optimizer) -> bool:
    if not isinstance(optimizer, torch.optim.Adam | torch.optim.NAdam | torch.optim.RAdam):
        return False
    if not entries or "exp_avg_sq" not in entries or entries["exp_avg"].is_complex():
        return False
    first, second = values_of(entries["exp_avg"]), values_of(entries["exp_avg_sq"])
    # A second moment can underflow to zero where the first is tiny.
    floor = torch.finfo(second.dtype).tiny ** 0.5
    return not bool((first.abs() <= IMPOSSIBLE_MOMENT_RATIO * (second.sqrt() + floor)).all())
