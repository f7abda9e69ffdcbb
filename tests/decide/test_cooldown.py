"""Whether an early cut was deep enough."""

import pytest

from tests.decide.runs import actions, first, scaled, simulate, too_fast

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
