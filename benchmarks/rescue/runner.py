"""Runs a grid of cases, contenders and seeds."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product

from benchmarks.rescue.cache import cached_train
from benchmarks.rescue.cases import CASES
from benchmarks.rescue.contenders import AUTOGUARD, CONTENDERS, UNGUARDED
from benchmarks.rescue.scoring import Result

TUNING_SEEDS = (0, 1, 2)
HELD_OUT_SEEDS = (200, 201, 202)


def run_one(case: str, contender: str = AUTOGUARD, seed: int = 0) -> Result:
    """Train, or read from the cache. The per-step numbers are in `result.run.curve`."""
    chosen, no_guard = CASES[case], CONTENDERS[UNGUARDED]
    return Result(
        case=chosen,
        contender=contender,
        seed=seed,
        run=cached_train(chosen.job, CONTENDERS[contender], seed),
        unguarded=cached_train(chosen.job, no_guard, seed),
        reference=cached_train(chosen.reference, no_guard, seed),
    )


def run_grid(
    cases: Sequence[str], contenders: Sequence[str], seeds: Sequence[int], workers: int = 1
) -> Iterator[Result]:
    """Yield the results case by case, as they finish."""
    # Seeds vary fastest, so that two workers seldom train the same reference at once.
    columns = zip(*product(cases, contenders, seeds), strict=True)
    if workers == 1:
        yield from map(run_one, *columns)
        return
    with ProcessPoolExecutor(workers) as pool:
        yield from pool.map(run_one, *columns)
