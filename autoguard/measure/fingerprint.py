"""A sample of some tensors' values, which shows whether anything has written to them.

Version counters miss a write through `.data`, and count a clamp that changes nothing. So a small
tensor is judged by all its values, and a large one by one value of each row and by its counter.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.measure import gradients
from autoguard.measure.shards import is_dtensor, is_plain, local, plain

WHOLE = 2**12  # elements, up to which a tensor is small
LEAST_STRIDE = 63  # elements; a denser sample would cost as much as reading the tensor
ROUNDING = 1e-6  # relative; what a swap of weights and its inverse may leave behind
FOR_NON_FINITE = 1e15  # so that an infinite mask is equal to itself, and a distance is finite
DTYPES = {torch.float32, torch.float64, *gradients.HALVES, torch.bool, torch.uint8}
DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}


class Sample(NamedTuple):
    values: Tensor
    places: list[slice]  # for each tensor
    versions: list[int]  # for each tensor that is not sampled whole


class Fingerprint:
    """Holds the last three samples. `take`, `restart` and `distance` make no host read."""

    def __init__(self, tensors: Callable[[], list[Tensor]]) -> None:
        """`tensors` gives the same number at each call, though a buffer may be a new object."""
        self._tensors = tensors
        self._addresses: list[int] | None = None
        self._samples = [self._sample()] * 3

    def take(self, replace_last: bool = False) -> None:
        self._samples = [
            *(self._samples[:2] if replace_last else self._samples[1:]),
            self._sample(),
        ]

    def restart(self) -> None:
        self._samples = [self._sample()] * 3

    def distance(self, back: int = 0) -> Tensor | float:
        """Between the last two samples, or the two before. Above zero if a counter has moved."""
        old, new = self._samples[-2 - back], self._samples[-1 - back]
        if old.places is not new.places and old.places != new.places:
            return FOR_NON_FINITE
        if old is new or not new.places:
            return 0.0
        size = torch.dist(old.values.to(new.values.device), new.values)
        return size if old.versions == new.versions else size + 1 / FOR_NON_FINITE

    def differs(self) -> bool:
        """From the last sample. It takes none."""
        return not torch.equal(self._sample().values, self._samples[-1].values)

    def checksum(self, fresh: bool) -> float:
        """Of the values now, or else of the last sample."""
        return math.fsum((self._sample() if fresh else self._samples[-1]).values.tolist())

    def written(self, beyond_undoing: bool = False) -> list[int]:
        """The indices of the tensors that differ between the last two samples.

        With `beyond_undoing`, a value may go back towards that of the sample before.
        """
        first, old, new = self._samples
        before, now = old.values.cpu(), new.values.cpu()
        earlier = first.values.cpu() if beyond_undoing and first.places == old.places else before
        counted = zip(self._large, old.versions, new.versions, strict=False)
        found = {index for index, a, b in counted if a != b}
        for index, (was, place) in enumerate(zip(old.places, new.places, strict=True)):
            a, b, values = earlier[was], before[was], now[place]
            if len(values) != len(b) or not torch.allclose(
                values, values.clamp(torch.minimum(a, b), torch.maximum(a, b)), ROUNDING, 0.0
            ):
                found.add(index)
        return sorted(found)

    @torch.inference_mode(False)
    def _sample(self) -> Sample:
        tensors = self._tensors()
        if (addresses := upstream.addresses(tensors)) != self._addresses:
            self._lay_out(tensors)
            self._addresses = addresses
        parts = [torch.cat(views).float() for views in self._kinds] or [torch.zeros(0)]
        if len(parts) > 1:
            device = next((part.device for part in parts if not part.is_cpu), "cpu")
            parts = [torch.cat([part.to(device, non_blocking=True) for part in parts])]
        values = parts[0].nan_to_num_(FOR_NON_FINITE, FOR_NON_FINITE, -FOR_NON_FINITE)
        return Sample(values, self._places, [upstream.version(tensors[i]) for i in self._large])

    def _lay_out(self, tensors: list[Tensor]) -> None:
        views = [_view(tensor) for tensor in tensors]
        self._large = [i for i, view in enumerate(views) if len(view) < tensors[i].numel()]
        self._large = [i for i in self._large if not tensors[i].is_inference()]
        self._kinds: list[list[Tensor]] = []
        self._places, start = [slice(0)] * len(views), 0
        for indices in gradients.by_kind(views):
            self._kinds.append([views[index] for index in indices])
            for index in indices:
                self._places[index] = slice(start, start := start + len(views[index]))


def has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout is torch.strided


def _view(tensor: Tensor) -> Tensor:
    """Empty for a tensor whose values cannot be read."""
    values = local(tensor) if is_dtensor(tensor) else tensor
    if not is_plain(values) or 0 in values.stride():
        return torch.zeros(0)
    values = torch.view_as_real(plain(values)) if values.is_complex() else plain(values)
    if values.dtype not in DTYPES or (size := values.numel()) == 0:
        return torch.zeros(0)
    # One less than a row, so that the sample wanders over the columns too.
    stride = 1 if size <= WHOLE else max(size // len(values) - 1, LEAST_STRIDE)
    return values.as_strided((-(-size // stride),), (stride,))
