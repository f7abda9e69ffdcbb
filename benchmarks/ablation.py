"""What each mechanism of the policy earns: `python -m benchmarks.ablation [--jitter N]`.

Each is switched off in turn. With `--jitter`, all thresholds are moved at random instead.
"""

import argparse
import math
import random
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

from autoguard import thresholds
from benchmarks.rescue.pools import Selection
from benchmarks.rescue.runner import run_one
from benchmarks.rescue.scoring import SEED_NOISE, Case, Result

Changes = Mapping[str, object]  # by their dotted names within the package


def nothing(*_: object) -> None:
    pass


def never(*_: object) -> float:
    return math.inf


OFF: dict[str, Changes] = {
    "tightening the clip": {"decide.forecast.threshold": never},
    "the tighter limit under SGD": {"thresholds.TIGHTER": 0.0},
    "the gate for absurd losses": {"thresholds.ABSURD": math.inf},
    "skipping an outlier": {"thresholds.OUTLIER": math.inf},
    "the check of the weights' size": {"thresholds.LEAP": math.inf},
    "a falling norm as a sign": {"thresholds.DYING": 0.0},
    "the check for divergence": {"thresholds.DIVERGED": 1e300},
    "trying a deeper cut": {"decide.rollback.try_deeper_cut": nothing},
    "measuring whether the loss can judge": {"thresholds.SLOPE_WITHIN": math.inf},
    "undoing finite damage": {"thresholds.HEALING": math.inf},
    "a trial of the rate": {"thresholds.FAR": math.inf},
    "answering a collapse": {"thresholds.DEAD": 0.0},
    "aiming the cut": {"thresholds.AIM": math.inf},
    "taking a lost trial back": {"thresholds.CLEAR_WIN": -math.inf},
    "letting a cut rise": {"decide.respond._raise_cap": nothing},
}
LEAST, MOST = 0.7, 1.4


def jittered(seed: int) -> Changes:
    chance, changes = random.Random(seed), {}
    for name, value in vars(thresholds).items():
        if name.isupper():
            moved = value * chance.uniform(LEAST, MOST)
            if name.endswith(("_RISE", "_GROWTH", "TOLERANCE")):  # the excess over 1 counts
                moved = 1 + (value - 1) * moved / value
            changes[f"thresholds.{name}"] = round(moved) if isinstance(value, int) else moved
    return changes


def run_slot(
    selection: Selection, contender: str, variants: list[Changes], jitter: bool, cases: list[Case]
) -> list[Result]:
    """As it is, and then each variant."""
    if (draw := selection.confirm(cases)) is None:
        return []
    results = [run_one(draw, contender)]
    idle = all(decision.reason == "rising_risk" for decision in results[0].run.decisions)
    for changes in variants:
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(mock.patch(f"autoguard.{name}", value))
            # Where nothing was done, there is nothing to switch off.
            results.append(results[0] if idle and not jitter else run_one(draw, contender))
    return results


def totals(results: list[Result]) -> str:
    kinds = ([r.passed for r in results if r.case.healthy is healthy] for healthy in (False, True))
    return " | ".join(f"{sum(passed)} of {len(passed)}" for passed in kinds)


def wins(these: list[Result], those: list[Result]) -> str:
    """The kinds of case, and the families of model, in which these are clearly ahead."""
    ahead = [
        this.case
        for this, that in zip(these, those, strict=True)
        if max(this.score, 0) > max(that.score, 0) + (0.01 if this.passed else SEED_NOISE)
        and (this.passed != that.passed or not this.passed)
    ]
    return f"{len({case.kind for case in ahead})} kinds, {len({c.family for c in ahead})} models"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool", default="tune")
    parser.add_argument("--contender", default="autoguard", choices=["autoguard", "autoguard_loss"])
    parser.add_argument("--only", nargs="+", choices=OFF, default=list(OFF), metavar="MECHANISM")
    parser.add_argument("--jitter", type=int, default=0, metavar="N", help="so many sets of them")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    variants = {f"jitter {seed}": jittered(seed) for seed in range(args.jitter)}
    variants = variants or {f"without {name}": OFF[name] for name in args.only}
    selection = Selection(args.pool)
    run = partial(run_slot, selection, args.contender, list(variants.values()), bool(args.jitter))
    with ProcessPoolExecutor(args.workers) as pool:
        whole, *others = map(
            list, zip(*filter(None, pool.map(run, selection.slots())), strict=True)
        )
    print(f"| | Rescued | Unharmed | Worse in | Better in |\n| as it is | {totals(whole)} | | |")
    for label, results in zip(variants, others, strict=True):
        print(f"| {label} | {totals(results)} | {wins(whole, results)} | {wins(results, whole)} |")


if __name__ == "__main__":
    main()
