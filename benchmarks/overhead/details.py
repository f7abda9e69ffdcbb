"""The smaller measurements: the callback, a snapshot's copy, and a very long run."""

import logging
import random
import resource
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from autoguard import AutoGuard, GuardedOptimizer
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
    store = Snapshots(state, "cuda", 2**60, print)
    live = [w.data for w in state.weights] + [value for _, _, value in state.optimizer_tensors()]
    copies = [tensor.clone() for tensor in live]

    def take() -> None:
        store.keep(())
        store.take(0)
        store.finish()

    def raw() -> None:
        for target, source in zip(copies, live, strict=True):
            target.copy_(source)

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


class _Job(L.LightningModule):
    def __init__(self, wrapped: bool, log_path: Path) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.model, self.wrapped, self.log_path = MODELS["50k"](), wrapped, log_path
        self.stamps: list[float] = []

    def training_step(self, ids: torch.Tensor, _: int) -> torch.Tensor:
        self.stamps.append(time.process_time())
        return self.model(ids)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = torch.optim.AdamW(self.parameters(), RATE, fused=True)
        return (
            GuardedOptimizer(optimizer, self, log_path=self.log_path) if self.wrapped else optimizer
        )


def callback_against_wrapper(rounds: int = 20, steps: int = 150) -> str:
    """Both under one Trainer, in turns. The lowest tenth of the steps, as the gap is small."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        for wrapped in (True, False) * rounds:
            job = _Job(wrapped, Path(folder, "log.jsonl"))
            callbacks = [] if wrapped else [AutoGuard(log_path=job.log_path)]
            trainer = L.Trainer(
                accelerator="cpu",
                callbacks=callbacks,
                max_epochs=1,
                enable_model_summary=False,
                **quiet,
            )
            trainer.fit(job, DataLoader(torch.randint(VOCABULARY, (steps, 2, 4)), batch_size=None))
            seconds[wrapped] += [b - a for a, b in zip(job.stamps, job.stamps[1:], strict=False)]
    low = {key: fmean(sorted(values)[: len(values) // 10]) for key, values in seconds.items()}
    return (
        f"the callback costs {1e6 * (low[False] - low[True]):.0f} µs a step more than the wrapper"
    )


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
