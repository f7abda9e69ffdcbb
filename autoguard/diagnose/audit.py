"""Checks of the stored state: weights, optimizer state and buffers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.optimizers import is_stock, state_of
from autoguard.act.state import TrainingState
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.ranges import dtype_name
from autoguard.measure import gradients
from autoguard.measure.gradients import values_of
from autoguard.measure.shards import floats_in, is_plain, is_wrapper

# Adam's |first moment| / sqrt(second moment) stays under 8 with the usual betas.
IMPOSSIBLE_MOMENT_RATIO = 100.0
ABSURD_RATE = 10.0  # for SGD; a rate of 1 is already absurd for the Adam family
# A non-finite one shows in the weights at once, so the screen need not read them.
FIRST_MOMENTS = ("exp_avg", "momentum_buffer")
FP16_ZERO = 2.0**-25  # the largest number that rounds to zero


def non_finite(tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the tensors that hold NaN or infinity. The norms screen; few are searched."""
    if math.isfinite(_norm(tensors)):
        return []
    return [
        index
        for index, tensor in enumerate(tensors)
        if not all(values_of(part).isfinite().all() for part in floats_in(tensor))
    ]


class Audit:
    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._placeholders: set[str] = set()  # buffers that held NaN from the start

    def screen(self) -> Tensor:
        """The size of the weights; non-finite if `find` may find something. No host read."""
        tensors = [t for _, key, t in self._state.optimizer_tensors() if key not in FIRST_MOMENTS]
        # Infinity in a buffer is most often a mask.
        buffers = _norm(buffer for _, buffer in self._buffers()).nan_to_num(math.nan, 0.0)
        others = 0 * gradients.total([_norm(tensors), buffers])  # NaN if any is non-finite
        return gradients.total([_norm(self._state.weights), others])

    def unchecked(self) -> str | None:
        """A notice, if some of the state is of a kind whose values cannot be read."""
        params = [param for model in self._state.models for param in model.parameters()]
        tensors = [*self._state.weights, *(t for _, _, t in self._state.optimizer_tensors())]
        odd = [t for t in tensors if not (is_plain(t) or is_wrapper(t))]
        odd += [p for p in params if _is_packed(p)]
        kinds = ", ".join(sorted({type(tensor).__name__ for tensor in odd}))
        return f"tensors of type {kinds} are not checked for NaN" if odd else None

    def find(self, cause: str) -> Fault | None:
        """The first non-finite piece of the state on this rank."""
        pieces = [(w, "", w) for w in self._state.weights] + list(self._state.optimizer_tensors())
        for index in non_finite([value for _, _, value in pieces]):
            param, key, value = pieces[index]
            kind = f"optimizer state {key} of" if key else "parameter"
            details: dict[str, Any] = {"kind": kind, "dtype": dtype_name(value.dtype)}
            if value.dtype is torch.float16 and (eps := self.vanishing_epsilon()) is not None:
                details["eps"] = eps
            return Fault(cause, self._state.names().get(id(param)), details)
        for name, buffer in self._buffers():
            if buffer.isnan().any():
                cause = "stored_state" if cause == "optimizer_update" else cause  # it writes none
                return Fault(cause, name, {"kind": "buffer"})
        return None

    def find_at_start(self) -> Fault | None:
        self._placeholders = {name for name, buffer in self._buffers() if buffer.isnan().any()}
        return self._frozen_nan() or self._misshapen_state() or self.find("initial_state")

    def impossible_moments(self) -> list[tuple[int, int]]:
        """The optimizer and place of each parameter whose Adam state no gradients could make."""
        found = []
        for index, optimizer in enumerate(self._state.optimizers):
            states = state_of(optimizer)
            for place, param in enumerate(gradients.parameters_of(optimizer)):
                if _impossible(states.get(param), optimizer):
                    found.append((index, place))
        return found

    def vanishing_epsilon(self) -> float | None:
        for optimizer in self._state.optimizers:
            for group in optimizer.param_groups:
                eps, halves = group.get("eps"), (p.dtype is torch.float16 for p in group["params"])
                if isinstance(eps, float) and eps <= FP16_ZERO and any(halves):
                    return eps
        return None

    def _frozen_nan(self) -> Fault | None:
        grads = [grad for weight in self._state.weights if (grad := weight.grad) is not None]
        if grads and not non_finite(grads):
            return None  # whatever the frozen weights hold, it does no harm
        covered = {id(weight) for weight in self._state.weights}
        params = [param for model in self._state.models for param in model.parameters()]
        frozen = [p for p in params if id(p) not in covered and not _is_packed(p)]
        for index in non_finite(frozen):
            # A frozen infinity may be a mask.
            if any(values_of(part).isnan().any() for part in floats_in(frozen[index])):
                name = self._state.names()[id(frozen[index])]
                return Fault("initial_state", name, {"kind": "parameter"})
        return None

    def _misshapen_state(self) -> Fault | None:
        # Other libraries' moments have shapes of their own: low-rank, stacked or packed.
        stock = {id(p) for o in self._state.optimizers if is_stock(o) for p in state_of(o)}
        for param, key, value in self._state.optimizer_tensors():
            if id(param) in stock and key in FIRST_MOMENTS and value.numel() != param.numel():
                problem = f"had shape {tuple(value.shape)}, not {tuple(param.shape)}"
                details = {"kind": f"optimizer state {key} of", "problem": problem}
                return Fault("initial_state", self._state.names()[id(param)], details)
        return None

    def _buffers(self) -> Iterator[tuple[str, Tensor]]:
        for name, buffer in self._state.buffers.named():
            if floats_in(buffer) and name not in self._placeholders:
                yield name, buffer


def is_absurd(rate: float, optimizer: Optimizer) -> bool:
    """The one absolute threshold. It only warns, as some optimizers are meant to run at 1."""
    adam = isinstance(optimizer, torch.optim.Adam | torch.optim.AdamW | torch.optim.RMSprop)
    return rate >= (1.0 if adam else ABSURD_RATE)


def _norm(tensors: Iterable[Tensor]) -> Tensor:
    return gradients.total(gradients.norms(part for t in tensors for part in floats_in(t)))


def _is_packed(param: Tensor) -> bool:
    """Whether a frozen parameter's bytes may be other than its dtype says, and so read as NaN.

    bitsandbytes packs 4-bit weights into bf16, and FSDP1 then hides even their class.
    """
    if param.requires_grad or is_wrapper(param):
        return False
    return type(param) is not nn.Parameter or upstream.is_flat_shard(param)


def _impossible(entries: Any, optimizer: Optimizer) -> bool:
    adams = torch.optim.Adam | torch.optim.AdamW | torch.optim.NAdam | torch.optim.RAdam
    if not (isinstance(optimizer, adams) and is_stock(optimizer)):
        return False
    if not entries or "exp_avg_sq" not in entries or entries["exp_avg"].is_complex():
        return False
    first, second = values_of(entries["exp_avg"]), values_of(entries["exp_avg_sq"])
    if not (is_plain(first) and is_plain(second)):
        return False
    # A second moment can underflow to zero where the first is tiny.
    floor = torch.finfo(second.dtype).tiny ** 0.5
    return not bool((first.abs() <= IMPOSSIBLE_MOMENT_RATIO * (second.sqrt() + floor)).all())
