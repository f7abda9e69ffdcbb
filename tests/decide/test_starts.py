"""The first steps of a run, where only the size of the updates can tell a rate that is too high."""

import math
import random

import pytest

from autoguard import GuardConfig
from autoguard.decide import blame
from autoguard.decide.modes import make_policy
from autoguard.decide.state import Channel, PolicyState
from autoguard.predict.observation import Observation

SOUND_RATE, WARM_UP = 2e-3, 30


def run(peak, weights=0.02, steps=150, floor=3.0, proportional=False, fault=None):
    """Adam in outline: an update is a share of the rate, and the weights swell with the updates.

    At a rate that is far too high the loss stalls at `floor`. Returns the policy and decisions.
    """
    policy, draw, decisions = make_policy(GuardConfig()), random.Random(0), []
    saved = {policy.begin(0): (state := (weights, 0, False))}
    size = None
    for step in range(steps):
        scale, depth, wrecked = state
        loss = max(1 + 3.2 * math.exp(-depth / 20), floor * wrecked) + draw.gauss(0, 0.02)
        loss, norm = fault(loss, state) if fault else (loss, 1.0)
        rate = peak * min((step + 1) / WARM_UP, 1)
        seen = Observation(step, loss, norm, [rate], proportional=proportional, update_size=size)
        seen.origin = None if math.isfinite(norm) else "backward"
        plan, size = policy.decide(seen), None
        decisions += plan.decisions
        if plan.update:
            move = policy.channel.ceiling.rate * max(1 / (1 + depth / 4), 0.1)
            size = move / scale if scale else 0.0
            state = math.hypot(scale, 2 * move), depth + 1, wrecked or move > 3 * SOUND_RATE
        saved[plan.stash] = state
        saved[plan.snapshot] = state = state if plan.restore is None else saved[plan.restore]
        if plan.stop:
            break
    return policy, decisions


def heavy(decisions):
    return [d for d in decisions if d.action in ("rollback", "lower_lr", "stop")]


def test_a_sound_warm_up_is_left_alone():
    assert run(SOUND_RATE)[1] == []


def test_a_warm_up_that_swamps_the_weights_starts_again_though_the_loss_never_rose():
    policy, decisions = run(150 * SOUND_RATE)
    rollback, cut = heavy(decisions)
    assert (rollback.reason, rollback.evidence["to_step"]) == ("oversized_updates", 0)
    assert cut.lr_after < policy.channel.ceiling.rate < 3 * SOUND_RATE


@pytest.mark.parametrize("weights", [0.0, 1e-6])
def test_weights_that_begin_at_next_to_nothing_may_grow_by_any_factor(weights):
    def plateau(loss, _):
        return max(loss, 3.0 + loss / 100), 1.0

    assert heavy(run(SOUND_RATE, weights, fault=plateau)[1]) == []


@pytest.mark.parametrize(("factor", "action"), [(1e4, "lower_lr"), (1.0, "stop")])
def test_a_nan_gradient_is_blamed_on_the_rate_only_under_a_blown_up_loss(factor, action):
    def fault(loss, state):
        return (loss * factor, math.nan) if state[2] else (loss, 1.0)

    assert heavy(run(5e3 if factor > 1 else 0.2, fault=fault)[1])[-1].action == action


@pytest.mark.parametrize(("first_loss", "eased"), [(8.0, True), (4.0, False)])
def test_a_deep_cut_is_eased_only_once_the_loss_is_below_its_first(first_loss, eased):
    channel = Channel()
    channel.ceiling.follow([5e3])
    channel.ceiling.cut(5e-3)
    for loss in [first_loss] * 5 + [7 - step / 30 for step in range(60)]:
        channel.predictor.baseline.add(loss, 1.0, 5e-3, suspect=False)
    assert blame.cut_overshot(PolicyState([channel]), channel) is eased
