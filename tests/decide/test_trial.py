"""The trial, and what becomes of a cut."""

from dataclasses import replace

import pytest

from autoguard import GuardConfig
from autoguard.decide.policy import Policy
from benchmarks.streams import Simulation, slow_failure
from tests.decide.runs import (
    Doubling,
    Flat,
    actions,
    damage,
    during,
    edit,
    first,
    hurt_above,
    scaled,
    simulate,
    too_fast,
)

both_ways = pytest.mark.parametrize("can_compare", [True, False])


@both_ways
def test_far_moves_that_buy_nothing_get_a_trial_whose_cut_stays_if_it_wins(can_compare):
    run = simulate(too_fast(above=5e-4), can_compare=can_compare)
    assert first(run, "rollback").reason == "contest"
    assert run.rate == first(run, "lower_lr").lr_after and run.weights.updates > 500


@both_ways
def test_what_it_replaced_comes_back_if_it_does_not_and_it_is_not_repeated_at_once(can_compare):
    run = simulate(too_fast(above=0), can_compare=can_compare, steps=400)
    assert actions(run, "warn") == ["rollback", "lower_lr", "undo_rollback", "relax"]
    assert run.rate_share == 1


@pytest.mark.parametrize(("rise", "is_cut"), [(0.99, False), (1.5, True)])
def test_with_no_judge_far_moves_are_cut_only_if_the_loss_is_worse_than_untrained(rise, is_cut):
    faults = too_fast(above=5e-4), scaled(3, 100, loss=rise)
    run = simulate(*faults, config={"loss_judges": False}, steps=100)
    assert ("lower_lr" in actions(run)) is is_cut


def test_no_trial_starts_that_the_remaining_steps_cannot_repay():
    run = simulate(too_fast(above=5e-4), lambda run, seen: replace(seen, remaining=100), steps=100)
    assert "rollback" not in actions(run) and run.decisions[-1].reason == "too_late"


def test_a_trial_that_is_cut_short_is_lost():
    run = simulate(too_fast(above=0), until=80)
    assert run.policy.best_known_snapshot() is run.policy.history.pre_rollback_state is not None
    assert Policy(run.config, run.policy.export()).cut == run.policy.cut < 1
    assert Policy(run.config, run.policy.export(as_best_known=True)).cut is None
    run.carry_out(run.policy.finish(run.step, touched=False))
    assert actions(run)[-2:] == ["undo_rollback", "relax"]


def test_a_trial_goes_on_after_a_resume():
    run = simulate(too_fast(above=0), until=80, steps=250)
    rival, weights = run.policy.worth_carrying(), run.snapshots
    run.policy = Policy(run.config, run.policy.export())
    carried, live = run.policy.begin(80, (rival.step, rival.updates))
    run.snapshots = {carried: weights[rival.key], live: replace(run.weights)}
    assert actions(run.run(), "warn")[-2:] == ["undo_rollback", "relax"]


@pytest.mark.parametrize("bottom", [0.0, 1e-6])
def test_the_bottom_of_a_schedule_is_no_rate_to_go_back_to(bottom):
    class Restart(Flat):
        def rate(self, step):
            return 1e-3 if step < 400 else bottom if step < 700 else 2e-3

    run = simulate(during(705, 706, corrupt=True), stream=Restart, steps=720)
    assert first(run, "lower_lr") and run.rate > 5e-5


def test_an_edit_in_a_trial_stays():
    run = simulate(too_fast(above=0), damage(79, size=0.5), edit(80), steps=300)
    assert run.weights.damage == 0.5 and "undo_rollback" not in actions(run)


def test_a_cut_rises_again_after_a_calm():
    run = simulate(damage(300, 360, size=1e3), steps=3000)
    assert first(run, "lower_lr").step < first(run, "relax").step
    assert run.rate_share == 1


def test_a_climbing_rate_is_cut_and_the_run_goes_back_to_before_the_harm():
    run = simulate(hurt_above(0.02), stream=Doubling, until=500)
    assert run.weights.damage == 0 and 1e-3 < run.rate < 0.02


@pytest.mark.parametrize("stretch", [1, 10])
def test_a_slow_failure_goes_back_to_its_onset(stretch):
    run = Simulation(slow_failure(stretch)).run()
    assert first(run, "lower_lr").step == first(run, "rollback").step
    assert first(run, "rollback").evidence["to_step"] < 320 * stretch


def test_a_rollback_that_cannot_reach_the_onset_says_so():
    run = Simulation(slow_failure(10), config=GuardConfig(max_rollback_steps=40)).run()
    assert any("max_rollback_steps" in decision.message for decision in run.decisions)


def test_a_finite_run_is_not_stopped_for_want_of_a_remedy():
    run = simulate(damage(300), config={"max_rollbacks": 0})
    assert run.stop is None and run.decisions[-1].reason == "stood_down"


def test_but_a_non_finite_one_is():
    run = simulate(during(300, 301, corrupt=True), config={"max_rollbacks": 0})
    assert run.stop.reason == "rollback_budget"


@pytest.mark.parametrize("fault", [damage(300), too_fast(above=0)])
def test_with_one_slot_nothing_better_is_given_up(fault):
    run = simulate(fault, until=1)
    run.policy.history.slots = 1
    assert run.run().weights.damage == 0
    assert "contest" not in [decision.reason for decision in run.decisions]


def dies(above, learns=False):
    """At a rate above this one the weights stop moving after their first block."""

    def fault(run, seen):
        if run.rate > above:
            if not learns:
                run.weights.updates = -1  # this step's update makes it none
            if run.policy.run.budgets.updates > 16:
                return replace(
                    seen, relative_updates=[move / 100 for move in seen.relative_updates]
                )

    return fault


def test_a_run_that_dies_with_nothing_learnt_begins_again_at_a_far_lower_rate():
    run = simulate(dies(2e-4))
    assert actions(run, "warn")[:2] == ["rollback", "lower_lr"]
    rollback, cut = first(run, "rollback"), first(run, "lower_lr")
    assert (rollback.reason, rollback.evidence["to_step"]) == ("collapse", 0)
    assert cut.lr_after == pytest.approx(9e-5)


def test_so_does_one_that_dies_with_much_loss_left_but_only_as_a_trial():
    run = simulate(dies(2e-4, learns=True), until=70)
    assert first(run, "rollback").reason == "collapse"
    assert run.policy.best_known_snapshot() is run.policy.history.pre_rollback_state is not None


def test_weights_that_come_to_rest_with_little_loss_left_are_left_alone():
    nearly_solved = scaled(8, 700, loss=0.1)
    assert not actions(simulate(dies(2e-4, learns=True), nearly_solved), "warn")


def test_a_move_that_went_unmeasured_is_no_collapse():
    def flat(run, seen):
        run.weights.updates = -1
        return (
            replace(seen, relative_updates=[0.0])
            if seen.relative_updates and 40 < run.step < 80
            else None
        )

    assert "rollback" not in actions(simulate(flat, steps=120))
