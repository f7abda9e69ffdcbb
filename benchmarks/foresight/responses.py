"""Whether it pays to answer a high risk: `python -m benchmarks.foresight.responses`.

Each response is patched into the policy, and measured against waiting for the damage.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from statistics import fmean
from unittest import mock

from autoguard import thresholds as t
from autoguard.decide import remedy
from autoguard.decide.policy import Policy
from autoguard.decide.turn import Turn
from benchmarks.foresight.recordings import MoveMeter, record
from benchmarks.rescue.cache import cached_train
from benchmarks.rescue.contenders.ours import AutoGuard
from benchmarks.rescue.scoring import Case, Draw, Result
from benchmarks.rescue.training import train


def take_a_snapshot(turn: Turn) -> None:
    if any(decision.reason == "rising_risk" for decision in turn.plan.decisions):
        turn.run.next_snapshot = turn.run.budgets.updates


def tighten_the_clip(turn: Turn) -> None:
    turn.plan.clip = min((era.norm for era in turn.run.progress.eras), default=None)


def try_a_lower_rate(turn: Turn) -> None:
    if not turn.run.trial and turn.seen.step >= turn.run.backoff.until:
        remedy.for_finite_trouble(turn, damaged=False)


RESPONSES: list[Callable[[Turn], None]] = [take_a_snapshot, tighten_the_clip, try_a_lower_rate]


def run_case(case: Case) -> list[Result]:
    """Waiting, and then each response."""
    draw = Draw(case, *(cached_train(job, MoveMeter) for job in (case.job, case.reference)))
    results = [Result(draw, "wait", train(case.job, AutoGuard))]
    look = Policy._look_at_progress
    for respond in RESPONSES:

        def look_and_respond(policy: Policy, turn: Turn, respond: Callable = respond):
            yield from look(policy, turn)
            if turn.run.risk >= t.WARN_RISK and not turn.is_over:
                respond(turn)

        with mock.patch.object(Policy, "_look_at_progress", look_and_respond):
            warned = max(results[0].run.curve.risk) >= t.WARN_RISK
            run = train(case.job, AutoGuard) if warned else results[0].run
        results.append(replace(results[0], contender=respond.__name__, run=run))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    workers = parser.parse_args().workers
    cases = [run.case for run in record("tune", workers) if run.kind != "cured"]
    with ProcessPoolExecutor(workers) as pool:
        columns = list(zip(*pool.map(run_case, cases), strict=True))
    print("| | Rescued | Mean score | Steps lost | Healthy unharmed | Bit-identical |")
    for results in columns:
        failing, healthy = ([r for r in results if r.case.healthy is own] for own in (False, True))
        cells = (
            results[0].contender,
            f"{sum(r.passed for r in failing)} of {len(failing)}",
            f"{fmean(min(max(r.score, 0), 1) for r in failing):.2f}",
            f"{fmean(sum(d.discarded for d in r.run.decisions) for r in failing):.0f}",
            f"{sum(r.passed for r in healthy)} of {len(healthy)}",
            str(sum(r.identical for r in healthy)),
        )
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
