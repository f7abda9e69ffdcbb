"""Fits the risk's weights to unguarded runs: `python -m benchmarks.fit_risk [--write]`.

It prints what each signal adds, and how the fit does on families of model that it never saw.
"""

import argparse
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from autoguard import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.predict import risk
from autoguard.predict.observation import Observation
from autoguard.thresholds import HORIZON, PROBATION, STRIDE, WARN_RISK
from benchmarks.rescue.pools import draws
from benchmarks.rescue.scoring import Draw
from benchmarks.rescue.workloads.events import Unfreeze

WEIGHTS = Path(risk.__file__).with_name("risk_weights.json")
IN_LOGS = ("rate_climb", "stall", "untried_rate", "norm_trend", "norm_spread", "loss_variance")
IN_LOGS += ("norm_growth", "norm_runaway")
IN_TRAINING = (*IN_LOGS, "rising_updates")
CANDIDATES = ("gradient_angle", "gradient_over_moment", "layer_growth")
# Small models seldom fail as large ones do, with a norm that grows or turns erratic at a steady
# rate. So these weights have floors, chosen on logs of real runs. No weight may be negative.
FLOORS = {"norm_growth": 20.0, "norm_runaway": 8.0, "norm_spread": 1.5, "loss_variance": 1.5}
POOLS = ("tune", "classic", "fresh-1")  # the last has led to changes, so it is fresh no more
LEAD = 10  # steps
SAMPLES_A_WINDOW = 6
BINS = 5


@dataclass(frozen=True)
class Series:
    """The signals of one unguarded run, up to its failure. A column for each name."""

    draw: Draw
    steps: np.ndarray
    signals: dict[str, np.ndarray]

    @property
    def is_accident(self) -> bool:
        """Nothing in the run can foretell its fault, so it would only blunt the fit."""
        return not (self.draw.case.healthy or self.draw.case.gradual)

    @property
    def fails_soon(self) -> np.ndarray:
        failure = self.draw.failure_step
        return self.steps + HORIZON >= (math.inf if failure is None else failure)

    def matrix(self, names: Sequence[str]) -> np.ndarray:
        return np.column_stack([np.ones(len(self.steps)), *(self.signals[name] for name in names)])


def observe(draw: Draw) -> Iterator[dict[str, float]]:
    """Runs the guard's own predictor over the recorded run."""
    curve, samples, job = draw.unguarded.curve, draw.unguarded.samples, draw.case.job
    sizes = np.nanquantile(samples.update_norm / samples.weight_norm, 0.5, axis=1, method="lower")
    weights = np.exp(np.nanmean(np.log(samples.weight_norm), axis=1))
    rows = {step + 1: row for row, step in enumerate(samples.step.tolist())}
    policy, row = Policy(GuardConfig(mode="observe")), 0
    policy.begin(0)
    for step in range(draw.failure_step or len(curve.loss)):
        seen = Observation(step, curve.loss[step], curve.grad_norm[step], [curve.lr[step]])
        seen.proportional, seen.has_scheduler = job.optimizer in ("sgd", "momentum"), True
        seen.has_momentum = job.optimizer not in ("sgd", "rmsprop")
        seen.regrouped = isinstance(job.event, Unfreeze) and step == job.event.at
        seen.overflow = job.fp16 and not seen.is_finite
        if step in rows:
            row = rows[step]
            seen.update_size, seen.weight_size = float(sizes[row]), float(weights[row])
        policy.decide(seen)
        if step >= PROBATION and step % STRIDE == STRIDE - 1:
            first = max(row - SAMPLES_A_WINDOW, 0)
            growth = samples.weight_norm[row] / samples.weight_norm[first]
            yield {
                "step": step,
                **policy.run.predictors[0].assessment.signals,
                "gradient_angle": -np.nanmean(samples.cosine[first : row + 1]),
                "gradient_over_moment": np.log10(np.nanmean(samples.surprise[first : row + 1])),
                "layer_growth": min(np.log10(np.nanmax(growth)), 0.3),
            }


def series_of(draw: Draw) -> Series:
    rows = list(observe(draw))
    columns = {
        name: np.nan_to_num([row.get(name, 0.0) for row in rows], posinf=0, neginf=0)
        for name in ("step", *IN_TRAINING, *CANDIDATES)
    }
    return Series(draw, columns.pop("step"), columns)


