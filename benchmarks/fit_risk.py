"""Fits the risk's weights to unguarded runs: `python -m benchmarks.fit_risk [--write]`.

It prints what each signal adds, and how the fit does on families of model that it never saw.
"""

import argparse
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from autoguard import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.predict import risk
from autoguard.predict.observation import Observation
from autoguard.thresholds import HORIZON, STRIDE, WARN_RISK
from benchmarks.rescue.pools import draws
from benchmarks.rescue.scoring import Draw
from benchmarks.rescue.workloads.events import Unfreeze

WEIGHTS = Path(risk.__file__).with_name("risk_weights.json")
# Small models seldom fail as large ones do, with a norm that grows at a steady rate, and alone they
# give two signals no weight. So those have floors, chosen on logs of real runs.
FLOORS = {"norm_trend": 3.0, "loss_variance": 2.0, "rate_climb": 0.0}
SIGNALS = tuple(FLOORS)
POOLS = ("tune", "classic")
LEAD = 10  # steps
BINS = 5


@dataclass(frozen=True)
class Series:
    """The signals of one unguarded run, up to its failure."""

    draw: Draw
    with_rate: bool
    steps: np.ndarray
    signals: list[dict[str, float]]

    @property
    def fails_soon(self) -> np.ndarray:
        failure = self.draw.failure_step
        return self.steps + HORIZON >= (math.inf if failure is None else failure)

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        return np.array([[1.0, *(row[name] for name in names)] for row in self.signals])


def series_of(draw: Draw, with_rate: bool) -> Series:
    """Runs the guard's own predictor over the recorded run."""
    curve, job, rows = draw.unguarded.curve, draw.case.job, {}
    policy = Policy(GuardConfig(mode="observe"))
    policy.begin(0)
    for step in range(draw.failure_step or len(curve.loss)):
        rates = [curve.lr[step]] if with_rate else []
        seen = Observation(step, curve.loss[step], curve.grad_norm[step], rates)
        seen.regrouped = isinstance(job.event, Unfreeze) and step == job.event.at
        seen.overflow, seen.has_scheduler = job.fp16 and not seen.is_finite, True
        policy.decide(seen)
        if step % STRIDE == 0 and policy.run.signals:
            rows[step] = policy.run.signals
    return Series(draw, with_rate, np.array(list(rows)), list(rows.values()))


def fit(runs: Sequence[Series], names: Sequence[str]) -> np.ndarray:
    """Logistic regression, with a slight ridge."""
    runs = [run for run in runs if run.with_rate]
    signals = np.concatenate([run.matrix(names) for run in runs])
    fails = np.concatenate([run.fails_soon for run in runs])

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, ridge = signals @ weights, np.r_[0, weights[1:]] / 10
        loss = np.logaddexp(0, odds).sum() - odds[fails].sum() + ridge @ weights / 2
        return loss, signals.T @ (expit(odds) - fails) + ridge

    bounds = [(None, None), *((FLOORS[name], None) for name in names)]
    return minimize(cost, np.zeros(len(bounds)), jac=True, bounds=bounds, method="L-BFGS-B").x


def unseen(runs: Sequence[Series], names: Sequence[str]) -> list[np.ndarray]:
    """Each run's risk, from a fit that left out its family."""
    families = {run.draw.case.family for run in runs}
    fits = {f: fit([run for run in runs if run.draw.case.family != f], names) for f in families}
    return [expit(run.matrix(names) @ fits[run.draw.case.family]) for run in runs]


def judge(runs: Sequence[Series], risks: Sequence[np.ndarray]) -> str:
    warned, healthy = {True: [], False: []}, []
    for run, own in zip(runs, risks, strict=True):
        case, failure = run.draw.case, run.draw.failure_step
        if failure is None:
            healthy += list(own >= WARN_RISK)
        else:
            in_time = (run.steps >= case.job.event.at) & (run.steps <= failure - LEAD)
            warned[run.with_rate].append(bool((own[in_time] >= WARN_RISK).any()))
    counts = " | ".join(f"{sum(each)} of {len(each)}" for each in warned.values())
    return f"{counts} | {np.mean(healthy):.2%}"


def print_calibration(runs: Sequence[Series], risks: Sequence[np.ndarray]) -> None:
    chance, fails = np.concatenate(risks), np.concatenate([run.fails_soon for run in runs])
    bins = np.minimum(chance * BINS, BINS - 1).astype(int)
    for within in (bins == index for index in np.unique(bins)):
        failed = f"{fails[within].mean():.2f} of {within.sum()} assessments led to a failure"
        print(f"risk {chance[within].mean():.2f}: {failed}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the fitted weights")
    args = parser.parse_args()
    # With no risk the observer makes no cut, after which it would forget its statistics.
    risk.WEIGHTS["bias"] = -99.0
    # Nothing in a run can foretell an accident, and a surrogate loss may never show its ruin.
    runs = [
        series_of(draw, with_rate)
        for pool in POOLS
        for draw in draws(pool, kinds=["healthy", "gradual"])
        if draw.case.healthy or draw.failure_step is not None
        for with_rate in (True, False)
    ]
    runs = [run for run in runs if run.signals]
    print("| Signals | Gradual failures warned of | With the rate hidden | Healthy steps at 0.5 |")
    variants = {f"without {x}": [name for name in SIGNALS if name != x] for x in SIGNALS}
    for label, names in {"all": SIGNALS, **variants}.items():
        print(f"| {label} | {judge(runs, unseen(runs, names))} |")
    runs = [run for run in runs if run.with_rate]
    print_calibration(runs, unseen(runs, SIGNALS))
    fitted = dict(zip(("bias", *SIGNALS), fit(runs, SIGNALS).round(2).tolist(), strict=True))
    print(fitted)
    if args.write:
        WEIGHTS.write_text(json.dumps(fitted, indent=2) + "\n")


if __name__ == "__main__":
    main()
