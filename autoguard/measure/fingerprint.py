"""A sample of some tensors' values, which shows whether anything has written to them.

Version counters miss a write through `.data`, and count a clamp that changes nothing. So a small
tensor is judged by all its values, and a large one by one value of each row. Its counter counts
only if few others have moved: a swap of the weights and its return move them all.
"""

import math
from collections.abc import Callable
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.measure import gradients
from autoguard.measure.shards import is_plain, local, plain

WHOLE = 2**12  # elements, up to which a tensor is small
LEAST_STRIDE = 7  # elements; a denser sample would cost as much as reading the tensor
MOST_VALUES = 2**18  # of one tensor, such as a flat shard of billions
ROUNDING = 1e-6  # relative; what a swap of weights and its inverse may leave behind
FOR_NON_FINITE = 1e15  # so that an infinite mask is equal to itself, and a distance is finite
DTYPES = {torch.float32, torch.float64, *gradients.HALVES, torch.bool, torch.uint8}
DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}


class Sample(NamedTuple):
    values: Tensor
    places: list[slice]  # for each tensor
    versions: list[int]


class Fingerprint:
    """Holds the last three samples. `take`, `restart` and `distance` make no host read."""

    def __init__(self, tensors: Callable[[], list[Tensor]]) -> None:
        """`tensors` gives the same number at each call, though a buffer may be a new object."""
        self._tensors = tensors
        self._addresses: list[int] | None = None
        self._plain = False
        self._samples = [self._sample()] * 3

    def take(self, replace_last: bool = False) -> None:
        kept = self._samples[:2] if replace_last else self._samples[1:]
        self._samples = [*kept, self._sample()]

    def restart(self) -> None:
        self._samples = [self._sample()] * 3

    def distance(self, back: int = 0) -> Tensor | float:
        """Between the last two samples, or the two before. Above zero if a counter has moved."""
        old, new = self._samples[-2 - back], self._samples[-1 - back]
        if old.places is not new.places and old.places != new.places:
            return FOR_NON_FINITE
        if old is new or not new.places:
            return 0.0
        at_hand = old.values.is_cpu and new.values.is_cpu  # so a look costs no wait
        if at_hand and old.versions == new.versions and torch.equal(old.values, new.values):
            return 0.0
        size = torch.dist(old.values.to(new.values.device), new.values)
        return size + 1 / FOR_NON_FINITE if self._counted(old, new) else size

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
        found = self._counted(old, new)
        for index, (was, place) in enumerate(zip(old.places, new.places, strict=True)):
            a, b, values = earlier[was], before[was], now[place]
            if len(values) != len(b) or not torch.allclose(
                values, values.clamp(torch.minimum(a, b), torch.maximum(a, b)), ROUNDING, 0.0
            ):
                found.add(index)
        return sorted(found)

    @property
    def last(self) -> Sample:
        return self._samples[-1]

    def _counted(self, old: Sample, new: Sample) -> set[int]:
        if old.versions == new.versions:
            return set()
        pairs = zip(old.versions, new.versions, strict=False)
        moved = {index for index, (was, now) in enumerate(pairs) if was != now}
        return moved & self._large if 2 * len(moved) < len(new.versions) else set()

    def _sample(self) -> Sample:
        tensors = self._tensors()
        parts = tensors if self._plain else upstream.local_parts(tensors)
        if (addresses := list(map(Tensor.data_ptr, parts))) != self._addresses:
            self._plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
            self._lay_out(parts)
            self._addresses = addresses
        kinds = [torch.cat(views).float() for views in self._kept or self._views(parts)]
        values = kinds[0] if len(kinds) == 1 else torch.zeros(0)
        if len(kinds) > 1:
            device = next((kind.device for kind in kinds if not kind.is_cpu), "cpu")
            values = torch.cat([kind.to(device, non_blocking=True) for kind in kinds])
        values.nan_to_num_(FOR_NON_FINITE, FOR_NON_FINITE, -FOR_NON_FINITE)
        versions = list(map(upstream.version, tensors)) if self._large else []
        return Sample(values, self._places, versions)

    @torch.no_grad()
    def _views(self, parts: list[Tensor]) -> list[list[Tensor]]:
        return [[read(parts[index]) for index, read in kind] for kind in self._kinds]

    def _lay_out(self, parts: list[Tensor]) -> None:
        views = list(map(_view, parts))
        self._large = {i for i, view in enumerate(views) if len(view) < parts[i].numel()}
        if any(part.is_inference() for part in parts):  # it has no counter
            self._large = set()
        self._kinds: list[list[tuple[int, Callable[[Tensor], Tensor]]]] = []
        self._places, start = [slice(0, 0)] * len(views), 0
        for indices in gradients.by_kind(views):
            self._kinds.append([(index, _reader(parts[index], views[index])) for index in indices])
            for index in indices:
                self._places[index] = slice(start, start := start + len(views[index]))
        # On a device, a view would keep the memory of a model that has been moved away.
        keeps = all(part.is_cpu for part in parts)
        self._kept = [[views[index] for index, _ in kind] for kind in self._kinds if keeps]


def _reader(part: Tensor, view: Tensor) -> Callable[[Tensor], Tensor]:
    """A quicker `_view`, for as long as the tensor stays where it is."""
    if type(part) not in (Tensor, nn.Parameter) or part.is_complex() or not len(view):
        return _view
    return methodcaller("as_strided", tuple(view.shape), view.stride())


def has_values(tensor: Tensor) -> bool:
    return not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.layout is torch.strided


def sample_of(tensor: Tensor) -> Tensor:
    """A view of some of this rank's values. Empty for a tensor whose values cannot be read."""
    return _view(local(tensor))


def _view(values: Tensor) -> Tensor:
    if not is_plain(values) or 0 in values.stride():
        return torch.zeros(0)
    values = torch.view_as_real(plain(values)) if values.is_complex() else plain(values)
    if values.dtype not in DTYPES or (size := values.numel()) == 0:
        return torch.zeros(0)
    # One less than a row, so that the sample wanders over the columns too.
    row = size // len(values) if values.ndim > 1 else math.isqrt(WHOLE)
    stride = 1 if size <= WHOLE else max(row - 1, LEAST_STRIDE, size // MOST_VALUES)
    return values.as_strided((-(-size // stride),), (stride,))
