"""Simulated runs with faults. Their two weights are the updates that they had, and their damage."""

import math
from dataclasses import replace

from autoguard import GuardConfig
from benchmarks.streams import Simulation, Stream

NAN = {"loss": math.nan, "grad_norm": math.nan}


class Flat(Stream):
    def rate(self, step):
        return 1e-3


def simulate(*faults, steps=700, can_compare=True, config=None, stream=Flat, until=None, **shape):
    """A fault takes the run and what the guard sees, and may change either."""

    def distort(run, seen):
        for fault in faults:
            seen = fault(run, seen) or seen
        return seen

    settings = GuardConfig(**config or {})
    return Simulation(stream(steps, pace=5, **shape), can_compare, 0, settings, distort).run(until)


def during(start, end, **fields):
    return lambda run, seen: replace(seen, **fields) if start <= run.step < end else None


def scaled(start, end, loss=1.0, norm=1.0):
    def fault(run, seen):
        if start <= run.step < end:
            return replace(seen, loss=seen.loss * loss, grad_norm=seen.grad_norm * norm)

    return fault


def damage(*steps, size=3.0, healing=0.0):
    """It shows from the next step."""

    def fault(run, seen):
        if run.step in steps:
            run.weights.damage += size
            run.weights.healing = healing

    return fault


class Doubling(Stream):
    """From step 200 the rate doubles every 50 steps."""

    def rate(self, step):
        return 5e-3 * 2 ** max(0, (step - 200) / 50)


def hurt_above(rate):
    def fault(run, seen):
        run.weights.damage += 0.02 * (run.rate > rate)

    return fault


def two_losses(run, seen):
    """Two optimizers take turns, as in a GAN."""
    return replace(seen, optimizer=run.step % 2)


def too_fast(above):
    """At a rate above this one the weights move far, and nothing is learnt."""

    def fault(run, seen):
        if run.step and run.rate > above:
            run.weights.updates = 0
        return replace(seen, relative_updates=[100 * move for move in seen.relative_updates])

    return fault


def edit(step):
    """One that moves the loss."""

    def write(run, seen):
        if run.step == step:
            run.policy.note_edit()
            return replace(seen, loss=seen.loss + 1)

    return write


def far_move(step):
    """The block that has this step moves the weights by twice their size."""
    return lambda run, seen: (
        replace(seen, relative_updates=[2.0])
        if seen.relative_updates and 0 < run.step - step <= 16
        else None
    )


def actions(run, *ignored):
    return [decision.action for decision in run.decisions if decision.action not in ignored]


def first(run, action):
    return next(decision for decision in run.decisions if decision.action == action)
