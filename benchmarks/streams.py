"""Long runs as floats alone, with no model: `python -m benchmarks.streams`.

A simulated run has two weights: the updates that it has had, and its damage. Snapshots hold both,
so rollbacks and comparisons work as they do on a real model.
"""

import argparse
import math
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from autoguard import Decision, GuardConfig
from autoguard.decide.context import LIVE
from autoguard.decide.plan import Plan
from autoguard.decide.policy import Policy
from autoguard.predict.observation import Observation

STEPS = 200_000
PEAK_RATE = 3e-4
MOVE_PER_RATE = 20.0  # in a block, as for a large model under Adam


@dataclass
class Weights:
    updates: int = 0
    damage: float = 0.0  # added to the loss
    healing: float = 0.0  # the share of the damage that each update mends


@dataclass
class Stream:
    """A language model's curve.

    Attributes:
        difficulty: What the data of a step multiplies the loss and the norm by.
        event: May change the weights before a step.
        slope: What a measurement of the loss's slope gives.
        pace: The updates in which the loss falls by a quarter.
    """

    steps: int = STEPS
    difficulty: Callable[[int], float] = lambda step: 1.0
    event: Callable[["Simulation"], None] = lambda run: None
    noise: float = 0.012
    pace: float = 60.0
    slope: float | None = 1.0

    def loss(self, weights: Weights) -> float:
        return 2 + 8.5 / (1 + weights.updates / self.pace) ** 0.45 + weights.damage

    def norm(self, weights: Weights) -> float:
        return (0.3 + 3 / (1 + weights.updates / self.pace)) * (1 + 3 * weights.damage)

    def rate(self, step: int) -> float:
        decay = 0.55 + 0.45 * math.cos(math.pi * step / self.steps)
        return PEAK_RATE * min((step + 1) / (self.steps / 100), decay)


@dataclass
class Simulation:
    """One stream under the policy. `distort` may replace what the guard sees of a step."""

    stream: Stream
    can_compare: bool = True
    seed: int = 0
    config: GuardConfig = field(default_factory=GuardConfig)
    distort: Callable[["Simulation", Observation], Observation] = lambda run, seen: seen

    def __post_init__(self) -> None:
        self.policy, self.weights = Policy(self.config), Weights()
        self.random = random.Random(self.seed)
        self.snapshots = {self.policy.begin(0)[0]: Weights()}
        self.decisions: list[Decision] = []
        self.step = self.passes = 0
        self.stop = None

    def run(self, until: int | None = None) -> "Simulation":
        while self.step < (until or self.stream.steps) and self.stop is None:
            self.stream.event(self)
            self.carry_out(self._decide())
            self.step += 1
        return self

    def carry_out(self, plan: Plan) -> None:
        self.decisions += plan.decisions
        self.stop, weights = plan.stop, self.weights
        if plan.stash is not None:
            self.snapshots[plan.stash] = replace(weights)
        if plan.restore is not None:
            self.weights = weights = replace(self.snapshots[plan.restore])
        if plan.base is not None:
            self.snapshots[plan.base] = replace(weights)
        if plan.update:
            weights.updates += 1
            weights.damage *= 1 - weights.healing
        if plan.snapshot is not None:
            self.snapshots = {key: self.snapshots.get(key) for key in self.policy.history.keys()}  # noqa: SIM118
            self.snapshots[plan.snapshot] = replace(weights)

    @property
    def lost_share(self) -> float:
        return 1 - self.weights.updates / self.step

    @property
    def rate_share(self) -> float:
        return self.rate / self.stream.rate(self.step - 1)

    @property
    def rate(self) -> float:
        return self.policy.run.lr_cap.rate

    def _decide(self) -> Plan:
        stream, step = self.stream, self.step
        hardness = stream.difficulty(step)
        batch = hardness * self.random.lognormvariate(0, stream.noise)
        loss = batch * stream.loss(self.weights)
        norm = hardness * stream.norm(self.weights) * self.random.lognormvariate(0, 0.15)
        seen = Observation(step, loss, norm, [stream.rate(step)], has_scheduler=True)
        seen.can_compare = self.can_compare
        if self.policy.relative_updates_due:
            seen.relative_updates = [MOVE_PER_RATE * self.rate]
        seen = self.distort(self, seen)
        self._batch = batch if seen.loss is None else seen.loss / stream.loss(self.weights)
        self._norm = seen.grad_norm or 0.0
        return self.policy.decide(seen, self)

    # What the policy may ask of the step's batch.

    def losses(self, keys: Sequence[int]) -> dict[int, float]:
        self.passes += len(keys)
        states = {**self.snapshots, LIVE: self.weights}
        return {key: self._batch * self.stream.loss(states[key]) for key in keys}

    def gradient_norm(self) -> float:
        return self._norm

    def slope(self, change: float) -> float | None:
        self.passes += 3
        return self.stream.slope


