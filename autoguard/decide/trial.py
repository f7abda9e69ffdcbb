"""Tells bad weights from new data: both raise the loss, but only one does so on trusted weights."""

import math
from dataclasses import dataclass, field
from enum import Enum

from autoguard.predict import stats
from autoguard.predict.findings import SLOW, Finding
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor

HOLD_STEPS, SLOW_HOLD_STEPS = 3, 8  # a small rise takes more batches to tell from noise


class Verdict(Enum):
    OPEN = "more batches are needed"
    BAD_BATCH = "this batch says nothing"
    BAD_STRETCH = "the data is unfit to train on, for now"
    NEW_DATA = "the data has changed"
    BAD_WEIGHTS = "the rollback was right"


@dataclass(slots=True)
class Trial:
    """A rollback on trial: updates are held while fresh batches meet the restored weights.

    Attributes:
        channel: Whose loss is judged.
        reason: Why the rollback was made.
        steps: The most batches that are tried.
        expected: The loss that the restored weights had.
        line: A held loss above this is as bad as before.
        wild: The batches were too wild to train on.
        cut_to: The rate to cut to if the weights were at fault.
        depth: The depth of the weights that were set aside.
        predictors: Their statistics.
        losses: The held losses so far.
    """

    channel: int
    reason: str
    steps: int
    expected: float
    line: float
    wild: bool
    cut_to: float | None = None
    depth: int = 0
    predictors: list[Predictor] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    @classmethod
    def open(
        cls, channel: int, finding: Finding, predictor: Predictor, expected: float | None
    ) -> "Trial":
        base, slow = predictor.baseline, finding in SLOW
        losses = [loss for loss in predictor.streak if loss is not None]
        live = base.recent.loss if slow else stats.median(losses) if losses else math.inf
        expected = base.best.loss if expected is None else expected
        # Halfway to the trouble, but a wild loss must not raise the bar to its own level.
        line = expected + max(min((live - base.best.loss) / 2, base.span), base.best.noise)
        if not slow and predictor.heat.since is None:
            line = min(line, live)  # old weights that do no better are no cure
        if slow and expected < live - base.best.noise:
            line = min(line, (expected + live) / 2)
        steps = SLOW_HOLD_STEPS if slow else HOLD_STEPS
        wild = finding in (Finding.WILD, Finding.NON_FINITE)
        return cls(channel, finding.value, steps, expected, line, wild)

    @property
    def held(self) -> float:
        return stats.median(self.losses) if self.losses else math.nan

    def hear(self, seen: Observation, wild_line: float) -> Verdict:
        if seen.channel != self.channel:
            return Verdict.OPEN
        if not (seen.is_finite or seen.overflow):
            return Verdict.BAD_STRETCH if self.wild else Verdict.BAD_BATCH
        self.losses.append(self.expected if seen.loss is None else seen.loss)
        if self.wild and self.losses[-1] > max(self.line, wild_line):
            return Verdict.BAD_STRETCH
        if len(self.losses) < self.steps:
            return Verdict.OPEN
        return Verdict.NEW_DATA if self.held > self.line else Verdict.BAD_WEIGHTS
