"""The time that each way of using the guard adds to a whole step, in a loop that clips.

Each runs in a process of its own, in turns with the same loop unguarded.
"""

import json
import logging
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.overhead.models import MODELS, VOCABULARY
from benchmarks.overhead.timing import RATE

STRETCH = 64  # steps that are averaged, so that each stretch holds a snapshot
STEPS = {"10-tensors": 17 * STRETCH, "1000-tensors": 3 * STRETCH}
ROUNDS = 2


class Stamped(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = MODELS[name]()
        self.stamps: list[float] = []

    def forward(self, ids: Tensor) -> dict[str, Tensor]:
        self.stamps.append(time.process_time())
        return {"loss": self.model(ids)}


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), RATE, fused=True)


def loop(model: Stamped, batches: Tensor, guarded: bool) -> None:
    from autoguard import GuardedOptimizer

    optimizer = GuardedOptimizer(adamw(model), model, log_path="log") if guarded else adamw(model)
    for ids in batches:
        optimizer.zero_grad()
        (loss := model(ids)["loss"]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(**{"loss": loss} if guarded else {})


def lightning(model: Stamped, batches: Tensor, guarded: bool) -> None:
    import lightning as L

    from autoguard import AutoGuard

    class Job(L.LightningModule):
        def training_step(self, ids: Tensor, _: int) -> dict[str, Tensor]:
            return model(ids)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adamw(model)

    job = Job()
    job.model = model
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    callbacks = [AutoGuard()] * guarded
    trainer = L.Trainer(callbacks=callbacks, max_epochs=1, gradient_clip_val=1.0, **quiet)
    trainer.fit(job, torch.utils.data.DataLoader(batches, batch_size=None))


def transformers(model: Stamped, batches: Tensor, guarded: bool) -> None:
    from transformers import Trainer, TrainingArguments

    from autoguard import AutoGuardCallback

    settings: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    settings |= {"num_train_epochs": 1, "per_device_train_batch_size": 2, "learning_rate": RATE}
    data = [{"ids": ids} for ids in batches.flatten(0, 1)]
    callbacks = [AutoGuardCallback()] * guarded
    arguments = TrainingArguments("out", **settings)
    Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()


LOOPS: dict[str, Callable[[Stamped, Tensor, bool], None]] = {
    "the wrapper": loop,
    "Lightning": lightning,
    "transformers": transformers,
    "autoguard run": loop,
}


def compare(name: str) -> str:
    """The fastest of a few rounds, each by its median stretch."""
    lines = [f"\n{name}, with a clip of the user's:"]
    for interface in LOOPS:
        rounds = [[_measure(name, interface, on) for on in (False, True)] for _ in range(ROUNDS)]
        plain, guarded = map(min, zip(*rounds, strict=True))
        lines.append(f"  {interface:14} adds {1e3 * (guarded - plain):.2f} ms to {1e3 * plain:.2f}")
    return "\n".join(lines)


def _measure(name: str, interface: str, guarded: bool) -> float:
    from_outside = guarded and interface == "autoguard run"
    launcher = [sys.executable, "-m", "autoguard", "run", "--"] * from_outside
    order = json.dumps([name, interface, guarded and not from_outside])
    command = [*launcher, sys.executable, "-m", __name__, order]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command, folder], capture_output=True, text=True, check=True)
    return float(done.stdout.splitlines()[-1])


def _main(name: str, interface: str, guarded: bool) -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = Stamped(name)
    LOOPS[interface](model, torch.randint(VOCABULARY, (STEPS[name] + 1, 2, 4)), guarded)
    marks = model.stamps[STRETCH::STRETCH]
    print(median(b - a for a, b in pairwise(marks)) / STRETCH)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    _main(*json.loads(sys.argv[1]))
