"""The pools of draws, which `POOLS` lists.

Only the pools with `aside` in their name have the families that are set aside, and no others.

In a generated pool, even indices are failing draws and odd ones healthy. Each half cycles through
its kinds. An index stands for a few candidates, and its draw is the first that is confirmed.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from benchmarks.rescue.cache import cached_train
from benchmarks.rescue.classic import classic_cases
from benchmarks.rescue.families import has_learnt
from benchmarks.rescue.kinds import FAILING, HEALTHY, LONG, Kind, among, draw_case
from benchmarks.rescue.scoring import FAILED, Case, Draw, score
from benchmarks.rescue.steady import has_gained, steady_slots
from benchmarks.rescue.training import Run

POOLS = "quick, tune, classic[-SEED] or steady[-N], or to report aside-N or steady-aside-N"
CANDIDATES = 5  # for one index


@dataclass(frozen=True)
class Selection:
    """A part of a pool. An empty filter lets everything through.

    Attributes:
        size: Failing indices, and as many healthy ones; by default one of each kind. `classic`
            and `steady` ignore it.
        kinds: Names of kinds, or `failing`, `healthy` and `gradual`.
    """

    pool: str
    size: int | None = None
    kinds: Collection[str] = ()
    families: Collection[str] = ()
    indices: Collection[int] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"tune|quick|(steady-)?aside-\d+|(classic|steady)(-\d+)?", self.pool):
            raise ValueError(f"no pool {self.pool!r}: use {POOLS}")

    def admits(self, case: Case) -> bool:
        labels = {case.kind, "healthy" if case.healthy else "failing"}
        labels |= {"gradual"} if case.gradual else set()
        return (
            (not self.kinds or not labels.isdisjoint(self.kinds))
            and (not self.families or case.family in self.families)
            and (not self.indices or case.index in self.indices)
        )

    def slots(self) -> list[list[Case]]:
        """The candidates of each index that may pass the filters. Nothing is trained."""
        if self.pool.startswith("classic"):
            slots = [[case] for case in classic_cases(int(self.pool.partition("-")[2] or 0))]
        elif self.pool.startswith("steady"):
            slots = steady_slots(self.pool, CANDIDATES)
        else:
            counts = [self.size or len(_kinds(self.pool, healthy)) for healthy in (False, True)]
            indices = (index for index in range(2 * max(counts)) if index // 2 < counts[index % 2])
            slots = [_candidates(self.pool, index) for index in self.indices or indices]
        if self.pool == "quick":
            slots = [cases[:2] for cases in slots if cases[0].job.steps < LONG]
        return [cases for cases in slots if any(map(self.admits, cases))]

    def confirm(self, candidates: list[Case]) -> Draw | None:
        """The first candidate whose reference learns, and whose fault, if it has one, does harm."""
        fixed = self.pool.startswith("classic")
        for case in candidates:
            reference = cached_train(case.reference)
            if not (fixed or self._has_learnt(case, reference)):
                continue
            unguarded = reference if case.healthy else cached_train(case.job)
            if fixed or case.healthy or score(unguarded, reference) < FAILED:
                return Draw(case, unguarded, reference) if self.admits(case) else None
        return None

    def _has_learnt(self, case: Case, reference: Run) -> bool:
        if self.pool.startswith("steady"):
            return has_gained(reference)
        return has_learnt(case.family, reference.final)


def _kinds(pool: str, healthy: bool) -> list[Kind]:
    return among(HEALTHY if healthy else FAILING, set_aside=pool.startswith("aside"))


def _candidates(pool: str, index: int) -> list[Case]:
    place, healthy = divmod(index, 2)
    kinds = _kinds(pool, bool(healthy))
    cycle, kind = place // len(kinds), kinds[place % len(kinds)]
    # Seeded by name and not by index, so that a new kind leaves the draws of the others alone.
    seed = f"{pool} {kind.name} {kind.families[0]} {cycle}"
    return [
        draw_case(index, kind, bool(healthy), f"{seed} {attempt}", cheap=pool == "quick")
        for attempt in range(CANDIDATES)
    ]


def draws(pool: str, size: int | None = None, **filters: Collection) -> Iterator[Draw]:
    """Yield a pool's confirmed draws, training whatever the cache lacks."""
    selection = Selection(pool, size, **filters)
    return filter(None, map(selection.confirm, selection.slots()))
