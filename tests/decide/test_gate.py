"""What is not finite, or absurd."""

import math
from dataclasses import replace

import pytest

from tests.decide.runs import NAN, Flat, actions, damage, during, edit, first, scaled, simulate

both_ways = pytest.mark.parametrize("can_compare", [True, False])


def bad_batches(every, factor):
    def fault(run, seen):
        if run.step > 100 and run.step % every == 0:
            return replace(seen, loss=seen.loss * factor, grad_norm=seen.grad_norm * factor)

    return fault


@both_ways
@pytest.mark.parametrize(
    ("fault", "action"),
    [
        (during(200, 201, **NAN), "skip"),
        (scaled(200, 201, 1e5, 1e5), "skip"),
        (during(200, 201, loss=math.nan), "warn"),
    ],
)
def test_one_bad_batch_costs_one_step_at_most(fault, action, can_compare):
    run = simulate(fault, can_compare=can_compare)
    assert [(d.step, d.action) for d in run.decisions] == [(200, action)]


@both_ways
def test_a_burst_of_bad_batches_costs_no_more_than_their_own_steps(can_compare):
    run = simulate(during(200, 206, **NAN), can_compare=can_compare)
    assert run.weights.updates == 694 and run.rate_share == 1


@both_ways
def test_an_absurd_state_is_rolled_back_with_no_cut_at_a_rate_that_has_worked(can_compare):
    run = simulate(damage(300, size=1e3), can_compare=can_compare)
    assert first(run, "rollback").step <= 303
    assert (run.weights.damage, run.rate_share) == (0, 1)


def test_a_first_update_that_ruins_the_loss_is_no_change_of_data():
    def blow_up(run, seen):
        run.weights.damage += 4e7 * (run.step > 0 and run.rate > 5e-4)

    run = simulate(blow_up)
    assert first(run, "lower_lr").step < 5 and "rebaseline" not in actions(run)
    assert run.weights.damage == 0


def test_large_batches_that_keep_coming_are_a_part_of_the_data():
    run = simulate(bad_batches(10, 1e4))
    assert actions(run, "warn") == ["skip"] * 8 + ["rebaseline"]


def test_but_not_those_that_would_drown_all_the_others():
    assert simulate(bad_batches(3, 1e12)).stop.cause == "outlying_batches"


def test_overflows_are_the_scalers_until_no_step_is_usable():
    def overflowing(steps):
        return simulate(during(100, 100 + steps, grad_norm=math.inf, overflow=True))

    assert overflowing(20).decisions == []
    assert overflowing(100).stop.reason == "no_usable_steps"


def test_a_bug_gets_no_cut():
    run = simulate(during(100, 700, corrupt=True, origin="optimizer_update"))
    assert run.stop.reason == "fault_returns" and "lower_lr" not in actions(run)


def test_a_jump_of_the_rate_is_cut_back_to_the_last_one_that_worked():
    class Jump(Flat):
        def rate(self, step):
            return 1e-3 if step < 300 else 0.1

    run = simulate(damage(300, size=1e3), stream=Jump, until=400)
    assert actions(run, "tighten_clip", "loosen_clip", "warn") == ["rollback", "lower_lr"]
    assert run.rate == pytest.approx(1e-3)


def test_an_edit_with_an_absurd_result_is_a_fault():
    assert simulate(damage(299, size=1e3), edit(300)).weights.damage == 0


@pytest.mark.parametrize("edited", [True, False])
def test_weights_that_leap_are_a_fault_unless_the_user_has_loaded_them(edited):
    sizes = during(50, 51, weight_norm=1.0), during(100, 101, weight_norm=20.0)
    assert ("rollback" in actions(simulate(*sizes, edit(100 if edited else -1)))) is not edited


def test_an_easy_batch_after_an_announced_change_does_not_make_the_next_absurd():
    run = simulate(scaled(300, 301, 1e-4, 1e-4), until=300)
    run.carry_out(run.policy.expect_change(300, "pruning"))
    assert actions(run.run(until=310)) == ["rebaseline"]


def test_an_edit_before_an_unusable_step_stays():
    unusable = during(300, 301, grad_norm=math.inf, overflow=True)
    assert simulate(damage(299), edit(300), unusable).weights.damage == 3


@both_ways
def test_a_hard_source_is_not_taken_for_damage_when_its_turn_comes_again(can_compare):
    def forgets_it(run, seen):
        run.weights.damage = 400.0 * (500 <= run.step < 504)

    run = simulate(scaled(100, 104, 100, 100), forgets_it, can_compare=can_compare)
    assert all(d.step < 500 for d in run.decisions if d.action == "rollback")


def test_sensitivity_moves_the_thresholds():
    spike = scaled(200, 201, norm=10.0)
    assert actions(simulate(spike)) == []
    assert actions(simulate(spike, config={"sensitivity": 25}), "warn")[0] == "tighten_clip"
