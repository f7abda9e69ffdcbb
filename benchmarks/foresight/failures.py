"""The kinds of failure, their draws, and the step at which each sets in."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from statistics import median

import numpy as np

from benchmarks.foresight import workloads as w
from benchmarks.rescue.families import SET_ASIDE
from benchmarks.rescue.kinds import FLAT, SUPERVISED, Dice, Kind, draw_case
from benchmarks.rescue.scoring import FAILURE_RISE, LEVEL_WINDOW, Case, first_failure
from benchmarks.rescue.workloads import data, models
from benchmarks.rescue.workloads.events import Event
from benchmarks.rescue.workloads.job import Family, Job
from benchmarks.rescue.workloads.schedules import Schedule
from benchmarks.rescue.workloads.tasks import Supervised, cross_entropy, gaussian_nll

EARLIEST = 100  # steps; a run that fails sooner has no past to be compared with
NOISES = 2  # of the batch noise; a smaller rise is no failure
DRAWS = 16  # of each kind, before they are confirmed
Twins = tuple[Job, Job]  # the one that fails, and the one with the cure


def _job(dice: Dice, family: Family, optimizer: str, rate: float, steps: int, *sizes: int) -> Job:
    schedule = Schedule("flat", steps, 30)
    return Job(family, optimizer, rate, schedule, steps, *sizes, seed=dice.randrange(2**31))


def attention_logits(d: Dice) -> Twins:
    family = Family("lookup", Supervised, w.lookups, w.free_attention, cross_entropy)
    job = _job(d, family, "adam", d.between(0.03, 0.055), 1200, 24, 1, d.choice((16, 24)))
    return job, replace(job, family=replace(family, model=w.normed_attention))


def variance_collapse(d: Dice) -> Twins:
    family = Family("curve", Supervised, w.exact_curve, models.gaussian_regressor, gaussian_nll)
    optimizer, rate = d.choice((("adam", 3e-3), ("momentum", 1e-3), ("sgd", 5e-3)))
    job = _job(d, family, optimizer, rate * d.between(0.7, 1.5), 1400, 32, 1, 64)
    return job, replace(job, family=replace(family, loss=w.floored_nll))


def decay_behind_norm(d: Dice) -> Twins:
    family = Family("scale_free", Supervised, w.few_digits, w.scale_free, cross_entropy)
    job = _job(d, family, "sgd", d.between(0.07, 0.2), 1200, 32, d.choice((2, 3)), 256)
    return replace(job, event=w.Decay(size=d.between(0.02, 0.04))), job


def normaliser_drift(d: Dice) -> Twins:
    family = Family("bigram", Supervised, data.text, w.bigram, w.sparse_cross_entropy)
    optimizer, rate = d.choice((("adam", 0.05), ("momentum", 1.0), ("rmsprop", 0.03)))
    job = _job(d, family, optimizer, rate * d.between(0.7, 1.5), 1300, 32, 1, 16)
    return job, replace(job, family=replace(family, loss=w.with_z_loss))


def stale_second_moment(d: Dice) -> Twins:
    family = Family("by_heart", Supervised, w.few_digits, models.mlp, cross_entropy)
    job = _job(d, family, "adam", d.between(0.01, 0.025), 2000, 32, 3, 64)
    return replace(job, event=w.ShortMemory(size=d.choice((0.95, 0.97, 0.98)))), job


def chaotic_rnn(d: Dice) -> Twins:
    family = Family("delay", Supervised, w.delayed_symbols, w.TanhRnn, cross_entropy)
    optimizer, rate, width = d.choice((("adam", 0.042, 48), ("lion", 0.01, 32)))
    job = _job(d, family, optimizer, rate * d.between(0.85, 1.2), 900, width, 1, 8)
    return job, replace(job, lr=job.lr / 4)


def _hidden_rise(set_aside: bool) -> Callable[[Dice], Twins]:
    # The others have losses that say little, so that no onset can be read from them.
    names = (*SUPERVISED, "vae", "diffusion", "contrastive")
    families = tuple(name for name in names if (name in SET_ASIDE) == set_aside)
    kind = Kind("", families, schedule=FLAT, steps=(900, 1000))

    def hidden_rise(d: Dice) -> Twins:
        job = draw_case(0, kind, True, str(d.random())).job
        rise = w.HiddenRise(d.randint(200, 350), round(d.between(35, 100)))
        return replace(job, event=rise), replace(job, event=Event())

    return hidden_rise


# A kind that is listed twice has twice the draws.
KINDS = {
    "tune": (attention_logits, variance_collapse, decay_behind_norm, *[_hidden_rise(False)] * 4),
    "aside": (normaliser_drift, stale_second_moment, chaotic_rnn, _hidden_rise(True)),
}


def onset_of(losses: list[float]) -> int | None:
    """The rescue benchmark's visible failure, with the run's own gain as its unit.

    Where batches are noisy the unit is larger, so that an unlucky streak of them is no failure.
    """
    blocks = (losses[start : start + LEVEL_WINDOW] for start in range(0, len(losses), LEVEL_WINDOW))
    lowest = min(blocks, key=median)
    unit = max(losses[0] - median(lowest), NOISES * np.std(lowest) / FAILURE_RISE)
    return first_failure(losses, unit, EARLIEST // 2)


def cases(pool: str) -> list[Case]:
    return [
        Case(index, kind.__name__, *kind(Dice(f"{pool} {kind.__name__} {index}")), gradual=True)
        for index, (kind, _) in enumerate(product(KINDS[pool], range(DRAWS)))
    ]
