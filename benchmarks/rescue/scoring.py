"""How a run is judged."""

import math
from dataclasses import dataclass
from statistics import median

from benchmarks.rescue.cases import Case
from benchmarks.rescue.training import Run

RESCUED = 0.95  # the score that a failing run must reach
UNHARMED = 0.99  # the score that a healthy run must keep

FAILURE_RISE = 0.15  # share of the reference's gain
FAILURE_STREAK = 5  # steps
LEVEL_WINDOW = 20  # steps


@dataclass(frozen=True)
class Result:
    """One run, beside the two that it is measured against."""

    case: Case
    contender: str
    seed: int
    run: Run
    unguarded: Run
    reference: Run

    @property
    def gain(self) -> float:
        return self.reference.initial - self.reference.final

    @property
    def score(self) -> float:
        """The share of the reference's validation gain that was kept. It has no lower bound."""
        if not math.isfinite(self.run.final):
            return 0.0
        return (self.run.initial - self.run.final) / self.gain

    @property
    def floored_score(self) -> float:
        """For means and comparisons, where one huge finite loss must not count worse than NaN."""
        return max(self.score, 0.0)

    @property
    def passed(self) -> bool:
        if self.case.healthy:
            return self.score >= UNHARMED and not self.run.stopped
        return self.score >= RESCUED

    @property
    def identical(self) -> bool:
        return self.run.weights_hash == self.unguarded.weights_hash

    @property
    def failure_step(self) -> int | None:
        """When the unguarded run visibly fails.

        That is its first training loss that is not finite, or exceeds the best level so far by the
        reference's whole gain, or begins `FAILURE_STREAK` that exceed it by `FAILURE_RISE` of that
        gain. A level is the median of `LEVEL_WINDOW` steps, or of all steps while there are fewer.
        """
        losses = self.unguarded.curve.loss
        best = math.inf
        for step, loss in enumerate(losses):
            streak = losses[step : step + FAILURE_STREAK]
            limit = best + FAILURE_RISE * self.gain
            high = len(streak) == FAILURE_STREAK and not any(each <= limit for each in streak)
            if high or loss > best + self.gain or not math.isfinite(loss):
                return step
            best = min(best, median(losses[max(0, step + 1 - LEVEL_WINDOW) : step + 1]))
        return None
