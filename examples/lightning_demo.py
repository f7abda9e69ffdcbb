"""Trains one job twice under Lightning, without the guard and with it, and plots both runs."""

import argparse
import logging
import warnings
from pathlib import Path

import lightning as L
import torch
from char_transformer import BATCH, PEAK_LR, STEPS, CharTransformer, load_text, warm_up
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from torch.utils.data import DataLoader

from autoguard import AutoGuard, read_metrics

GREY, BLUE, ORANGE = "#8a8f98", "#1f6fd0", "#d9730d"


class Job(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = CharTransformer()
        self.losses: list[float] = []

    def training_step(self, batch: torch.Tensor, _: int) -> torch.Tensor:
        loss = self.model(batch)
        self.losses.append(loss.item())
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), lr=PEAK_LR, fused=True)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }


def train(name: str, callbacks: list[L.Callback], out: Path) -> tuple[list[float], float]:
    """Returns the training losses and the validation loss."""
    print(f"\nTraining {name}:")
    torch.manual_seed(0)
    training, validation = load_text()
    job = Job()
    trainer = L.Trainer(
        callbacks=[*callbacks, TQDMProgressBar(refresh_rate=50)],
        max_steps=STEPS,
        accelerator="cpu",
        logger=CSVLogger(out, name=name),
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(job, DataLoader(training[: STEPS * BATCH], batch_size=BATCH, shuffle=True))
    with torch.no_grad():
        return job.losses, job.model(validation).item()


def plot(runs: dict[str, tuple[list[float], float]], guard: AutoGuard, path: Path) -> None:
    figure = Figure(figsize=(8, 6), layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=(2, 1, 1))
    for (name, (losses, final)), colour in zip(runs.items(), (GREY, BLUE), strict=True):
        top.semilogy(losses, colour, lw=1, label=f"{name}: validation loss {final:.2f}")
    for decision in guard.decisions:
        if decision.action == "rollback":
            top.axvline(decision.step, color=ORANGE, ls="--", lw=1, label="rollback")
    bottom.semilogy([PEAK_LR * warm_up(step) for step in range(STEPS)], GREY)
    metrics = sorted(read_metrics(guard.log_path), key=lambda row: row.step)
    bottom.semilogy([row.step for row in metrics], [row.lr for row in metrics], BLUE)
    middle.plot([row.step for row in metrics], [row.risk for row in metrics], BLUE, lw=1)
    middle.axhline(0.5, color=GREY, ls=":", lw=1)
    middle.set(ylabel="risk", ylim=(0, 1))
    top.set(ylabel="training loss", title="A warm-up that runs too high")
    top.legend(loc=(0.6, 0.2), frameon=False)
    bottom.set(xlabel="step", ylabel="learning rate")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/demo"))
    out = parser.parse_args().out
    torch.set_num_threads(1)  # more threads only slow a model this small
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")

    guard = AutoGuard()
    runs = {"unguarded": train("unguarded", [], out), "guarded": train("guarded", [guard], out)}
    plot(runs, guard, out / "demo.png")

    print("\nDecisions:")
    for decision in guard.decisions:
        print(f"  step {decision.step:3}  {decision.action:12}  {decision.message}")
    print()
    for name, (_, final) in runs.items():
        print(f"{name} validation loss: {final:.2f}")
    print(f"Plot: {out / 'demo.png'}\nLog:  {guard.log_path}")


if __name__ == "__main__":
    main()
