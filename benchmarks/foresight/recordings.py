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
from autoguard.predict import risk
from autoguard.predict.observation import Observation
from autoguard.thresholds import BLOCK, FEW, HORIZON
from benchmarks.foresight.failures import EARLIEST, cases, onset_of
from benchmarks.rescue.cache import cached_train
from benchmarks.rescue.contenders.guard import Guard
from benchmarks.rescue.pools import Selection
from benchmarks.rescue.scoring import Case
from benchmarks.rescue.training import Curve
from benchmarks.rescue.workloads.events import Unfreeze
from benchmarks.rescue.workloads.tasks import Learner

SIGNALS = ("norm", "variance", "update")
# What the predictor is given besides the loss and the norm.
VIEWS = {"training": {"moves"}, "log": {"rate"}, "bare log": set()}
SURROGATES = ("td", "policy_gradient", "gan", "grpo", "ppo", "q_learning")
RESCUE_POOLS = {"tune": "tune", "aside": "aside-1"}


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
        plain: Its loss means what it says, and its data never changes. Only such runs are fitted.
        steps: For each view, those at which the risk was assessed.
        signals: For each view, a row for each of those.
    """

    case: Case
    kind: str
    onset: int | None
    plain: bool
    steps: dict[str, np.ndarray]
    signals: dict[str, np.ndarray]

    def fails_soon(self, view: str) -> np.ndarray:
        return self.steps[view] + HORIZON >= (self.onset or math.inf)


def _assessments(case: Case, curve: Curve, end: int | None, view: str) -> dict[int, list[float]]:
    # So insensitive that no remedy is proposed, after which an observer would forget its past.
    policy, rows = Policy(GuardConfig(mode="observe", sensitivity=1e-12)), {}
    policy.begin(0)
    for step, (loss, norm) in enumerate(zip(curve.loss[:end], curve.grad_norm, strict=False)):
        seen = Observation(step, loss, norm, [curve.lr[step]] if "rate" in VIEWS[view] else [])
        if "moves" in VIEWS[view] and policy.relative_updates_due:
            seen.relative_updates = [curve.moves[step // BLOCK] / 1e6]  # only ratios count
        seen.regrouped = isinstance(case.job.event, Unfreeze) and step == case.job.event.at
        seen.overflow, seen.has_scheduler = case.job.fp16 and not seen.is_finite, True
        policy.decide(seen)
        if step % FEW == 0 and policy.trend:
            rows[step] = [risk.signals(policy.trend)[name] for name in SIGNALS]
    return rows


def _recording(case: Case, kind: str, curve: Curve, onset: int | None, plain: bool) -> Recording:
    rows = {view: _assessments(case, curve, onset, view) for view in VIEWS}
    steps = {view: np.array(list(each), int) for view, each in rows.items()}
    signals = {
        v: np.array(list(each.values())).reshape(-1, len(SIGNALS)) for v, each in rows.items()
    }
    return Recording(case, kind, onset, plain, steps, signals)


def _twins(case: Case) -> list[Recording]:
    """They count if the one fails, and the one with the cure does not."""
    curve = cached_train(case.job, MoveMeter).curve
    if (onset := onset_of(curve.loss) or 0) < EARLIEST:
        return []
    if onset_of((cured := cached_train(case.reference, MoveMeter).curve).loss):
        return []
    healthy = _recording(replace(case, job=case.reference), "cured", cured, None, True)
    return [_recording(case, case.kind, curve, onset, True), healthy]


def _of_rescue_pool(selection: Selection, candidates: list[Case]) -> list[Recording]:
    if (draw := selection.confirm(candidates)) is None:
        return []
    case, onset = draw.case, None if draw.case.healthy else onset_of(draw.unguarded.curve.loss)
    plain = not (case.data_changes or case.family in SURROGATES)
    if not case.healthy and not (plain and onset and onset >= max(EARLIEST, case.job.event.at)):
        return []
    curve = cached_train(replace(case.job, steps=onset or case.job.steps), MoveMeter).curve
    plain &= not (case.healthy and onset_of(curve.loss))  # as after an edit of the weights
    return [_recording(case, "rising_schedule" if onset else "healthy", curve, onset, plain)]


def record(pool: str, workers: int) -> list[Recording]:
    selection = Selection(RESCUE_POOLS[pool], kinds=["healthy", "gradual"])
    with ProcessPoolExecutor(workers) as executor:
        found: Iterable[list[Recording]] = chain(
            executor.map(_twins, cases(pool)),
            executor.map(partial(_of_rescue_pool, selection), selection.slots()),
        )
        return list(chain.from_iterable(found))
