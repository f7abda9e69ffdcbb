"""Signals from a sample of an unguarded run's weights, for fitting the risk offline."""

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

# The sample and the steps are those of the guard's own measure of the update size.
MATRICES = 6
VALUES = 512
FEWEST_VALUES = 128
FIRST_STEPS = 16
EVERY = 4  # steps, after the first


@dataclass(frozen=True)
class Samples:
    """Each array but `step` has a row for each step and `MATRICES` columns, NaN where unknown.

    Gradients are those that the optimizer was given: unscaled, and after the user's clipping.

    Attributes:
        step: The steps that were sampled. One that a loss scaler skipped is left out.
        update_norm: The norm of the update.
        weight_norm: The norm of the weights before it.
        cosine: Between this step's gradient and the previous step's.
        surprise: The root mean square of the gradient over the root of Adam's bias-corrected
            second moment, before the update.
    """

    step: np.ndarray
    update_norm: np.ndarray
    weight_norm: np.ndarray
    cosine: np.ndarray
    surprise: np.ndarray


def _is_sampled(step: int) -> bool:
    return step < FIRST_STEPS or step % EVERY == 0


def _choose(params: list[Tensor]) -> list[Tensor]:
    moving = [param for param in params if param.grad is not None]
    chosen = [param for param in moving if param.ndim > 1] or moving
    chosen = [param for param in chosen if param.numel() >= FEWEST_VALUES] or chosen
    return chosen[:: math.ceil(len(chosen) / MATRICES)]


def _take(tensors: list[Tensor]) -> np.ndarray:
    count = min(VALUES, *map(Tensor.numel, tensors))
    rows = [t.detach().numpy().ravel()[:: (t.numel() // count - 1) | 1][:count] for t in tensors]
    return np.array(rows, dtype=np.float64)


def _norm(rows: np.ndarray) -> np.ndarray:
    return np.sqrt((rows * rows).sum(1))


class Sampler:
    """Hooks into an optimizer. Set `step` before each of its steps."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.step = 0
        self._steps: list[int] = []
        self._rows: list[np.ndarray] = []
        self._gradients: dict[int, np.ndarray] = {}  # of the last step that was looked at
        optimizer.register_step_pre_hook(self._before)
        optimizer.register_step_post_hook(self._after)

    @np.errstate(all="ignore")
    def _before(self, optimizer: Optimizer, *_: object) -> None:
        if not (_is_sampled(self.step) or _is_sampled(self.step + 1)):
            return
        group = optimizer.param_groups[0]
        self._params = params = _choose(group["params"])
        previous, now = self._gradients.get(self.step - 1), _take([p.grad for p in params])
        self._gradients = {self.step: now}
        if not _is_sampled(self.step):
            return
        self._weights = _take(params)
        self._steps.append(self.step)
        self._rows.append(np.full((4, MATRICES), np.nan, dtype=np.float32))
        _, weight_norm, cosine, surprise = self._rows[-1][:, : len(params)]
        weight_norm[:] = _norm(self._weights)
        if previous is not None and previous.shape == now.shape:
            cosine[:] = (now * previous).sum(1) / (_norm(now) * _norm(previous))
        states = [optimizer.state.get(param, {}) for param in params]
        if all("exp_avg_sq" in state for state in states):
            counts = np.array([[float(state["step"])] for state in states])
            moments = _take([state["exp_avg_sq"] for state in states])
            scale = np.sqrt(moments / (1 - group["betas"][1] ** counts)) + group["eps"]
            surprise[:] = _norm(now / scale) / math.sqrt(now.shape[1])

    @np.errstate(all="ignore")
    def _after(self, *_: object) -> None:
        if _is_sampled(self.step):
            self._rows[-1][0, : len(self._params)] = _norm(_take(self._params) - self._weights)

    def finish(self) -> Samples:
        return Samples(np.array(self._steps), *np.stack(self._rows, axis=1))
