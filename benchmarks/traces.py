"""Replays labelled logs of real runs: `python -m benchmarks.traces FOLDER`.

The folder holds `NAME.csv` for each run, and an `index.csv` with the columns `name`, `label`
(`healthy` or `diverged`) and `failure_step` (which may be empty).
"""

import argparse
import csv
from pathlib import Path

from autoguard import GuardConfig
from autoguard.decide.modes import HEAVY
from autoguard.predict import predictor
from autoguard.replay.read import read_history
from autoguard.replay.run import replay


def summarise(folder: Path, runs: list[dict[str, str]], each: bool) -> str:
    flagged, totals = {"healthy": 0, "diverged": 0}, {"healthy": 0, "diverged": 0}
    touched = rows = 0
    for run in runs:
        points = read_history(folder / f"{run['name']}.csv").points
        decisions, _ = replay(points, GuardConfig())
        heavy = [d.step for d in decisions if d.action in HEAVY]
        warned = [d.step for d in decisions if d.action == "warn"]
        totals[run["label"]] += 1
        flagged[run["label"]] += bool(heavy)
        if run["label"] == "healthy":
            rows += len(points)
            touched += sum(d.action in ("clip", "skip") for d in decisions)
        elif each:
            failure = run["failure_step"] or "-"
            print(
                f"{run['name']}: warned at {warned[:8]}, acted at {heavy[:8]}, failed at {failure}"
            )
    counts = ", ".join(f"{flagged[label]} of {totals[label]} {label}" for label in totals)
    return f"a heavy remedy in {counts}; {touched} of {rows} healthy rows clipped or skipped"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with (folder / "index.csv").open(newline="") as file:
        runs = list(csv.DictReader(file))
    print(f"all signals: {summarise(folder, runs, each=True)}")
    signals = predictor.SIGNALS
    for signal in ("norm_trend", "loss_variance"):  # a log does not hold the update size
        predictor.SIGNALS = signals - {signal}
        print(f"without {signal}: {summarise(folder, runs, each=False)}")


if __name__ == "__main__":
    main()
