"""Replays labelled logs of real runs: `python -m benchmarks.traces FOLDER`.

The folder holds `NAME.csv` for each run, and an `index.csv` with the columns `name`, `label`
(`healthy` or `diverged`), `onset_step` and `failure_step` (which may be empty).
"""

import argparse
import csv
from collections import Counter
from pathlib import Path

from autoguard import GuardConfig
from autoguard.decide.policy import HEAVY
from autoguard.replay.read import read_history
from autoguard.replay.run import replay
from autoguard.thresholds import WARN_RISK


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with (folder / "index.csv").open(newline="") as file:
        runs = list(csv.DictReader(file))
    total: Counter[str] = Counter()
    for run in runs:
        decisions, metrics = replay(
            read_history(folder / f"{run['name']}.csv").points, GuardConfig()
        )
        heavy = [d.step for d in decisions if d.action in HEAVY]
        warned = [d.step for d in decisions if d.reason in ("rising_risk", "got_worse")]
        label = run["label"]
        total.update({label: 1, f"{label} flagged": bool(heavy)})
        if label == "healthy":
            total["rows"] += len(metrics)
            total["touched"] += sum(d.action in ("tighten_clip", "skip") for d in decisions)
            total["risky"] += sum(row.risk >= WARN_RISK for row in metrics)
        if label != "healthy" or heavy or warned:
            print(
                f"{run['name']} ({label}): warned at {warned[:6]}, acted at {heavy[:6]}; "
                f"onset {run['onset_step'] or '-'}, failed at {run['failure_step'] or '-'}"
            )
    for label in ("healthy", "diverged"):
        print(f"{label} runs with a heavy remedy: {total[f'{label} flagged']} of {total[label]}")
    print(
        f"of {total['rows']} healthy rows, {total['touched']} had a skip or a tighter clip, "
        f"and {total['risky']} had a risk of {WARN_RISK}"
    )


if __name__ == "__main__":
    main()
