"""Learning-rate schedules: each maps a step to a multiple of the job's rate."""

import math
from collections.abc import Callable

from benchmarks.rescue.workloads.job import STEPS

Schedule = Callable[[int], float]

# Ending on a low rate keeps the noise of the final loss well under the score thresholds.
FLOOR = 0.02


def _decay(progress: float) -> float:
    return FLOOR + (1 - FLOOR) * (1 + math.cos(math.pi * progress)) / 2


def _warm_up_and_decay(step: int, share: float) -> float:
    peak = int(share * STEPS)
    return (step + 1) / peak if step < peak else _decay((step - peak) / (STEPS - peak))


def flat(step: int) -> float:
    return 1.0


def cosine(step: int) -> float:
    return _decay(step / STEPS)


def warm_up(step: int) -> float:
    return _warm_up_and_decay(step, 0.6)


def short_warm_up(step: int) -> float:
    return _warm_up_and_decay(step, 0.05)


def long_warm_up(step: int) -> float:
    return _warm_up_and_decay(step, 0.85)


def warm_restarts(step: int) -> float:
    period = STEPS // 4
    return _decay(step % period / period)


def hundredfold_jump(step: int) -> float:
    return 1.0 if step < STEPS // 2 else 100.0
