"""Fine-tunes distilgpt2 at a sound rate and a ruinous one: `python -m benchmarks.finetune`.

It needs the `transformers` extra, and downloads the model from huggingface.co.
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from autoguard import GuardedOptimizer

MODEL = "distilbert/distilgpt2"
LENGTH, BATCH, VALIDATION, WARM_UP = 32, 2, 32, 10


def load_windows() -> Tensor:
    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    windows = ids.unfold(0, LENGTH, LENGTH)
    return windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]


def train(windows: Tensor, rate: float, guarded: bool, steps: int) -> str:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    validation, batches = windows[:VALIDATION], windows[VALIDATION:].split(BATCH)

    @torch.no_grad()
    def validate() -> float:
        return model.eval()(validation, labels=validation).loss.item()

    initial = validate()
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    optimizer = GuardedOptimizer(optimizer, model) if guarded else optimizer
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, (steps - step) / (steps - WARM_UP))
    )
    for batch in batches[:steps]:
        optimizer.zero_grad()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step(loss=loss) if guarded else optimizer.step()
        schedule.step()
    checksum = sum(param.detach().double().sum().item() for param in model.parameters())
    return f"validation loss {initial:.3f} -> {validate():.3f}, sum of weights {checksum!r}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-5, 5e-3])
    parser.add_argument("--steps", type=int, default=80)
    args, windows = parser.parse_args(), load_windows()
    for rate in args.rates:
        for name in ("unguarded", "guarded"):
            result = train(windows, rate, name == "guarded", args.steps)
            print(f"rate {rate:g}, {name}: {result}", flush=True)


if __name__ == "__main__":
    main()
