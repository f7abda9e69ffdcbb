"""Collects a step's scalars on the device, then reads them with one collective and one read."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autoguard.measure import gradients
from autoguard.measure.ranks import Ranks
from autoguard.measure.shards import is_dtensor, is_sharded, local

Scalar = Tensor | float


@dataclass(slots=True)
class Reading:
    """One step's measurements, the same on every rank except for the `own_` ones."""

    loss: float | None
    grad_norm: float | None
    scale: float | None
    rates: list[float]
    state_screen: float
    has_news: bool  # some rank has something to tell the others
    totals: list[float]  # whatever else was to be summed over the ranks
    screened_update: bool
    own_loss: float | None
    own_norm: float | None
    idle: float = 0.0  # above zero if some parameter may not be training

    @property
    def state_suspect(self) -> bool:
        return not math.isfinite(self.state_screen)


@dataclass
class Meter:
    """What is known of the coming step."""

    ranks: Ranks = field(default_factory=Ranks)
    flat_shards: dict[int, int] = field(default_factory=dict)
    losses: list[Scalar] = field(default_factory=list)
    # A norm from before the user's clipping, and whether nothing but that clipping followed.
    early_norms: dict[int, tuple[Tensor, bool]] = field(default_factory=dict)
    # The size of the weights, if it was measured; non-finite when the state needs a closer look.
    state_screen: Scalar = 0.0
    screened_update: bool = False  # the screen ran straight after an update
    # For each list of parameters, by its first, its length, its dtype and its place.
    _quick_norms: dict[tuple[Any, ...], gradients.Norm | None] = field(default_factory=dict)

    def observe(self, loss: Any, last: bool = False) -> None:
        """The `last` is read at once. Others are copied, as a CUDA graph reuses its tensor."""
        loss = _as_scalar(loss)
        self.losses.append(loss if last or isinstance(loss, float) else loss.clone())

    def own_norm(self, params: Sequence[Tensor]) -> Tensor | None:
        if self.ranks.size == 1 and params:
            key = id(params[0]), len(params), params[0].dtype, params[0].is_cpu
            if key not in self._quick_norms:
                self._quick_norms[key] = gradients.quick_norm_for(params)
            if quick_norm := self._quick_norms[key]:
                grads = gradients.grads_of(params)
                try:
                    return quick_norm(grads) if grads else None
                except RuntimeError:  # a sparse gradient, or a layer that has been moved
                    self._quick_norms[key] = None
        return gradients.own_norm(params, self.ranks.size, self.flat_shards)

    def whole_norm(self, params: Sequence[Tensor]) -> Tensor:
        """The norm of the gradients as they are now. Collective."""
        own = self.own_norm(params)
        if own is None:
            own = torch.zeros(())
        if self.ranks.size == 1:
            return own
        return self.ranks.sum(own.to(self.ranks.device).double().square()).sqrt()

    def note_early(self, index: int, norm: Tensor, final: bool) -> None:
        earlier, was_final = self.early_norms.get(index, (None, False))
        if earlier is not None and not was_final:
            norm = torch.maximum(earlier, norm.to(earlier.device))
        self.early_norms[index] = norm, final

    def clip(self, index: int, params: Sequence[Tensor], max_norm: float) -> Tensor:
        """The user's clipping. Where torch's own function works it runs, for the same bits."""
        grads = gradients.grads_of(params)
        sharded = is_sharded(params)  # not by the gradients, which may differ from rank to rank
        if not sharded and not any(grad.is_sparse for grad in grads):
            norm = torch.nn.utils.clip_grad_norm_(params, max_norm)
            if grads:
                self.note_early(index, norm.float() / self.ranks.size**0.5, final=True)
            return norm
        own = self.own_norm(params)
        if own is not None:
            self.note_early(index, own, final=True)
        meshes = {getattr(param, "device_mesh", None) for param in params if param.requires_grad}
        if sharded and len(meshes) == 1 and None not in meshes:
            return torch.nn.utils.clip_grad_norm_(params, max_norm)
        norm = self.whole_norm(params) if sharded or own is None else own * self.ranks.size**0.5
        norm = norm.float()
        gradients.multiply(params, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def true_norm(
        self, index: int, params: Sequence[Tensor], carried: Tensor | None
    ) -> Tensor | None:
        """This rank's share of one optimizer's norm, without the `carried` loss scale."""
        early, final = self.early_norms.get(index, (None, False))
        if final or (now := self.own_norm(params)) is None:
            return early
        now = gradients.without_scale(now, carried)
        return now if early is None else torch.maximum(early, now)

    def add_to_screen(self, spoilt: Scalar) -> None:
        """`spoilt` is zero, or NaN."""
        if isinstance(spoilt, Tensor) and isinstance(self.state_screen, Tensor):
            self.state_screen = gradients.stack([self.state_screen, spoilt]).sum()
        else:
            self.state_screen = self.state_screen + spoilt

    def read(
        self,
        norm: Tensor | None,
        rates: Sequence[Scalar],
        scale: Tensor | None = None,
        has_news: bool = False,
        totals: Sequence[Scalar] = (),
    ) -> Reading:
        """Collective. The rates are the first rank's, and the totals are summed over all."""
        rates = [rate.reshape(()) if isinstance(rate, Tensor) else rate for rate in rates]
        loss = _mean(self.losses) if self.losses else None
        known = [loss, norm, None if scale is None else scale.reshape(())]
        flags = [self.state_screen, float(has_news), *totals]
        screened, self.state_screen, self.screened_update = self.screened_update, 0.0, False
        if self.ranks.size == 1:
            values = own = _read([*known, *flags, *rates])
        else:
            values, own = self._reduce(known, flags, rates)
        screen, news, *sums = values[len(known) : len(known) + len(flags)]
        measured = values[0], values[1], values[2], values[len(known) + len(flags) :]
        return Reading(*measured, screen, news > 0, sums, screened, own[0], own[1])

    def _reduce(
        self, known: list[Any], flags: list[Scalar], rates: Sequence[Scalar]
    ) -> tuple[list[Any], list[Any]]:
        """The values for all ranks together, and this rank's own loss and norm."""
        present = [float(value is not None) for value in known]
        # The first rank's rates: a scheduler that is fed local losses can differ between ranks.
        # Times zero, so that a NaN still shows.
        rates = [0.0 * rate for rate in rates] if self.ranks.rank else rates
        parts = [0.0 if value is None else value for value in (*present, *known, *flags, *rates)]
        own = _vector(parts, self.ranks.device)
        shared, count = own.clone(), len(known)
        shared[count + 1].square_()
        shared = self.ranks.sum(shared)
        *numbers, loss, norm = torch.cat([shared, own[count:][:2]]).tolist()
        counts, sums, rest = numbers[:count], numbers[count : 2 * count], numbers[2 * count :]
        means = [value / n if n else None for value, n in zip(sums, counts, strict=True)]
        means[1] = math.sqrt(sums[1]) if counts[1] else None
        return [*means, *rest], [loss if present[0] else None, norm if present[1] else None]


def _vector(scalars: list[Scalar], device: torch.device) -> Tensor:
    """In float64. The plain numbers cross to the device together."""
    numbers = [0.0 if isinstance(scalar, Tensor) else scalar for scalar in scalars]
    vector = torch.tensor(numbers, dtype=torch.float64).to(device, non_blocking=True)
    for index, scalar in enumerate(scalars):
        if isinstance(scalar, Tensor):
            vector[index] = scalar.to(device, non_blocking=scalar.is_cpu)
    return vector


def _as_scalar(loss: Any) -> Scalar:
    if isinstance(loss, Tensor):
        if loss.numel() != 1:
            raise ValueError(
                f"the loss must be a scalar, but has shape {tuple(loss.shape)}: "
                "reduce it first, for example with loss.mean()"
            )
        loss = local(loss) if is_dtensor(loss) else loss.detach()
        return loss.reshape(()) if loss.ndim else loss
    if isinstance(loss, numbers.Real):
        return float(loss)
    raise TypeError(
        f"the loss must be a scalar tensor or a number, not {type(loss).__name__}: "
        "pass the value that you call backward() on"
    )


def _mean(losses: list[Scalar]) -> Scalar:
    if len(losses) == 1:
        return losses[0]
    return gradients.stack([torch.as_tensor(loss) for loss in losses]).float().mean()


def _read(values: list[Any]) -> list[Any]:
    """Replaces the list's tensors by floats. This is the step's one host read."""
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
    if places:
        numbers = gradients.stack([values[place] for place in places]).tolist()
        for place, number in zip(places, numbers, strict=True):
            values[place] = number
    return values
