"""The loss's slope along the gradient, over the gradient's norm: 1 if that is the loss's own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from autoguard.act.snapshots import Snapshots
from autoguard.measure import gradients
from autoguard.measure.meter import Meter
from autoguard.measure.shards import is_plain, local

SHORTEST, LONGEST = 1e-6, 1e-2  # moves, as a share of the weights' norm
BENT = 0.5  # of the expected change; a loss that curves more, or is not repeated, gives no reading
REPEATED = 2e-3  # of the loss: what half precision and kernels that add in any order may differ by


def measure(
    losses: Callable[[dict], dict[int, float] | None],
    store: Snapshots,
    meter: Meter,
    params: Sequence[Tensor],
    true_norm: float,
    loss: float | None,
    change: float,
) -> float | None:
    """Collective. None if there is no clean reading.

    Args:
        losses: Evaluates the batch inside each of some contexts.
        store: Keeps the live weights meanwhile.
        meter: For norms over all ranks.
        params: Those that have the gradient, which may be clipped or scaled by now.
        true_norm: Its norm from before that.
        loss: The step's own, if the evaluation should repeat it.
        change: By how much each move should change the loss.
    """
    moving = [p for p in params if p.grad is not None and is_plain(local(p))]
    norm = float(meter.whole_norm(params))
    own = gradients.total(gradients.norms(map(local, moving)))
    coarse = max([torch.finfo(p.dtype).eps / 8 for p in moving], default=0.0)
    sizes, floors = zip(*meter.ranks.gather((float(own), coarse)), strict=True)
    if not (0 < norm < math.inf and 0 < true_norm < math.inf and 0 < max(sizes) < math.inf):
        return None
    reach = max(min(change / true_norm, LONGEST * max(sizes)), max(SHORTEST, *floors) * max(sizes))
    shares: list[tuple[float, float]] = []
    sides = {
        sign: partial(store.borrow, None, partial(_move, moving, sign * reach / norm, shares))
        for sign in (1, -1, 0)
    }
    if (found := losses(sides)) is None:
        return None
    made, meant = map(sum, zip((0.0, 0.0), *chain(*meter.ranks.gather(shares)), strict=True))
    expected = reach * true_norm * (made / meant if meant else 1.0)
    repeats = loss is None or abs(found[0] - loss) <= max(BENT * expected, REPEATED * abs(loss))
    if not (repeats and abs(found[1] + found[-1] - 2 * found[0]) < 2 * BENT * expected):
        return None
    return (found[1] - found[-1]) / (2 * expected)


def _move(params: list[Tensor], factor: float, shares: list[tuple[float, float]]) -> None:
    """`shares` gets how much of the move the weights' own precision let through, and its whole."""
    for param in params if factor else ():
        weight, grad = local(param), local(cast(Tensor, param.grad))
        if weight.dtype in gradients.HALVES and not grad.is_sparse:
            before, step = weight.float(), factor * grad.float()
            weight.copy_(before + step)
            shares.append((float(((weight - before) * step).sum()), float(step.square().sum())))
        else:
            weight.add_(grad, alpha=factor)
