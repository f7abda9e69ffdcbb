"""How far one update moves the weights, from a small sample of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autoguard.measure.gradients import stack
from autoguard.measure.shards import local

MATRICES = 6  # spread over the depth of the model
VALUES = 512  # spread over each matrix


class UpdateSample:
    """Made before an update; `size()` after it."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        moving = [param for param in params if param.grad is not None]
        # Biases and gains often start at zero, where any move is a large one.
        chosen = [param for param in moving if param.ndim > 1] or moving
        chosen = chosen[:: -(-len(chosen) // MATRICES) or 1]
        weights = [w for w in map(local, chosen) if w.numel() and w.is_floating_point()]
        self._views = [_spread(w) for w in weights]
        self._before = [view.to(torch.float32, copy=True) for view in self._views]

    def size(self) -> Tensor | None:
        """The median over the matrices of |change| / |weights|. No host read."""
        if not self._views:
            return None
        pairs = zip(self._views, self._before, strict=True)
        moves = stack([torch.dist(view, before) for view, before in pairs])
        sizes = stack([torch.linalg.vector_norm(before) for before in self._before])
        return (moves / sizes).nan_to_num(0.0, posinf=0.0).median()


def _spread(weight: Tensor) -> Tensor:
    if not weight.is_contiguous():
        return weight[0]
    # An odd stride visits every column of a matrix whose width is a power of two.
    return weight.view(-1)[:: weight.numel() // VALUES | 1]
