"""Fits the risk to the pool `tune`, and judges it: `python -m benchmarks.foresight [--write]`."""

import argparse
import json
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from autoguard.predict import risk
from autoguard.thresholds import WARN_RISK
from benchmarks.foresight.recordings import SIGNALS, VIEWS, Recording, record

WEIGHTS = Path(risk.__file__).with_name("risk_weights.json")
FITTED_VIEWS = ("training", "log")
LEAD = 10  # steps
# No sign of trouble may lower the risk, and some must give even odds by themselves. A full spike or
# overshoot does its harm in one step, so it has too few rows to earn that. A norm and a variance
# that have risen under a stalled loss are all that a log shows, but new data often does both.
LEAST_WEIGHTS = {"norm_jump": 2.7, "overshoot": 2.7, "norm": 2.0, "variance": 1.0}
BINS, EVENTS = 5, 20


def fit(runs: Sequence[Recording], names: Collection[str]) -> np.ndarray:
    """Plain logistic regression. Returns the bias and the weights, with zero for those left out."""
    used = np.array([True, *(name in names for name in SIGNALS)])
    pairs = [(run, view) for run in runs for view in FITTED_VIEWS]
    signals = np.concatenate([run.signals[view] for run, view in pairs])
    rows = np.c_[np.ones(len(signals)), signals] * used
    fails = np.concatenate([run.fails_soon(view) for run, view in pairs])

    def cost(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = rows @ weights
        return np.logaddexp(0, odds).sum() - odds[fails].sum(), rows.T @ (expit(odds) - fails)

    least = [LEAST_WEIGHTS.get(name, 0.0) * (name in names) for name in SIGNALS]
    bounds = [(None, None), *((low, None) for low in least)]
    return minimize(cost, np.zeros(len(used)), jac=True, bounds=bounds).x.round(2)


def risks(run: Recording, view: str, weights: np.ndarray) -> np.ndarray:
    return expit(weights[0] + run.signals[view] @ weights[1:])


def foreseen(runs: Sequence[Recording], view: str, weights: np.ndarray) -> str:
    """By a high risk within the horizon, and in good time."""
    count = 0
    for run in runs:
        in_time = run.fails_soon(view) & (run.steps[view] <= run.onset - LEAD)
        count += (risks(run, view, weights)[in_time] >= WARN_RISK).any()
    return f"{count} of {len(runs)}"


def false_alarms(runs: Sequence[Recording], view: str, weights: np.ndarray) -> str:
    healthy = np.concatenate([risks(run, view, weights) for run in runs if not run.onset])
    return f"{np.mean(healthy >= WARN_RISK):.1%}"


def print_calibration(runs: Sequence[Recording], weights: np.ndarray) -> None:
    chance = np.concatenate([risks(run, "training", weights) for run in runs])
    fails = np.concatenate([run.fails_soon("training") for run in runs])
    bins = np.minimum(chance * BINS, BINS - 1).astype(int)
    print("\n| Mean risk | Share that failed | Assessments |")
    for within in (bins == index for index in range(BINS)):
        if fails[within].sum() >= EVENTS:
            print(f"| {chance[within].mean():.2f} | {fails[within].mean():.2f} | {within.sum()} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool", choices=("tune", "aside"), default="tune", help="to judge on")
    parser.add_argument("--write", action="store_true", help="store the fitted weights")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    tune = record("tune", args.workers)
    runs = tune if args.pool == "tune" else record(args.pool, args.workers)
    weights, failing = fit(tune, SIGNALS), [run for run in runs if run.onset]
    fitted = dict(zip(("bias", *SIGNALS), weights.tolist(), strict=True))
    print(fitted)
    if args.write:
        WEIGHTS.write_text(json.dumps(fitted, indent=2) + "\n")

    print("\n| Foreseen |", " | ".join(VIEWS), "|")
    for kind in dict.fromkeys(run.kind for run in failing):
        own = [run for run in failing if run.kind == kind]
        print(f"| {kind} |", " | ".join(foreseen(own, view, weights) for view in VIEWS), "|")
    print("| Healthy steps |", " | ".join(false_alarms(runs, v, weights) for v in VIEWS), "|")

    print("\n| Signals, in training | Foreseen | Healthy steps |")
    for left_out in (None, *SIGNALS):
        own = fit(tune, [name for name in SIGNALS if name != left_out])
        found = foreseen(failing, "training", own), false_alarms(runs, "training", own)
        print(f"| {f'Without {left_out}' if left_out else 'All'} |", " | ".join(found), "|")
    print_calibration(runs, weights)


if __name__ == "__main__":
    main()
