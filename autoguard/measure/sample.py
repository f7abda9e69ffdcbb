"""A few values of each of some tensors, in one vector. It shows what has changed, and how far."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.measure import gradients
from autoguard.measure.shards import is_plain, local, plain

FEW = 256  # elements, up to which the sample of every step has all of a tensor
PLACES = 32  # elements of a larger one; each costs a read from memory
WHOLE = 2**12  # elements, up to which a spread sample has all of a tensor
LEAST_STRIDE = 7  # elements; a denser sample would cost as much as reading the tensor
MOST_VALUES = 2**18  # of one tensor, such as a flat shard of billions
# Bytes. Views are kept only of tensors up to this size in all, since a view would hold on to the
# device's memory after the model has been moved away.
LARGEST_HELD = 2**28
ROUNDING = 1e-6  # relative; what a swap of weights and its inverse may leave behind
FOR_NON_FINITE = 1e15  # so that an infinite mask is equal to itself, and a distance is finite
DTYPES = {torch.float32, torch.float64, *gradients.HALVES, torch.bool, torch.uint8}
DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}

View = Callable[[Tensor], Tensor]


class Sample(NamedTuple):
    values: Tensor
    places: list[slice]  # for each tensor

    @property
    def finite(self) -> Tensor:
        return self.values.nan_to_num(FOR_NON_FINITE, FOR_NON_FINITE, -FOR_NON_FINITE)


def first_values(tensor: Tensor) -> Tensor:
    """A view of the first in memory, which are the cheapest to read."""
    values = _readable(tensor)
    return values.as_strided((min(values.numel(), FEW),), (1,))


def few_values(tensor: Tensor) -> Tensor:
    """A view of all of a small tensor, and of a few values from end to end of a large one."""
    values = _readable(tensor)
    if (size := values.numel()) <= FEW:
        return values.as_strided((size,), (1,))
    return values.as_strided((PLACES,), ((size - 1) // (PLACES - 1),))


def spread_values(tensor: Tensor) -> Tensor:
    """A view of all of a small tensor, and of about one value in each row of a large one."""
    values = _readable(tensor)
    if (size := values.numel()) <= WHOLE:
        return values.as_strided((size,), (1,))
    # One less than a row, so that the sample wanders over the columns too.
    row = size // len(values) if values.ndim > 1 else math.isqrt(WHOLE)
    stride = max(row - 1, LEAST_STRIDE, size // MOST_VALUES)
    return values.as_strided((-(-size // stride),), (stride,))


class Sampler:
    """Takes samples with a few launches, however many tensors there are, and no host read."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._addresses: list[int] | None = None
        self._all_plain = False
        self._kinds: list[list[int]] = []  # the tensors' indices, by device, dtype and layout
        self._views: list[list[Tensor]] | None = None
        self._places: list[slice] = []
        self._device: torch.device | None = None  # of the sample, if the tensors are on several

    def take(self, tensors: list[Tensor]) -> Sample:
        parts = tensors if self._all_plain else upstream.local_parts(tensors)
        if (addresses := list(map(Tensor.data_ptr, parts))) != self._addresses:
            self._lay_out(tensors)
            self._addresses = addresses
        views = self._views or [[self._view(tensors[i]) for i in kind] for kind in self._kinds]
        if len(views) == 1:
            return Sample(torch.cat(views[0]).float(), self._places)
        kinds = [torch.cat(kind).float() for kind in views] or [torch.zeros(0)]
        if self._device is not None:
            kinds = [kind.to(self._device, non_blocking=True) for kind in kinds]
        return Sample(torch.cat(kinds), self._places)

    def _lay_out(self, tensors: list[Tensor]) -> None:
        self._all_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
        views = list(map(self._view, tensors))
        # One strided view would make `cat` copy all the others slowly too.
        halves = (
            [index for index in kind if views[index].is_contiguous() is dense]
            for kind in gradients.by_kind(views)
            for dense in (True, False)
        )
        self._kinds = list(filter(None, halves))
        self._places, start = [slice(0, 0)] * len(views), 0
        for index in (index for kind in self._kinds for index in kind):
            self._places[index] = slice(start, start := start + len(views[index]))
        devices = sorted({view.device for view in views}, key=lambda device: device.type == "cpu")
        self._device = devices[0] if devices[1:] else None
        held = sum(view.untyped_storage().nbytes() for view in views if not view.is_cpu)
        kept = [[views[index] for index in kind] for kind in self._kinds]
        self._views = kept if held <= LARGEST_HELD else None


def distance(old: Sample, new: Sample) -> Tensor | float:
    """No wait for a device."""
    if old.places is not new.places and old.places != new.places:
        return FOR_NON_FINITE
    if old is new or (old.values.is_cpu and new.values.is_cpu and old.values.equal(new.values)):
        return 0.0
    return torch.dist(old.finite.to(new.values.device), new.finite)


def changed(old: Sample, new: Sample, earlier: Sample | None = None) -> set[int]:
    """The indices of the tensors that differ. A value may go back towards its `earlier` one."""
    before, now = old.finite.cpu(), new.finite.cpu()
    first = earlier.finite.cpu() if earlier and earlier.places == old.places else before
    lowest, highest = torch.minimum(first, before), torch.maximum(first, before)
    found = set()
    for index, (was, place) in enumerate(zip(old.places, new.places, strict=True)):
        values = now[place]
        if len(values) != was.stop - was.start or not torch.allclose(
            values, values.clamp(lowest[was], highest[was]), ROUNDING, 0.0
        ):
            found.add(index)
    return found


def has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout is torch.strided


def _readable(tensor: Tensor) -> Tensor:
    """This rank's values. Empty for a tensor whose values cannot be read."""
    values = local(tensor)
    if not is_plain(values) or values.is_sparse or 0 in values.stride():
        return torch.zeros(0)
    values = torch.view_as_real(plain(values)) if values.is_complex() else plain(values)
    return values if values.dtype in DTYPES else torch.zeros(0)