def fit(runs: Sequence[Series], names: Sequence[str]) -> np.ndarray:
    """Logistic regression, with a slight ridge."""
    runs = [run for run in runs if not run.is_accident]
    signals = np.concatenate([run.matrix(names) for run in runs])
    fails = np.concatenate([run.fails_soon for run in runs])

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds, ridge = signals @ weights, np.r_[0, weights[1:]]
        loss = np.logaddexp(0, odds).sum() - odds[fails].sum() + ridge @ ridge / 2
        return loss, signals.T @ (expit(odds) - fails) + ridge

    floors = [None, *(None if name in CANDIDATES else FLOORS.get(name, 0.0) for name in names)]
    bounds = [(floor, None) for floor in floors]
    return minimize(cost, np.zeros(len(floors)), jac=True, bounds=bounds, method="L-BFGS-B").x


def unseen(runs: Sequence[Series], names: Sequence[str]) -> list[np.ndarray]:
    """Each run's risk, from a fit that left out its family."""
    families = {run.draw.case.family for run in runs}
    fits = {f: fit([run for run in runs if run.draw.case.family != f], names) for f in families}
    return [expit(run.matrix(names) @ fits[run.draw.case.family]) for run in runs]


def judge(runs: Sequence[Series], risks: Sequence[np.ndarray]) -> str:
    chance, fails = np.concatenate(risks), np.concatenate([run.fails_soon for run in runs])
    loss = -np.log(np.where(fails, chance, 1 - chance).clip(1e-9)).mean()
    warned, healthy = [], []
    for run, own in zip(runs, risks, strict=True):
        case, failure = run.draw.case, run.draw.failure_step
        if case.healthy:
            healthy += list(own >= WARN_RISK)
        elif case.gradual and failure is not None:
            in_time = (run.steps >= case.job.event.at) & (run.steps <= failure - LEAD)
            warned.append(bool((own[in_time] >= WARN_RISK).any()))
    return f"{loss:.4f} | {sum(warned)} of {len(warned)} | {np.mean(healthy):.2%}"


def calibration(runs: Sequence[Series], risks: Sequence[np.ndarray]) -> list[tuple[float, ...]]:
    """For each bin: the mean risk, the share that failed, and the number of assessments."""
    chance, fails = np.concatenate(risks), np.concatenate([run.fails_soon for run in runs])
    bins = np.minimum(chance * BINS, BINS - 1).astype(int)
    return [(chance[bins == i].mean(), fails[bins == i].mean(), sum(bins == i)) for i in set(bins)]


def plot(points: list[tuple[float, ...]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4.2, 4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between([0, 1], [-0.15, 0.85], [0.15, 1.15], color="0.92", label="within 0.15")
    axes.plot(*list(zip(*points, strict=True))[:2], "o-", label="measured")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="risk", ylabel=f"share that fail in {HORIZON} steps")
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="store the fitted weights")
    parser.add_argument("--ablate", action="store_true", help="leave out each signal in turn")
    parser.add_argument("--check", metavar="POOL", help="only judge the stored weights on a pool")
    parser.add_argument("--size", type=int, help="of that pool")
    parser.add_argument("--plot", type=Path, help="draw the calibration here")
    args = parser.parse_args()
    warnings.simplefilter("ignore", RuntimeWarning)  # a dead run's samples are NaN
    stored = risk.WEIGHTS["training"]
    # With no risk the observer makes no cut, after which it would forget its statistics.
    risk.WEIGHTS = {name: {"bias": -99.0} for name in risk.WEIGHTS}
    pools = [args.check] if args.check else POOLS
    # A surrogate loss may never show that its run is ruined. Then there is no time to predict.
    runs = [
        series_of(draw)
        for pool in pools
        for draw in draws(pool, args.size)
        if not (draw.case.gradual and draw.failure_step is None)
    ]
    print("| Signals | Log loss | Gradual failures warned of | Healthy steps at 0.5 |")
    if args.check:
        weights = np.array([stored[name] for name in ("bias", *IN_TRAINING)])
        risks = [expit(run.matrix(IN_TRAINING) @ weights) for run in runs]
    else:
        risks = unseen(runs, IN_TRAINING)
    print(f"| all | {judge(runs, risks)} |")
    if args.ablate:
        variants = {f"without {x}": [n for n in IN_TRAINING if n != x] for x in IN_TRAINING}
        variants |= {f"with {name}": [*IN_TRAINING, name] for name in CANDIDATES}
        for label, names in {**variants, "those in logs": IN_LOGS}.items():
            print(f"| {label} | {judge(runs, unseen(runs, names))} |")
    for chance, share, number in (points := calibration(runs, risks)):
        print(f"risk {chance:.2f}: {share:.2f} of {number} assessments led to a failure")
    if args.plot:
        plot(points, args.plot)
    if args.write:
        fitted = {
            use: dict(zip(("bias", *names), fit(runs, names).round(2).tolist(), strict=True))
            for use, names in (("training", IN_TRAINING), ("logs", IN_LOGS))
        }
        WEIGHTS.write_text(json.dumps(fitted, indent=2) + "\n")


if __name__ == "__main__":
    main()
