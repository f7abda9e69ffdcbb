"""Unguarded runs, and what the guard's predictor makes of them."""

import math
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from statistics import median

import numpy as np
from torch import Tensor

from autoguard import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.predict import risk, spike
from autoguard.predict.observation import Observation
from autoguard.thresholds import BLOCK, FEW, HORIZON
from benchmarks.foresight.failures import EARLIEST, cases, onset_of
from benchmarks.rescue.cache import cached_train
from benchmarks.rescue.contenders.guard import Guard
from benchmarks.rescue.pools import Selection
from benchmarks.rescue.scoring import Case, first_failure
from benchmarks.rescue.training import Curve
from benchmarks.rescue.workloads.events import Unfreeze
from benchmarks.rescue.workloads.tasks import Learner

SLOW = ("norm", "variance", "update")
SIGNALS = (*SLOW, *spike.SIGNALS)
# What the predictor is given besides the loss and the norm.
VIEWS = {"training": {"moves"}, "log": {"rate"}, "bare log": set()}
SURROGATES = ("td", "policy_gradient", "gan", "grpo", "ppo", "q_learning")
RESCUE_POOLS = {"tune": ("tune", "classic"), "aside": ("aside-1",)}
STEADY_POOLS = {"tune": "steady", "aside": "steady-aside-1"}
SGD_GAINS = {"sgd": 1.0, "momentum": 10.0}  # by how much momentum multiplies the rate


class MoveMeter(Guard):
    """Changes nothing, and notes how far the median matrix moves in each block."""

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        super().__init__(learner, first)
        self.matrices = [p for p in learner.model.parameters() if p.ndim > 1 and p.requires_grad]
        self.steps, self.before = 0, self.matrices

    def allows(self, loss: Tensor) -> bool:
        if self.steps % BLOCK == 0:
            now = [matrix.detach().clone() for matrix in self.matrices]
            moves = [(a - b).norm().item() for a, b in zip(now, self.before, strict=True)]
            self.moves.append(median(moves))
            self.before = now
        self.steps += 1
        return True


@dataclass(frozen=True)
class Recording:
    """One run, up to its failure.

    Attributes:
        onset: None for a healthy run.
        steps: For each view, those at which the risk was assessed.
        signals: For each view, a row for each of those.
    """

    case: Case
    kind: str
    onset: int | None
    steps: dict[str, np.ndarray]
    signals: dict[str, np.ndarray]

    def fails_soon(self, view: str) -> np.ndarray:
        return self.steps[view] + HORIZON >= (self.onset or math.inf)


def _assessments(case: Case, curve: Curve, end: int | None, view: str) -> dict[int, list[float]]:
    # So insensitive that no remedy is proposed, after which an observer would forget its past.
    policy, rows = Policy(GuardConfig(mode="observe", sensitivity=1e-12)), {}
    policy.begin(0)
    run, trend, slow = policy.run, None, [0.0] * len(SLOW)
    for step, (loss, norm) in enumerate(zip(curve.loss[:end], curve.grad_norm, strict=False)):
        seen = Observation(step, loss, norm, [curve.lr[step]] if "rate" in VIEWS[view] else [])
        if "moves" in VIEWS[view] and policy.relative_updates_due:
            seen.relative_updates = [curve.moves[step // BLOCK] / 1e6]  # only ratios count
        if view == "training":
            seen.sgd_rate = curve.lr[step] * SGD_GAINS.get(case.job.optimizer, 0.0)
        seen.regrouped = isinstance(case.job.event, Unfreeze) and step == case.job.event.at
        seen.overflow, seen.has_scheduler = case.job.fp16 and not seen.is_finite, True
        policy.decide(seen)
        if run.trend is not trend:
            trend = run.trend
            slow = [risk.signals(trend)[name] if trend else 0.0 for name in SLOW]
        rows[step] = [*slow, *run.recents[0].spike_signals]
    return rows


def _recording(case: Case, kind: str, curve: Curve, onset: int | None) -> Recording:
    rows = {view: _assessments(case, curve, onset and onset + 1, view) for view in VIEWS}
    steps = {view: np.array(list(each), int) for view, each in rows.items()}
    signals = {
        v: np.array(list(each.values())).reshape(-1, len(SIGNALS)) for v, each in rows.items()
    }
    return Recording(case, kind, onset, steps, signals)


def _twins(case: Case) -> list[Recording]:
    """They count if the one fails, and the one with the cure does not."""
    curve = cached_train(case.job, MoveMeter).curve
    if (onset := onset_of(curve.loss) or 0) < EARLIEST:
        return []
    if onset_of((cured := cached_train(case.reference, MoveMeter).curve).loss):
        return []
    healthy = _recording(replace(case, job=case.reference), "cured", cured, None)
    return [_recording(case, case.kind, curve, onset), healthy]


def _of_rescue_pool(selection: Selection, candidates: list[Case]) -> list[Recording]:
    if (draw := selection.confirm(candidates)) is None:
        return []
    case, onset = draw.case, None if draw.case.healthy else onset_of(draw.unguarded.curve.loss)
    plain = not (case.data_changes or case.family in SURROGATES)
    if not case.healthy and not (plain and onset and onset >= max(EARLIEST, case.job.event.at)):
        return []
    curve = cached_train(replace(case.job, steps=onset or case.job.steps), MoveMeter).curve
    return [_recording(case, "rising_schedule" if onset else "healthy", curve, onset)]


def _of_steady_pool(selection: Selection, candidates: list[Case]) -> list[Recording]:
    """One bad batch is no failure here, so the onset is read from a running median."""
    if (draw := selection.confirm(candidates)) is None:
        return []
    curve = cached_train(draw.case.job, MoveMeter).curve
    levels = [median(curve.loss[max(step - FEW, 0) : step + 1]) for step in range(len(curve.loss))]
    if draw.case.healthy:
        return [_recording(draw.case, "healthy", curve, None)]
    onset = first_failure(levels, draw.gain, FEW)
    return [_recording(draw.case, "spikes", curve, onset)] if onset else []


def record(pool: str, workers: int) -> list[Recording]:
    rescue = [Selection(name, kinds=["healthy", "gradual"]) for name in RESCUE_POOLS[pool]]
    steady = Selection(STEADY_POOLS[pool])
    with ProcessPoolExecutor(workers) as executor:
        found: Iterable[list[Recording]] = chain(
            executor.map(_twins, cases(pool)),
            *(executor.map(partial(_of_rescue_pool, each), each.slots()) for each in rescue),
            executor.map(partial(_of_steady_pool, steady), steady.slots()),
        )
        return list(chain.from_iterable(found))
