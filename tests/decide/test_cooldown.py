"""Whether an early cut was deep enough."""

from dataclasses import replace

import pytest

from autoguard.decide.policy import Policy
from tests.decide.runs import actions, damage, first, scaled, simulate, too_fast

both_ways = pytest.mark.parametrize("can_compare", [True, False])
CUT_EARLY = too_fast(above=5e-4)


def cuts(run):
    return [decision for decision in run.decisions if decision.action == "lower_lr"]


def lasting_harm_above(rate):
    def fault(run, seen):
        run.weights.damage += 0.005 * (run.rate > rate)

    return fault


def learns_nothing_below(rate):
    def fault(run, seen):
        if run.rate < rate:
            run.weights.updates = 0

    return fault


@pytest.fixture(scope="module")
def first_cut():
    return cuts(simulate(CUT_EARLY, steps=100))[0].lr_after


@both_ways
def test_a_deeper_cut_stays_if_it_does_better(first_cut, can_compare):
    run = simulate(CUT_EARLY, lasting_harm_above(first_cut / 2), can_compare=can_compare, steps=400)
    assert cuts(run)[1].reason == "deeper_cut" and "undo_rollback" not in actions(run)
    assert run.weights.damage == 0 and run.rate < first_cut / 2


@both_ways
def test_otherwise_the_weights_and_the_first_cut_come_back(first_cut, can_compare):
    run = simulate(CUT_EARLY, can_compare=can_compare, steps=330)
    assert first(run, "undo_rollback").reason == "deep_enough"
    assert run.rate == pytest.approx(first_cut) and run.weights.updates > 128


@both_ways
def test_one_that_is_far_too_slow_is_given_up_soon_and_the_cap_rises(first_cut, can_compare):
    slow = learns_nothing_below(first_cut / 2)
    run = simulate(CUT_EARLY, slow, can_compare=can_compare, steps=250)
    assert first(run, "undo_rollback").step - cuts(run)[1].step < 40
    assert run.rate == pytest.approx(2 * first_cut)


def test_a_loss_that_has_risen_since_the_cut_is_no_judge_of_a_deeper_one():
    assert len(cuts(simulate(CUT_EARLY, scaled(110, 700, 3, 3)))) == 1


def test_a_cut_that_is_lifted_in_that_trial_stays_lifted():
    run = simulate(CUT_EARLY, until=172, steps=300)
    assert run.policy.phases.trial.is_deeper_cut
    run.carry_out(run.policy.lift_cut(172))
    assert run.policy.phases.trial.lr_cap.cap is None


def resumed(run, **settings):
    carried, weights = run.policy.worth_carrying(), run.snapshots
    run.policy = Policy(run.config.model_copy(update=settings), run.policy.export())
    *older, live = run.policy.begin(run.step, carried and (carried.step, carried.updates))
    run.snapshots = dict.fromkeys(older, carried and weights[carried.key]) | {
        live: replace(run.weights)
    }
    return run.run()


def test_a_resume_ends_that_trial_and_brings_the_first_cut_back(first_cut):
    run = resumed(simulate(CUT_EARLY, can_compare=False, until=172, steps=300))
    assert first(run, "undo_rollback").step == 172 and run.rate == pytest.approx(first_cut)


def test_a_resume_in_stop_mode_tries_no_deeper_cut():
    damaged = simulate(damage(3, size=4e7), until=40, steps=300)
    assert damaged.policy.phases.cooldown.is_guess
    assert len(cuts(resumed(damaged, mode="stop"))) == 1
