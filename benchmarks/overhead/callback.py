"""The Lightning callback's time against the wrapper's."""

import logging
import tempfile
import time
import warnings
from pathlib import Path
from statistics import fmean

import lightning as L
import torch
from torch.utils.data import DataLoader

from autoguard import AutoGuard, GuardedOptimizer
from benchmarks.overhead.models import MODELS, VOCABULARY
from benchmarks.overhead.timing import RATE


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


def against_wrapper(rounds: int = 20, steps: int = 150) -> str:
    """Both under one Trainer, in turns. The lowest tenth of the steps, as the gap is small."""
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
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
