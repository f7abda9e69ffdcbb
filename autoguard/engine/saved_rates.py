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
# are all that says it is a cut. They change it by less than one part in a million.
MARK = b"\xa7\x0c\x5e\x91"
OVERRIDDEN = (
    "this checkpoint holds the lowered learning rate",
    "if you resume it without the guard, your schedule may set the higher one again",
)
ADOPTED = (
    "this checkpoint was saved after a cut of the learning rate",
    "the cut stays in force until you call lift_cut()",
)


@contextmanager
def in_use(run: Run) -> Iterator[None]:
    """Inside, the optimizers show the rates that they step at, and `run.saved_rates` has both."""
    if run.saved_rates:
        yield
        return
    groups = [group for index in range(len(run.state.optimizers)) for group in _groups(run, index)]
    scheduled = [group.get("lr") for group in groups]
    try:
        run.saved_rates = lower(run, groups)
        yield
    finally:
        for place in map(int, run.saved_rates):
            groups[place]["lr"] = scheduled[place]
        run.saved_rates = {}


def lower(run: Run, groups: list[dict[str, Any]]) -> dict[str, list[float]]:
    """Gives each group that is cut the rate in use. Returns that, and the scheduled one."""
    lr_cap, rates = run.policy.run.lr_cap, {}
    for place, (group, scale) in enumerate(zip(groups, lr_cap.scales, strict=False)):
        if 0 < scale < 1 and run.config.mode != "observe":
            rate = group["lr"]
            group["lr"] = rate * scale if isinstance(rate, Tensor) else _marked(rate * scale)
            rates[str(place)] = [float(group["lr"]), float(rate)]
    if rates and (not lr_cap.flat or any("initial_lr" in group for group in groups)):
        run.recorder.warn_once(*OVERRIDDEN)
    return rates


def restore_scheduled(run: Run, index: int) -> None:
    """After this optimizer has loaded a checkpoint. A rate that the user has changed stays."""
    first = sum(len(optimizer.param_groups) for optimizer in run.state.optimizers[:index])
    for place, group in enumerate(_groups(run, index), first):
        rate = group.get("lr")
        saved, scheduled = run.loaded_rates.get(str(place), (None, None))
        if rate is not None and float(rate) == saved:
            group["lr"] = rate.new_tensor(scheduled) if isinstance(rate, Tensor) else scheduled
        elif isinstance(rate, float) and rate == _marked(rate) and not run.resumed:
            run.policy.adopt_cut(run.step, place, rate)
            run.recorder.warn_once(*ADOPTED)


def _groups(run: Run, index: int) -> list[dict[str, Any]]:
    optimizer = run.state.optimizers[index]
    return (optimizer.inner if isinstance(optimizer, Partitions) else optimizer).param_groups


def _marked(rate: float) -> float:
    return struct.unpack("<d", MARK + struct.pack("<d", rate)[len(MARK) :])[0]
