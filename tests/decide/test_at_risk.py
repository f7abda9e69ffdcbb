"""The tightened clip."""

import json
from dataclasses import replace

import pytest

from autoguard.decide.policy import Policy
from autoguard.thresholds import CLIP_HOLD
from tests.decide.runs import actions, damage, during, edit, first, scaled, simulate, two_losses

both_ways = pytest.mark.parametrize("can_compare", [True, False])
SPIKE = scaled(200, 201, norm=50.0)


def sgd(rate):
    return during(0, 10**6, sgd_rate=rate)


def limits_of(*faults, **options):
    """The run, and the limit that was in force after each step."""
    limits = []

    def note(run, seen):
        limits.append(run.policy.phases.clip_limit(0))

    return simulate(note, *faults, **options), limits[1:]


def steps_of(run, action):
    return [decision.step for decision in run.decisions if decision.action == action]


@both_ways
def test_a_spike_is_clipped_on_its_own_step_and_the_clip_is_let_go_after_calm(can_compare):
    run = simulate(SPIKE, can_compare=can_compare)
    tightened, loosened = run.decisions
    assert (tightened.step, tightened.action) == (200, "tighten_clip")
    assert tightened.evidence["risk"] >= 0.5 and tightened.evidence["norm_jump"] > 16
    assert tightened.clip_before is None and tightened.clip_after < tightened.evidence["grad_norm"]
    assert 0 < loosened.step - 200 - CLIP_HOLD < 16
    assert (loosened.clip_before, loosened.clip_after) == (tightened.clip_after, None)
    assert run.weights.updates == 700


def test_the_first_steps_are_guarded_too():
    assert steps_of(simulate(scaled(3, 4, norm=50.0), steps=10), "tighten_clip") == [3]


def test_a_smaller_spike_counts_if_the_loss_has_begun_to_swing():
    def swings(run, seen):
        if 196 < run.step <= 200:
            return replace(seen, loss=seen.loss + 0.5 * (run.step % 2))

    small = scaled(200, 201, norm=14.0)
    assert steps_of(simulate(small, steps=210), "tighten_clip") == []
    assert steps_of(simulate(small, swings, steps=210), "tighten_clip") == [200]


def test_the_limit_does_not_follow_an_explosion():
    def explodes(run, seen):
        if run.step >= 200:
            growth = 50 * 1.1 ** (run.step - 200)
            return replace(
                seen, grad_norm=seen.grad_norm * growth, loss=seen.loss + run.step / 2000
            )

    _, limits = limits_of(explodes, steps=500)
    assert len(set(limits[200:])) == 1 and limits[200] is not None


def test_nor_is_it_let_go_once_the_explosion_has_levelled_off():
    _, limits = limits_of(scaled(200, 900, loss=5, norm=1e6), can_compare=False, steps=900)
    assert len(set(limits[200:])) == 1 and limits[200] is not None


def test_but_a_norm_that_began_at_next_to_nothing_may_grow_by_any_factor():
    _, limits = limits_of(scaled(0, 5, norm=1e-6), steps=100)
    assert limits[5] is not None and limits[-1] is None


def test_a_clip_that_was_let_go_too_soon_is_held_twice_as_long():
    run = simulate(SPIKE, scaled(500, 501, norm=50.0), steps=1100)
    first_time, second_time = steps_of(run, "loosen_clip")
    assert first_time < 500 and second_time - 500 > 2 * CLIP_HOLD


def test_spikes_that_keep_coming_keep_the_one_clip():
    spikes = (scaled(step, step + 1, norm=50.0) for step in range(200, 1500, 150))
    assert actions(simulate(*spikes, steps=1500)) == ["tighten_clip"]


@both_ways
def test_new_data_gets_its_larger_norm(can_compare):
    run = simulate(scaled(300, 700, 3, 30), can_compare=can_compare)
    assert actions(run, "warn") == ["tighten_clip", "rebaseline", "loosen_clip"]
    assert first(run, "loosen_clip").step < 400


def test_so_does_a_run_whose_norm_grows_as_it_learns():
    run = simulate(scaled(300, 700, norm=50.0))
    assert first(run, "loosen_clip").reason == "new_level" and run.decisions[-1].step < 360


