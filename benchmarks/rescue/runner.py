"""Runs contenders on the draws of a pool."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import chain

from benchmarks.rescue.cache import cached_train
from benchmarks.rescue.contenders import CONTENDERS
from benchmarks.rescue.pools import Selection
from benchmarks.rescue.scoring import Case, Draw, Result


def run_one(draw: Draw, contender: str) -> Result:
    return Result(draw, contender, cached_train(draw.case.job, CONTENDERS[contender]))


def _run_slot(selection: Selection, contenders: Sequence[str], cases: list[Case]) -> list[Result]:
    draw = selection.confirm(cases)
    return [run_one(draw, name) for name in contenders] if draw else []


def run_pool(selection: Selection, contenders: Sequence[str], workers: int = 1) -> Iterator[Result]:
    """Yield the results draw by draw, as they finish."""
    run = partial(_run_slot, selection, contenders)
    if workers == 1:
        yield from chain.from_iterable(map(run, selection.slots()))
        return
    with ProcessPoolExecutor(workers) as pool:
        yield from chain.from_iterable(pool.map(run, selection.slots()))
