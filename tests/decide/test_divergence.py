"""A loss and a norm that rise by orders of magnitude, too slowly for any one step to be absurd."""

from dataclasses import replace

import pytest

from tests.decide.runs import actions, first, simulate


def weights_run_away(run, seen):
    if run.step >= 200 and run.policy.cut is None:
        run.weights.damage = 1.04 * run.weights.damage + 0.01


def targets_run_away(run, seen):
    growth = 1.02 ** max(run.step - 100, 0)
    return replace(seen, loss=seen.loss * growth, grad_norm=seen.grad_norm * growth)


@pytest.mark.parametrize("can_compare", [True, False])
def test_it_is_undone_even_where_the_loss_cannot_judge(can_compare):
    run = simulate(weights_run_away, config={"loss_judges": False}, can_compare=can_compare)
    assert first(run, "rollback").reason == "diverged" and run.rate_share < 1
    assert run.weights.damage < 10


def test_where_older_weights_do_as_badly_it_is_said_once_and_is_no_change_of_data():
    run = simulate(targets_run_away, steps=1000)
    (runaway,) = (d for d in run.decisions if d.reason == "runaway")
    assert all(d.step < runaway.step for d in run.decisions if d.reason == "data_changed")
    assert "rollback" not in actions(run)


def test_one_jump_to_far_larger_targets_is_data():
    def larger(run, seen):
        factor = 1.0 if run.step < 300 else 900.0 if run.step < 320 else 5000.0
        return replace(seen, loss=seen.loss * factor, grad_norm=seen.grad_norm * factor)

    run = simulate(larger)
    assert not {"runaway", "diverged"} & {decision.reason for decision in run.decisions}


def test_a_loss_that_rises_alone_is_no_divergence():
    def penalty_grows(run, seen):
        return replace(seen, loss=seen.loss * 1.02**run.step)

    run = simulate(penalty_grows)
    assert not {"runaway", "diverged"} & {decision.reason for decision in run.decisions}
