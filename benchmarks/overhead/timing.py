"""Times the contenders in turns, so that a slow moment of the machine is shared among them."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import nn

from benchmarks.overhead.contenders import CONTENDERS
from benchmarks.overhead.models import VOCABULARY

WARM_UP = 10  # steps that are not timed: imports, and the optimizer's own state
RATE = 1e-5  # low enough that every run is healthy


def clock_for(device: str) -> Callable[[], float]:
    """On a CPU, this process's time with the kernel's share, so that page faults count."""
    if device == "cpu":
        return time.process_time

    def synchronised() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    return synchronised


@dataclass
class Timing:
    """Mean seconds a step, so that the rare snapshot counts."""

    added: dict[str, float]
    step: float


class Runner:
    """One contender, with a model of its own."""

    def __init__(self, name: str | None, model: nn.Module, device: str) -> None:
        self.model, self.device = copy.deepcopy(model).to(device), device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        self.clock = clock_for(device)
        self.seconds: list[float] = []
        self._update = 0.0
        if name is None:
            self.step = lambda _: self.optimizer.step()
            return
        self.step = CONTENDERS[name](self.model, self.optimizer)
        if device == "cpu":
            self.optimizer.register_step_pre_hook(lambda *_: self._mark(-1))
            self.optimizer.register_step_post_hook(lambda *_: self._mark(+1))

    def run(self, ids: torch.Tensor, whole: bool) -> None:
        """Times the whole step, or the contender's own part of it."""
        self.optimizer.zero_grad()
        started = self.clock()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device != "cpu"):
            loss = self.model(ids)
        loss.backward()
        started, self._update = started if whole else self.clock(), 0.0
        self.step(loss)
        self.seconds.append(self.clock() - started - self._update)

    def _mark(self, sign: int) -> None:
        self._update += sign * self.clock()


def time_contenders(
    model: nn.Module, names: list[str], device: str, steps: int, shape: tuple[int, int]
) -> Timing:
    """On a CPU, a contender's own calls are timed, less the update inside them.

    On a GPU whole steps are, less an unguarded one's: a sync costs most in what it delays. A
    snapshot's copy is then waited for, not overlapped, so the figure is an upper bound.
    """
    on_gpu = device != "cpu"
    runners = {name: Runner(name, model, device) for name in (None, *names)}
    for _ in range(WARM_UP + steps):
        ids = torch.randint(VOCABULARY, shape, device=device)
        for name, runner in runners.items():
            runner.run(ids, whole=on_gpu or name is None)
    means = {name: fmean(runner.seconds[WARM_UP:]) for name, runner in runners.items()}
    return Timing({name: means[name] - means[None] * on_gpu for name in names}, means[None])
