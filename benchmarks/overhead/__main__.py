"""The command line."""

import argparse
from importlib.util import find_spec

import torch

from benchmarks.overhead import details, host_memory, interfaces, launches
from benchmarks.overhead.contenders import CONTENDERS, PACKAGES
from benchmarks.overhead.models import MODELS
from benchmarks.overhead.timing import time_contenders

# On a CPU the batch hardly matters to a guard, and a small one keeps the benchmark short.
BATCH_SHAPES = {"cpu": (2, 4), "cuda": (16, 1024)}
DETAILS = ("long-run", "snapshot", "interfaces", "calls", "launches", "host-memory")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overhead")
    parser.add_argument("--device", choices=BATCH_SHAPES, default="cpu")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS)[:-1])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--details", nargs="*", choices=DETAILS, default=DETAILS)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    if "long-run" in args.details:  # first, while the peak memory is still its own
        print(details.long_run(), flush=True)
    names = list(dict.fromkeys(["floor", *args.contenders]))
    for name in [name for name in names if name in PACKAGES and not find_spec(PACKAGES[name])]:
        print(f"{name} is not installed, and is left out")
        names.remove(name)
    for name in args.models:
        model = MODELS[name]()
        timing = time_contenders(model, names, args.device, args.steps, BATCH_SHAPES[args.device])
        size = sum(param.numel() for param in model.parameters())
        print(f"\n{name}: {size:,} parameters, {1e3 * timing.step:.1f} ms an unguarded step")
        for contender, added in timing.added.items():
            floors, share = added / timing.added["floor"], added / timing.step
            print(
                f"  {contender:14}{1e3 * added:9.3f} ms {floors:6.2f} floors {share:7.1%}",
                flush=True,
            )
    for name in ("5M", "50M") if "snapshot" in args.details else ():
        print(details.snapshot_against_copy(name, args.device))
    for name in ("10-tensors", "1000-tensors") if "interfaces" in args.details else ():
        print(interfaces.compare(name), flush=True)
    if "calls" in args.details:
        print(details.python_calls())
    if "launches" in args.details:
        print(launches.on_resnet50(args.device))
    for ranks in (1, 2, 4) if "host-memory" in args.details else ():
        print(host_memory.under_ddp(ranks), flush=True)


if __name__ == "__main__":
    main()
