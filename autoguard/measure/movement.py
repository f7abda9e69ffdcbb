"""How far the weights of each parameter group move, read from a sample of them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard.measure.sample import Sample, Sampler, spread_values
from autoguard.measure.shards import whole_shape

TINY = 0.1  # of a layer's usual first size. One that starts below has no size of its own to go by
FOR_TINY = 4.0  # times the usual size, then
# Their updates grow with the gradient, so weights that must become huge do that in a few steps.
PROPORTIONAL = (torch.optim.SGD, torch.optim.ASGD, torch.optim.LBFGS)


class Movement:
    """No method but `scan` reads from the device."""

    def __init__(self) -> None:
        self._first_sizes: dict[Tensor, float] = {}
        self._sampler = Sampler(spread_values)
        self._weights: list[Tensor] = []
        self._anchor: Sample | None = None
        self._groups: list[tuple[Tensor, bool] | None] = []

    def scan(self, optimizers: Sequence[Optimizer], weights: list[Tensor]) -> None:
        """A weight whose size is not known yet is at its first."""
        self._weights = weights
        sample = self._take()
        device, self._anchor = sample.values.device, sample
        owners = torch.zeros(len(sample.values), dtype=torch.int32)
        for index, place in enumerate(sample.places):
            owners[place] = index
        counts = [max(place.stop - place.start, 1) for place in sample.places]
        self._owners, self._counts = owners.to(device), torch.tensor(counts, device=device)
        for weight, size in zip(weights, self._sizes_of(sample.values).tolist(), strict=True):
            self._first_sizes.setdefault(weight, _floored(size, whole_shape(weight)))
        self._first = torch.tensor([self._first_sizes[w] for w in weights], device=device)
        places = {weight: index for index, weight in enumerate(weights)}
        held = [w for w, at in zip(weights, sample.places, strict=True) if at.stop > at.start]
        # Biases and gains often start at zero, where any move is a large one.
        counted = {w for w in held if len(whole_shape(w)) > 1} or set(held)
        self._groups = []
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                own = [places[param] for param in group["params"] if param in counted]
                grows = isinstance(optimizer, PROPORTIONAL)
                self._groups.append((torch.tensor(own, device=device), grows) if own else None)

    def restart(self) -> None:
        if self._anchor is not None:
            self._anchor = self._take()

    def measure(self) -> list[Tensor | float]:
        """For each group, its median matrix's move since the last call, over its first size."""
        anchor, sample = self._anchor, self._take()
        self._anchor = anchor and sample
        if (
            anchor is None
            or anchor.places != sample.places
            or self._first.device != sample.values.device
        ):
            return []
        moves = self._sizes_of(sample.values - anchor.values.to(sample.values.device))
        shares = {False: moves / self._first}
        if any(group and group[1] for group in self._groups):
            shares[True] = moves / torch.maximum(self._first, self._sizes_of(anchor.values))
        return [_median(shares[group[1]][group[0]]) if group else 0.0 for group in self._groups]

    def _take(self) -> Sample:
        sample = self._sampler.take(self._weights)
        return sample._replace(values=sample.finite)

    def _sizes_of(self, values: Tensor) -> Tensor:
        """The root mean square for each tensor."""
        sums = values.new_zeros(len(self._counts)).index_add_(0, self._owners, values.square())
        return (sums / self._counts).sqrt()


def _floored(size: float, shape: torch.Size) -> float:
    """The usual size is that at which torch starts a layer."""
    usual = (3 * max(shape[1:].numel(), 1)) ** -0.5 if shape[1:] else 0.02
    return max(size, usual) if size > TINY * usual else FOR_TINY * usual


def _median(values: Tensor) -> Tensor:
    return values.sort().values[(len(values) - 1) // 2 : len(values) // 2 + 1].mean()
