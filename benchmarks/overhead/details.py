"""The smaller measurements: a snapshot's copy, Python's calls, and a very long run."""

import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, median_low
from types import FrameType

import torch
from torch import nn

from autoguard import GuardedOptimizer
from autoguard.act import memory
from autoguard.act.snapshots import Snapshots
from autoguard.act.state import TrainingState
from benchmarks.overhead.models import MODELS, VOCABULARY
from benchmarks.overhead.timing import RATE, clock_for


def snapshot_against_copy(name: str, device: str) -> str:
    model = MODELS[name]().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE)
    model(torch.zeros(2, 2, dtype=torch.long, device=device)).backward()
    optimizer.step()
    state = TrainingState()
    state.add(optimizer, model)
    state.scan()
    store = Snapshots(state, "auto", 2**60, print)
    live = [w.data for w in state.weights] + [value for _, _, value in state.optimizer_tensors()]
    copies = memory.carve(memory.on_host(memory.span(live), torch.device(device)), live)

    def take() -> None:
        store.keep(())
        store.take(0)
        store.finish()

    def raw() -> None:
        for target, source in zip(copies, live, strict=True):
            target.copy_(source, non_blocking=True)

    best = _fastest({"raw": raw, "take": take, "restore": lambda: store.restore(0)}, device)
    take_ratio, restore_ratio = best["take"] / best["raw"], best["restore"] / best["raw"]
    return f"{name}: a snapshot costs {take_ratio:.2f} raw copies, a restore {restore_ratio:.2f}"


def _fastest(jobs: dict[str, Callable[[], None]], device: str) -> dict[str, float]:
    clock, best = clock_for(device), dict.fromkeys(jobs, float("inf"))
    for _ in range(15):
        for name, job in jobs.items():
            started = clock()
            job()
            best[name] = min(best[name], clock() - started)
    return best


def python_calls(steps: int = 200) -> str:
    """Of the guard's own functions, in the median step."""
    model = MODELS["50k"]()
    optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters(), RATE, fused=True), model)
    events: list[str] = []
    in_all, while_idle = [], []

    def note(frame: FrameType, event: str, function: object) -> None:
        module = frame.f_globals.get("__name__", "")
        if event == "c_return" and getattr(function, "__name__", "") == "tolist":
            events.append("read")
        elif event == "call" and module.startswith(("autoguard", "torch.optim")):
            events.append("call" if module.startswith("autoguard") else "update")

    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(torch.randint(VOCABULARY, (2, 4)))
        events.clear()
        sys.setprofile(note)
        loss.backward()
        optimizer.step(loss=loss)
        sys.setprofile(None)
        in_all.append(events.count("call"))
        while_idle.append(events[events.index("read") : events.index("update")].count("call"))
    optimizer.close()
    return f"{median_low(in_all)} Python calls, {median_low(while_idle)} between read and update"


class _Idler:
    """A guard on a tiny model whose gradients never change, so that its own work is most of it."""

    def __init__(self, log: Path) -> None:
        model = nn.Linear(4, 4)
        for param in model.parameters():
            param.grad = torch.randn_like(param)
        inner = torch.optim.SGD(model.parameters(), 1e-9)
        self.optimizer, self.log = GuardedOptimizer(inner, model, log_path=log), log
        self.noise = random.Random(0)

    def train(self, steps: int) -> float:
        """Returns the seconds a step."""
        started = time.process_time()
        for _ in range(steps):
            self.optimizer.step(loss=self.noise.gauss(1, 0.1))
        return (time.process_time() - started) / steps


def long_run(ages: tuple[int, int] = (10_000, 1_000_000), turns: int = 20, turn: int = 256) -> str:
    """The two ages are timed in turns at the end, as the machine's speed drifts over minutes."""
    with tempfile.TemporaryDirectory() as folder:
        runs, peaks = [_Idler(Path(folder, f"{age}.jsonl")) for age in ages], []
        for run, age in zip(runs, ages, strict=True):
            run.train(age)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
        times = zip(*([run.train(turn) for run in runs] for _ in range(turns)), strict=True)
        lines = [
            f"at step {age:,}: {1e6 * fmean(seconds):.0f} µs a step with the update, peak memory "
            f"{peak:.0f} MiB, log {run.log.stat().st_size / 1e6:.1f} MB"
            for run, age, seconds, peak in zip(runs, ages, times, peaks, strict=True)
        ]
        for run in runs:
            run.optimizer.close()
    return "\n".join(lines)
