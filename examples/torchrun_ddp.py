"""DDP under torchrun. One rank meets a NaN batch, and every rank skips it.

torchrun --nproc-per-node=2 examples/torchrun_ddp.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from autoguard import GuardedOptimizer


def train(device: torch.device, log: Path) -> None:
    rank = dist.get_rank()
    torch.manual_seed(rank)

    layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    model = DistributedDataParallel(layers.to(device))
    # Every rank builds the same wrapper. Only the first writes the log.
    optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters(), 3e-3), model, log_path=log)

    for step in range(100):
        x = torch.randn(64, 8, device=device)
        y = x[:, :1] + torch.randn(64, 1, device=device) / 2
        if step == 50 and rank == 1:
            x[0, 0] = float("nan")
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step(loss=loss)

    optimizer.close()
    if rank == 0:
        print(f"Final loss {loss.item():.3f}. See the decisions with: autoguard log {log}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", default="runs/torchrun_ddp", help="the output folder")
    log = Path(parser.parse_args().out) / "decisions.jsonl"

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(device, log)
    # Only now that the model is gone: under gloo, one that outlives its group can hang at exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
