"""Trains one job twice in a plain loop, without the guard and with it."""

import argparse
from functools import partial
from pathlib import Path

import torch
from char_transformer import BATCH, PEAK_LR, STEPS, CharTransformer, load_text, warm_up

from autoguard import GuardedOptimizer


def train(log_path: Path | None) -> float:
    """Guarded if there is a `log_path`. Returns the validation loss."""
    torch.manual_seed(0)
    training, validation = load_text()
    model = CharTransformer()
    optimizer = torch.optim.AdamW(model.parameters(), lr=PEAK_LR, fused=True)
    if log_path is not None:
        optimizer = GuardedOptimizer(optimizer, model, log_path=log_path)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)

    for step in range(STEPS):
        optimizer.zero_grad()
        batch = training[torch.randint(len(training), (BATCH,))]
        loss = model(batch)
        loss.backward()
        if log_path is None:
            optimizer.step()
        else:
            optimizer.step(loss=loss, recompute=partial(model, batch))
        scheduler.step()
        if step % 100 == 0:
            print(f"  step {step}: loss {loss.item():.2f}", flush=True)

    with torch.no_grad():
        return model(validation).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/plain_loop"))
    out = parser.parse_args().out
    torch.set_num_threads(1)  # more threads only slow a model this small
    for name, log_path in (("unguarded", None), ("guarded", out / "decisions.jsonl")):
        print(name)
        print(f"{name} validation loss: {train(log_path):.2f}")
    print(f"Read the decisions with: autoguard log {out}")


if __name__ == "__main__":
    main()