def test_under_sgd_an_overshoot_gets_a_far_tighter_limit_which_is_eased_by_doubling():
    mild = first(simulate(SPIKE, sgd(1e-3), steps=210), "tighten_clip").clip_after
    run = simulate(SPIKE, sgd(100.0), steps=2500)
    limits = [d.clip_after for d in run.decisions if d.action.endswith("clip")]
    assert limits[0] < mild / 5
    assert limits[1] == 2 * limits[0] and limits[-1] is None


def test_an_easing_under_which_the_loss_rises_is_taken_back():
    run = simulate(SPIKE, sgd(100.0), scaled(740, 800, loss=1.04), steps=800)
    tight, eased, again = (d for d in run.decisions if d.action.endswith("clip"))
    assert again.reason == "eased_too_soon"
    assert again.clip_after == tight.clip_after < eased.clip_after


def test_a_limit_above_the_users_own_is_no_decision():
    run = simulate(SPIKE, until=1)
    run.gradient_norm = lambda: 0.1
    assert run.run().decisions == []


@pytest.mark.parametrize("config", [{"clip_at_risk": None}, {"mode": "stop"}], ids=str)
def test_with_the_response_off_a_spike_is_only_warned_of(config):
    (decision,) = simulate(SPIKE, config=config).decisions
    assert (decision.step, decision.action, decision.reason) == (200, "warn", "gradient_spike")


def test_the_setting_moves_the_threshold():
    assert steps_of(simulate(SPIKE, config={"clip_at_risk": 0.99}), "tighten_clip") == []
    eager = simulate(scaled(200, 201, norm=10.0), config={"clip_at_risk": 0.2})
    assert steps_of(eager, "tighten_clip") == [200]


def test_each_objective_has_its_own_limit():
    run = simulate(two_losses, scaled(201, 202, norm=50.0), steps=210)
    assert run.policy.phases.clip_limit(0) is None and run.policy.phases.clip_limit(1)


def test_damage_after_a_spike_gets_a_tighter_clip_first_and_a_cut_if_it_returns():
    run = simulate(scaled(300, 301, norm=50.0), damage(300, 420), steps=600)
    done = [d for d in run.decisions if d.action != "warn"]
    assert [d.action for d in done[:5]] == [
        *("tighten_clip", "rollback", "tighten_clip"),
        *("rollback", "lower_lr"),
    ]
    assert done[2].clip_after <= done[0].clip_after / 2


@pytest.mark.parametrize("rate", [0.0, 100.0])
def test_a_resume_keeps_the_clip_and_its_hold(rate):
    faults = SPIKE, sgd(rate)
    broken = simulate(*faults, until=202, steps=800)
    broken.policy = Policy(broken.config, json.loads(json.dumps(broken.policy.export())))
    broken.snapshots = {broken.policy.begin(202)[0]: replace(broken.weights)}
    assert broken.run().decisions == simulate(*faults, steps=800).decisions


def test_a_resume_with_the_response_off_lets_go():
    run = simulate(SPIKE, until=210)
    off = run.config.model_copy(update={"clip_at_risk": None})
    assert Policy(off, run.policy.export()).phases.clip_limit(0) is None


def test_a_second_objective_with_a_smaller_norm_is_clipped_too():
    def smaller(run, seen):
        return replace(seen, grad_norm=seen.grad_norm * 0.01) if seen.optimizer else None

    run = simulate(two_losses, smaller, scaled(301, 302, norm=100.0), steps=320)
    assert actions(run, "warn") == ["tighten_clip"]


def test_an_edit_lets_go_of_every_objectives_clip():
    run = simulate(two_losses, scaled(300, 302, norm=100.0), edit(320), steps=330)
    assert actions(run, "warn", "rebaseline") == ["tighten_clip"] * 2 + ["loosen_clip"] * 2


def test_new_data_gets_its_norm_however_large():
    run = simulate(scaled(300, 700, 500, 50_000), steps=400)
    assert first(run, "tighten_clip") and run.policy.phases.clip_limit(0) is None


def test_the_lowest_threshold_still_lets_go():
    run = simulate(SPIKE, config={"clip_at_risk": 0.1}, steps=3000)
    assert first(run, "loosen_clip").reason == "calm"