def spikes(every: int) -> Callable[[Simulation], None]:
    """They live in the weights, and fade in 5 to 200 updates."""

    def event(run: Simulation) -> None:
        if run.step > 3000 and run.random.random() < 1 / every:
            run.weights.damage += run.random.uniform(0.3, 4)
            run.weights.healing = 4 / math.exp(run.random.uniform(math.log(5), math.log(200)))

    return event


def sources(block: int) -> Callable[[int], float]:
    levels = [random.Random(index).lognormvariate(0, 0.35) for index in range(97)]
    return lambda step: levels[step // block % len(levels)]


def slow_failure(stretch: int) -> Stream:
    """From five eighths of the run, each update at the full rate does a little damage."""

    def event(run: Simulation) -> None:
        if run.step > 300 * stretch and run.policy.cut is None:
            run.weights.damage += 0.016 / stretch

    return Stream(480 * stretch, event=event, pace=2.0 * stretch)


HEALTHY = {
    "steady": Stream(),
    "noisy batches": Stream(noise=0.6),
    "rare spikes": Stream(event=spikes(5000)),
    "frequent spikes": Stream(event=spikes(1000)),
    "sorted epochs": Stream(difficulty=lambda step: 0.2 + 3 * (step % 2000 / 2000) ** 2),
    "sorted blocks": Stream(difficulty=lambda step: 2 - step % 50 / 35),
    "staged curriculum": Stream(difficulty=lambda step: 1 + step // 10_000 * 0.7),
    "smooth curriculum": Stream(difficulty=lambda step: 1 + step / 20_000),
    "cyclic loss weight": Stream(difficulty=lambda step: 1 + 4 * min(1, step % 10_000 / 5000)),
    "sources of 300 steps": Stream(difficulty=sources(300)),
    "sources of 3,000 steps": Stream(difficulty=sources(3000)),
}
STRETCHES = (1, 10, 50, 200)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    for can_compare in (True, False):
        print("With comparisons" if can_compare else "With the loss alone")
        for name, stream in HEALTHY.items():
            run = Simulation(stream, can_compare, seed).run()
            print(
                f"  {name:24} {'STOPPED' if run.stop else 'finished'}, "
                f"{run.lost_share:.3%} of steps lost, {run.rate_share:.2f} of the rate, "
                f"{run.passes / run.step:.2%} more passes, "
                f"{dict(Counter(decision.action for decision in run.decisions))}"
            )
        for stretch in STRETCHES:
            run = Simulation(slow_failure(stretch), can_compare, seed).run()
            heavy = [d for d in run.decisions if d.action in ("rollback", "lower_lr")]
            done = ", ".join(f"{d.action} at {d.step}" for d in heavy)
            print(
                f"  slow failure x{stretch:<10} onset {300 * stretch}, {done or 'no remedy'}; "
                f"damage left {run.weights.damage:.2f} of 2.88"
            )


if __name__ == "__main__":
    main()
