"""Can the loss judge, and is it damage?"""

from dataclasses import replace

import pytest

from autoguard.thresholds import PATIENCE
from tests.decide.runs import (
    Flat,
    actions,
    damage,
    during,
    far_move,
    first,
    scaled,
    simulate,
    two_losses,
)


def reasons(run):
    return [decision.reason for decision in run.decisions]


@pytest.mark.parametrize("at", [300, 20_000])
def test_damage_is_undone_as_soon_in_an_old_run_as_in_a_young_one(at):
    run = simulate(damage(at), steps=at + 400)
    assert at < first(run, "rollback").step <= at + PATIENCE + 8
    assert (run.weights.damage, run.rate_share) == (0, 1)
    assert reasons(run).count("loss_judges") == 1


def test_damage_that_heals_is_left_alone():
    assert "rollback" not in actions(simulate(damage(300, healing=0.03)))


def test_if_older_weights_do_as_badly_the_data_changed():
    run = simulate(scaled(300, 700, 3, 3))
    assert actions(run, "warn") == ["rebaseline"] and run.passes < 30


@pytest.mark.parametrize(
    ("slope", "setting", "undone"),
    [
        (0.02, None, False),
        (0.7, None, False),
        (0.02, True, True),
        (1.0, False, False),
        (None, None, True),
    ],
)
def test_a_loss_that_is_not_followed_proves_nothing(slope, setting, undone):
    def noisy(run, seen):
        run.stream.slope = slope and slope * (1 + 0.2 * (run.step % 3 - 1))

    run = simulate(noisy, damage(300), damage(500), config={"loss_judges": setting})
    assert ("rollback" in actions(run)) is undone
    assert reasons(run).count("loss_cannot_judge") == (setting is None and not undone)


def test_a_loss_that_is_a_constant_multiple_of_the_followed_one_can_judge():
    assert simulate(damage(300), slope=0.25).weights.damage == 0


def test_two_losses_in_turn_cannot_judge():
    run = simulate(two_losses, damage(300))
    assert "loss_cannot_judge" in reasons(run) and "rollback" not in actions(run)


def test_with_the_loss_alone_a_rise_needs_a_second_sign():
    assert "rollback" not in actions(simulate(damage(300), can_compare=False))
    assert simulate(damage(300), far_move(300), can_compare=False).weights.damage == 0


def test_a_norm_that_falls_while_the_loss_rises_is_one():
    def dead_units(run, seen):
        return replace(seen, grad_norm=0.05) if run.weights.damage else None

    assert simulate(damage(300), dead_units, can_compare=False).weights.damage == 0


def test_a_slope_that_is_read_in_an_explosion_does_not_disarm_the_guard():
    def steep_and_rugged(run, seen):
        run.stream.slope = 0.1 * (1 + run.step % 3)
        return replace(seen, grad_norm=seen.grad_norm * (1 + 30 * run.weights.damage))

    run = simulate(damage(300), steep_and_rugged)
    assert "loss_cannot_judge" not in reasons(run) and run.weights.damage == 0


def test_a_jump_of_the_rate_is_no_such_sign():
    class Stepped(Flat):
        def rate(self, step):
            return 1e-4 if step < 500 else 1e-3

    run = simulate(scaled(500, 600, 1.5), stream=Stepped, can_compare=False)
    assert "rollback" not in actions(run)


def test_a_comparison_that_fails_leaves_the_loss_alone():
    run = simulate(damage(300), far_move(300), until=300)
    run.losses = lambda keys: None
    assert run.run().weights.damage == 0


@pytest.mark.parametrize("offset", [-100.0, -4.0])
def test_negative_and_near_zero_losses_are_ordinary(offset):
    assert simulate(lambda _, seen: replace(seen, loss=seen.loss + offset)).decisions == []


def test_a_warm_restart_may_give_back_what_annealing_won():
    class Restart(Flat):
        def rate(self, step):
            return 1e-3 if step < 200 or step >= 400 else 1e-4

    assert simulate(damage(400, size=1.5), stream=Restart).weights.updates == 700


def test_a_weight_decay_that_the_user_raises_may_cost_loss():
    assert simulate(damage(300), during(300, 700, decay=0.5)).weights.updates == 700


def test_data_that_keeps_swinging_is_seldom_looked_at():
    run = simulate(steps=5000, difficulty=lambda step: 1 + step // 100 % 2)
    assert actions(run, "warn").count("rebaseline") < 8


def test_a_healthy_run_is_never_evaluated_again():
    assert simulate(steps=3000).passes == 0
