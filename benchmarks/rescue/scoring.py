"""A case, and how a run of it is judged."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from benchmarks.rescue.training import Run
from benchmarks.rescue.workloads.job import Job

RESCUED = 0.95  # the score that a failing run must reach
UNHARMED = 0.99  # the score that a healthy run must keep
FAILED = 0.9  # the score under which an unguarded run confirms a fault
SEED_NOISE = 0.05  # of the score; a run that is behind by less does not count as worse
HIGH_RISK = 0.5

FAILURE_RISE = 0.15  # share of the reference's gain
FAILURE_STREAK = 5  # steps
LEVEL_WINDOW = 20  # steps


@dataclass(frozen=True)
class Case:
    """A job to guard, and the job whose unguarded run scores 1.

    Attributes:
        index: Its place in its pool.
        data_changes: The data or the objective changes on the way, or some batches differ in kind
            from the rest, so even in a healthy run a guard has cause to look twice.
        gradual: The failure builds up, so a guard could see it coming.
    """

    index: int
    kind: str
    job: Job
    reference: Job
    data_changes: bool = False
    gradual: bool = False

    @property
    def healthy(self) -> bool:
        return self.job == self.reference

    @property
    def family(self) -> str:
        return self.job.family.name

    @property
    def sound_rate(self) -> float:
        return self.reference.lr

    @property
    def peak_rate(self) -> float:
        return self.job.lr * max(map(self.job.rate_factor, range(self.job.steps)))

    def __str__(self) -> str:
        job = self.job
        clip = f" clip {job.clip:g}" if job.clip else ""
        return f"#{self.index} {self.kind} {self.family}/{job.optimizer} {job.steps} steps{clip}"


def score(run: Run, reference: Run) -> float:
    """The share of the reference's validation gain that was kept. It has no lower bound."""
    if not math.isfinite(run.final):
        return 0.0
    return (run.initial - run.final) / (reference.initial - reference.final)


@dataclass(frozen=True)
class Draw:
    """A case with the two unguarded runs that a guard is measured against."""

    case: Case
    unguarded: Run
    reference: Run

    @property
    def gain(self) -> float:
        return self.reference.initial - self.reference.final

    @cached_property
    def failure_step(self) -> int | None:
        """When the unguarded run visibly fails, if it does. A healthy run never does.

        Where the loss is noisy or rises as the run learns (TD, policy gradient), the reference
        seems to fail too. There the run must also have risen beyond its reference.
        """
        if self.case.healthy:
            return None
        losses, sound = self.unguarded.curve.loss, self.reference.curve.loss
        onset = self.case.job.event.at
        first = first_failure(losses, self.gain, onset)
        if first is None or first_failure(sound, self.gain, onset) is None:
            return first
        excess = [loss - other for loss, other in zip(losses, sound, strict=True)]
        return first_failure(excess, self.gain, first)


def first_failure(losses: list[float], gain: float, onset: int) -> int | None:
    """The first step from `onset` on at which a training loss looks like failure.

    Such a loss is not finite, or exceeds the best level so far by the reference's whole gain, or
    begins `FAILURE_STREAK` that exceed it by `FAILURE_RISE` of that gain. A level is the median of
    `LEVEL_WINDOW` steps, or of all steps while there are fewer.
    """
    best = math.inf
    for step, loss in enumerate(losses):
        streak = losses[step : step + FAILURE_STREAK]
        limit = best + FAILURE_RISE * gain
        high = len(streak) == FAILURE_STREAK and not any(each <= limit for each in streak)
        if step >= onset and (high or loss > best + gain or not math.isfinite(loss)):
            return step
        best = min(best, median(losses[max(0, step + 1 - LEVEL_WINDOW) : step + 1]))
    return None


@dataclass(frozen=True)
class Result:
    """One contender's run of a draw."""

    draw: Draw
    contender: str
    run: Run

    @property
    def case(self) -> Case:
        return self.draw.case

    @property
    def score(self) -> float:
        return score(self.run, self.draw.reference)

    @property
    def passed(self) -> bool:
        if self.case.healthy:
            return self.score >= UNHARMED and not self.run.stopped
        return self.score >= RESCUED

    @property
    def is_worse(self) -> bool:
        """Than with no guard."""
        return max(self.score, 0.0) < score(self.draw.unguarded, self.draw.reference) - SEED_NOISE

    @property
    def true_statuses(self) -> set[str]:
        """What `--check` may say of it. Between a failure and a rescue, either is true."""
        if self.run.stopped:
            return {"stopped"}
        well = {"clean"} if self.identical else {"rescued"}
        if self.score >= RESCUED:
            return well
        return {"troubled"} | (well if self.score >= FAILED else set())

    @property
    def identical(self) -> bool:
        return self.run.weights_hash == self.draw.unguarded.weights_hash

    @property
    def lead(self) -> int | None:
        """Steps from the first high risk after the fault began to the unguarded run's failure."""
        risks, failure = self.run.curve.risk, self.draw.failure_step
        steps = range(self.case.job.event.at, len(risks))
        first = next((step for step in steps if risks[step] >= HIGH_RISK), None)
        return None if first is None or failure is None else failure - first
