"""Results, arranged for look-up by case and contender."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from benchmarks.rescue.cases import Case
from benchmarks.rescue.scoring import Result


class Grid:
    def __init__(self, results: Iterable[Result]) -> None:
        self.results = list(results)
        self.cases = list({result.case.name: result.case for result in self.results}.values())
        self.contenders = list(dict.fromkeys(result.contender for result in self.results))
        self.seeds = list(dict.fromkeys(result.seed for result in self.results))
        self.failing = [case for case in self.cases if not case.healthy]
        self.healthy = [case for case in self.cases if case.healthy]
        self._cells: dict[tuple[str, str], list[Result]] = defaultdict(list)
        for result in self.results:
            self._cells[result.case.name, result.contender].append(result)

    def select(self, cases: Iterable[Case], contender: str) -> list[Result]:
        return [result for case in cases for result in self._cells[case.name, contender]]

    def mean(self, case: Case, contender: str) -> float:
        return fmean(result.floored_score for result in self.select([case], contender))
