"""The guards that people write themselves."""

from collections import deque

import numpy as np
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, get_total_norm

from benchmarks.rescue.contenders.guard import Guard
from benchmarks.rescue.workloads.tasks import Learner


class ClipAndSkip(Guard):
    def allows(self, loss: Tensor) -> bool:
        norm = clip_grad_norm_(self.learner.model.parameters(), 1.0)
        return bool(loss.isfinite() and norm.isfinite())


class SixSigma(Guard):
    """Skips a step whose loss or norm is six deviations above the mean of the last 128."""

    WINDOW = 128
    SIGMAS = 6

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        super().__init__(learner, first)
        self.history: deque[np.ndarray] = deque(maxlen=self.WINDOW)

    def allows(self, loss: Tensor) -> bool:
        grads = [p.grad for p in self.learner.model.parameters() if p.grad is not None]
        now = np.array([loss.item(), get_total_norm(grads).item()])
        # One NaN in the window would block the next 128 steps; do not beat a straw man.
        if not np.isfinite(now).all():
            return False
        past = np.array(self.history)
        self.history.append(now)
        if len(past) < self.WINDOW // 2:
            return True
        return bool((now <= past.mean(0) + self.SIGMAS * past.std(0, ddof=1)).all())
