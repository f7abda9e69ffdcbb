"""Times the contenders in turns, so that a slow moment of the machine is shared among them."""

import copy
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from statistics import fmean
from unittest import mock

import torch
from torch import nn

from autoguard.measure import backward
from benchmarks.overhead.contenders import CONTENDERS, unguarded
from benchmarks.overhead.models import VOCABULARY

WARM_UP = 10  # steps that are not timed: imports, and claiming memory
GPU_TURN = 10  # steps with no wait between them, so that the host can run ahead
RATE = 1e-5  # low enough that every run is healthy


_in_hooks = [0.0]  # seconds of the last backward pass


@contextmanager
def _timing_hooks() -> Iterator[None]:
    """autoguard does a part of its work inside the backward pass."""

    def timed(method: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            started = time.process_time()
            method(*arguments)
            _in_hooks[0] += time.process_time() - started

        return call

    with (
        mock.patch.object(backward._Hook, "__call__", timed(backward._Hook.__call__)),
        mock.patch.object(backward.BackwardWatch, "_note", timed(backward.BackwardWatch._note)),
    ):
        yield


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

    def __init__(self, name: str, model: nn.Module, device: str) -> None:
        self.model, self.device = copy.deepcopy(model).to(device), device
        self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE, fused=True)
        self.clock = clock_for(device)
        self.seconds: list[float] = []
        self._update = 0.0
        self.whole: list[float] = []
        self.step = CONTENDERS.get(name, unguarded)(self.model, self.optimizer)
        if device == "cpu":
            self.optimizer.register_step_pre_hook(lambda *_: self._mark(-1))
            self.optimizer.register_step_post_hook(lambda *_: self._mark(+1))

    def run(self, batches: list[torch.Tensor]) -> None:
        """Times the whole turn and, on a CPU, the contender's own part of its one step."""
        started, self._update = self.clock(), 0.0
        for ids in batches:
            self.optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, enabled=self.device != "cpu"):
                loss = self.model(ids)
            _in_hooks[0] = 0.0
            loss.backward()
            called = self.clock() if self.device == "cpu" else started
            self.step(loss)
        ended = self.clock()
        self.whole.append((ended - started) / len(batches))
        self.seconds.append((ended - called - self._update + _in_hooks[0]) / len(batches))

    def _mark(self, sign: int) -> None:
        self._update += sign * self.clock()


def time_contenders(
    model: nn.Module, names: list[str], device: str, steps: int, shape: tuple[int, int]
) -> Timing:
    """On a CPU, a contender's own calls and hooks are timed, less the update inside them.

    On a GPU whole steps are, less those of an unguarded loop that never reads: a wait costs most
    in what it delays.
    """
    runners = {name: Runner(name, model, device) for name in ("none", *names)}
    turn = 1 if device == "cpu" else GPU_TURN
    for step_number in range(0, WARM_UP + steps, turn):
        if step_number == WARM_UP:
            gc.freeze()  # a full collection would fall on anybody's turn
        batches = [torch.randint(VOCABULARY, shape, device=device) for _ in range(turn)]
        with _timing_hooks() if device == "cpu" else nullcontext():
            for runner in runners.values():
                runner.run(batches)
    means = {name: fmean(runner.seconds[WARM_UP // turn :]) for name, runner in runners.items()}
    step = fmean(runners["none"].whole[WARM_UP // turn :])
    return Timing({name: means[name] - means["none"] for name in names}, step)
