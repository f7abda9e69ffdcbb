"""A checkpoint that is saved under a cut holds the learning rate that is really in use.

So a resume without the guard goes on at that rate. The guard itself puts the scheduled one back.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from autoguard.act.state import Partitions
from autoguard.engine.run import Run

# A distributed checkpoint keeps no entry of the guard's. There, these last bytes of a learning rate
# are all that says it is a cut. They change it by less than one part in 10^9.
MARK = b"\xa7\x0c"
OVERRIDDEN = (
    "this checkpoint holds the lowered learning rate",
    "if you resume it without the guard, your schedule may set the higher one again",
)


@contextmanager
def in_use(run: Run) -> Iterator[None]:
    """Inside, the optimizers show the rates that they step at, and `run.saved_rates` has both."""
    if run.saved_rates or run.config.mode == "observe":
        yield
        return
    lr_cap = run.policy.run.lr_cap
    groups = [group for index in range(len(run.state.optimizers)) for group in _groups(run, index)]
    pairs = enumerate(zip(groups, lr_cap.scales, strict=False))
    cut = [(place, group, group["lr"], scale) for place, (group, scale) in pairs if 0 < scale < 1]
    if cut and (not lr_cap.flat or any("initial_lr" in group for group in groups)):
        run.recorder.warn_once(*OVERRIDDEN)
    try:
        for place, group, rate, scale in cut:
            group["lr"] = rate * scale if isinstance(rate, Tensor) else _marked(rate * scale)
            run.saved_rates[str(place)] = [float(group["lr"]), float(rate)]
        yield
    finally:
        run.saved_rates = {}
        for _, group, rate, _ in cut:
            group["lr"] = rate


def restore_scheduled(run: Run, index: int) -> None:
    """After this optimizer has loaded a checkpoint. A rate that the user has changed stays."""
    first = sum(len(optimizer.param_groups) for optimizer in run.state.optimizers[:index])
    for place, group in enumerate(_groups(run, index), first):
        rate = group.get("lr")
        saved, scheduled = run.loaded_rates.get(str(place), (None, None))
        if rate is not None and float(rate) == saved:
            group["lr"] = rate.new_tensor(scheduled) if isinstance(rate, Tensor) else scheduled
        elif isinstance(rate, float) and rate == _marked(rate) and not run.resumed:
            run.policy.run.lr_cap.adopt_cap(place, rate)


def _groups(run: Run, index: int) -> list[dict[str, Any]]:
    optimizer = run.state.optimizers[index]
    return (optimizer.inner if isinstance(optimizer, Partitions) else optimizer).param_groups


def _marked(rate: float) -> float:
    return struct.unpack("<d", MARK + struct.pack("<d", rate)[len(MARK) :])[0]
