"""How far one update moves the weights, from a small sample of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from autoguard.measure.shards import local

MATRICES = 6  # spread over the depth of the model
VALUES = 512  # spread over each matrix
FEWEST_VALUES = 128  # a smaller tensor gives a noisy ratio


class UpdateSample:
    """Made before an update; `size()` after it."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        moving = [param for param in params if param.grad is not None]
        # Biases and gains often start at zero, where any move is a large one.
        chosen = [param for param in moving if param.ndim > 1] or moving
        chosen = [param for param in chosen if param.numel() >= FEWEST_VALUES] or chosen
        weights = [local(param) for param in chosen[:: -(-len(chosen) // MATRICES) or 1]]
        weights = [w for w in weights if w.numel() and w.is_floating_point() and _readable(w)]
        count = min([VALUES, *map(Tensor.numel, weights)])
        self._views = [_spread(w, count) for w in weights if w.device == weights[0].device]
        self._before = self._values() if weights else None

    def size(self) -> Tensor | None:
        """Two numbers, with no host read: the update's size, and that of the weights before it.

        The first is the median over the matrices of |change| / |weights|. The second is the
        geometric mean of the |weights| that are not zero, or zero if all are.
        """
        if self._before is None:
            return None
        moves = torch.linalg.vector_norm(self._values().sub_(self._before), dim=1)
        weights = torch.linalg.vector_norm(self._before, dim=1)
        update = moves.div_(weights).nan_to_num_(0.0, posinf=0.0).median()
        count = weights.count_nonzero()
        typical = weights.log_().nan_to_num_(0.0, 0.0, 0.0).sum().div_(count).exp_()
        return torch.stack((update, typical.nan_to_num_(0.0)))

    def _values(self) -> Tensor:
        return torch.cat(self._views).view(len(self._views), -1).float()


def _readable(weight: Tensor) -> bool:
    """Quantised weights are not."""
    return type(weight) is Tensor and weight.element_size() > 1 and not weight.is_sparse


def _spread(weight: Tensor, count: int) -> Tensor:
    # An odd stride visits every column of a matrix whose width is a power of two.
    return weight.as_strided((count,), ((weight.numel() // count - 1) | 1,))
