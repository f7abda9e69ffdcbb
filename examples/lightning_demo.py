"""Trains two jobs under Lightning, each without the guard and with it, and plots all four runs."""

import argparse
import logging
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import lightning as L
import torch
from char_rnn import LR, CharRNN, short_warm_up
from char_transformer import BATCH, PEAK_LR, STEPS, CharTransformer, load_text, warm_up
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure, SubFigure
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer
from torch.utils.data import DataLoader

from autoguard import AutoGuard, read_metrics

GREY, BLUE, GREEN, ORANGE = "#8a8f98", "#1f6fd0", "#12858c", "#d9730d"
TOP = 6.0  # of the loss's axis
MARKED = {"tighten_clip": (GREEN, "clip tightened"), "rollback": (ORANGE, "rollback")}


@dataclass
class Recipe:
    name: str
    title: str
    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterable[Tensor]], Optimizer]
    schedule: Callable[[int], float]


RECIPES = [
    Recipe(
        "rnn",
        "An RNN whose gradient spikes",
        CharRNN,
        partial(SGD, lr=LR, momentum=0.9),
        short_warm_up,
    ),
    Recipe(
        "transformer",
        "A transformer whose warm-up runs too high",
        CharTransformer,
        partial(AdamW, lr=PEAK_LR, fused=True),
        warm_up,
    ),
]


class Job(L.LightningModule):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe, self.model = recipe, recipe.model()
        self.losses: list[float] = []
        self.rates: list[float] = []
        self.validation_loss = math.nan

    def training_step(self, batch: Tensor, _: int) -> Tensor:
        loss = self.model(batch)
        self.losses.append(loss.item())
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict:
        optimizer = self.recipe.optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, self.recipe.schedule)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def train(recipe: Recipe, guard: AutoGuard | None, out: Path) -> Job:
    name = f"{recipe.name}-{'guarded' if guard else 'unguarded'}"
    print(f"\nTraining {name}:")
    torch.manual_seed(0)
    training, validation = load_text()
    job, bar = Job(recipe), TQDMProgressBar(refresh_rate=50)
    trainer = L.Trainer(
        callbacks=[guard, bar] if guard else [bar],
        max_steps=STEPS,
        accelerator="cpu",
        logger=CSVLogger(out, name=name),
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(job, DataLoader(training[: STEPS * BATCH], batch_size=BATCH, shuffle=True))
    with torch.no_grad():
        job.validation_loss = job.model(validation).item()
    return job


def plot(figure: SubFigure, unguarded: Job, guarded: Job, guard: AutoGuard) -> None:
    loss, risk, norm, rate = figure.subplots(4, sharex=True, height_ratios=(2, 1, 1, 1))
    for name, job, colour in (("unguarded", unguarded, GREY), ("guarded", guarded, BLUE)):
        label = f"{name}: validation loss {job.validation_loss:.2f}"
        loss.plot(job.losses, colour, lw=1, label=label)
    for step in [step for step, each in enumerate(unguarded.losses) if math.isnan(each)][:1]:
        loss.plot(step, TOP, "X", color=GREY, ms=10, clip_on=False, label="its first NaN")
    for action, (colour, label) in MARKED.items():
        for index, step in enumerate(d.step for d in guard.decisions if d.action == action):
            loss.axvline(step, color=colour, ls="--", lw=1, label=None if index else label)
    rows = sorted(read_metrics(guard.log_path), key=lambda row: row.step)
    steps, limits = [row.step for row in rows], [row.clip_norm for row in rows]
    risk.plot(steps, [row.risk for row in rows], BLUE, lw=1)
    risk.axhline(0.5, color=GREY, ls=":", lw=1)
    norm.plot(steps, [row.grad_norm for row in rows], BLUE, lw=1)
    if any(limits):
        norm.plot(steps, limits, GREEN, lw=2, label="the clip's limit")
    rate.semilogy(unguarded.rates, GREY)
    rate.semilogy(steps, [row.lr for row in rows], BLUE)
    loss.set(ylabel="training loss", ylim=(1.5, TOP))
    loss.set_title(guarded.recipe.title, pad=12)
    risk.set(ylabel="risk", ylim=(0, 1.05))
    norm.set(ylabel="gradient norm")
    rate.set(xlabel="step", ylabel="learning rate")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    out = parser.parse_args().out
    torch.set_num_threads(1)  # more threads only slow a model this small
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")

    figure, summary = Figure(figsize=(12, 7.5), layout="constrained"), []
    for recipe, half in zip(RECIPES, figure.subfigures(1, 2), strict=True):
        guard = AutoGuard()
        unguarded, guarded = train(recipe, None, out), train(recipe, guard, out)
        plot(half, unguarded, guarded, guard)
        summary.append(f"\n{recipe.title}")
        summary += [f"  step {d.step:3}  {d.action:13}  {d.message}" for d in guard.decisions]
        summary.append(f"  unguarded validation loss: {unguarded.validation_loss:.2f}")
        summary.append(f"  guarded validation loss: {guarded.validation_loss:.2f}")
        summary.append(f"  log: {guard.log_path}")
    figure.savefig(out / "demo.png", dpi=100)
    print(*summary, f"\nPlot: {out / 'demo.png'}", sep="\n")


if __name__ == "__main__":
    main()
