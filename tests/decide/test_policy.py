"""What holds across the rungs: long runs, modes, saves, and any storm of faults."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoguard.decide.policy import Policy
from autoguard.thresholds import SLOTS
from benchmarks.streams import HEALTHY, Simulation, Stream, slow_failure
from tests.decide.runs import (
    NAN,
    Doubling,
    Flat,
    actions,
    collapse,
    damage,
    during,
    first,
    hurt_above,
    scaled,
    simulate,
    two_losses,
)

both_ways = pytest.mark.parametrize("can_compare", [True, False])


@both_ways
@pytest.mark.parametrize("name", ["frequent spikes", "sorted epochs", "sources of 300 steps"])
def test_a_healthy_stream_keeps_its_steps_and_its_rate(name, can_compare):
    run = Simulation(replace(HEALTHY[name], steps=7000), can_compare).run()
    assert run.stop is None and run.rate_share == 1
    assert run.lost_share <= (0 if can_compare else 0.01)


@both_ways
@pytest.mark.parametrize("stretch", [1, 20])
def test_a_slow_failure_goes_back_to_its_onset(stretch, can_compare):
    run = Simulation(slow_failure(stretch), can_compare).run()
    assert first(run, "lower_lr").step == first(run, "rollback").step
    assert run.weights.damage < 0.15


@both_ways
def test_a_climbing_rate_is_warned_of_and_cut_before_it_has_done_much_harm(can_compare):
    run = simulate(hurt_above(0.02), stream=Doubling, can_compare=can_compare)
    assert 200 < first(run, "warn").step < 290
    assert run.weights.damage == 0 and run.lost_share < 0.2
    assert 2.5e-3 < run.policy.rate < 0.02


def test_a_rate_that_doubles_in_steps_is_one_climb():
    class InSteps(Doubling):
        def rate(self, step):
            return super().rate(step // 50 * 50)

    run = simulate(hurt_above(0.02), stream=InSteps)
    assert actions(run, "clip")[:4] == ["warn", "tighten_clip", "rollback", "lower_lr"]
    assert run.weights.damage == 0 and run.policy.rate < 0.02


def test_the_risk_that_led_to_a_rollback_can_still_be_read():
    def until(step):
        return simulate(hurt_above(0.02), stream=Doubling, until=step)

    rollback = first(until(None), "rollback")
    assert until(rollback.step + 1).policy.risk == rollback.evidence["risk"] > 0.9


def test_a_rate_that_climbs_and_does_no_harm_is_only_warned_of():
    class SecondWarmUp(Doubling):
        def rate(self, step):
            return super().rate(min(step, 330))

    run = simulate(stream=SecondWarmUp)
    assert "warn" in actions(run) and (run.rate_share, run.lost_share) == (1, 0)


def test_where_the_losses_say_nothing_a_runaway_rate_is_still_cut():
    run = simulate(two_losses, stream=Doubling)
    assert run.policy.run.adversarial
    assert all(each.ceiling.rate < 0.02 for each in run.policy.run.optimizers)


def test_a_gans_warm_up_by_epochs_is_left_alone():
    class ByEpochs(Stream):
        def rate(self, step):
            return 1e-6 + 4e-3 * min(step // 120, 5)

    assert "lower_lr" not in actions(simulate(two_losses, stream=ByEpochs, steps=1000))


def test_a_gans_growing_norm_is_left_alone():
    def growing(run, seen):
        return replace(seen, loss=1.0 + run.step % 2, grad_norm=1 + run.step / 50)

    assert actions(simulate(two_losses, growing, steps=2000)) == []


@pytest.mark.parametrize("norm", [0.3, 8.0])
def test_a_fine_tune_whose_updates_die_at_chance_gets_a_contest(norm):
    def at_chance(run, seen):
        size = seen.update_size and 0.02 * 0.9**run.step
        loss, grad_norm = 1.39 + run.random.gauss(0, 0.1), norm if run.step > 5 else 1.0
        return replace(seen, loss=loss, grad_norm=grad_norm, update_size=size)

    assert first(simulate(at_chance, steps=90), "rollback").reason == "contest"


def test_a_deep_cut_reaches_every_optimizer_whose_updates_are_too_large():
    class Mistyped(Stream):
        def rate(self, step):
            return 50.0

    def blow_up(run, seen):
        run.weights.damage += 1e4 * (run.step > 7 and run.policy.rate > 1)

    run = simulate(two_losses, blow_up, stream=Mistyped, steps=20)
    assert actions(run).count("lower_lr") == 1
    assert all(each.ceiling.rate < 1 for each in run.policy.run.optimizers)


def test_a_rollback_that_cannot_reach_the_onset_says_so():
    run = Simulation(
        slow_failure(20),
        config=simulate(steps=1).config.model_copy(update={"max_rollback_steps": 300}),
    )
    assert "max_rollback_steps" in first(run.run(), "rollback").message


@pytest.mark.parametrize("offset", [-100.0, -4.0])
def test_negative_and_near_zero_losses_are_ordinary(offset):
    assert simulate(lambda _, seen: replace(seen, loss=seen.loss + offset)).decisions == []


def test_a_warm_restart_may_give_back_what_annealing_won():
    class Restart(Flat):
        def rate(self, step):
            return 1e-3 if step < 200 or step >= 400 else 1e-4

    assert simulate(damage(400, size=1.5), stream=Restart).weights.updates == 700


def test_a_jump_of_the_rate_is_cut_back_to_the_last_one_that_worked():
    class Jump(Flat):
        def rate(self, step):
            return 1e-3 if step < 300 else 0.1

    run = simulate(damage(300, size=1e3), stream=Jump)
    assert actions(run, "clip", "warn") == ["rollback", "lower_lr"]
    assert run.policy.rate == pytest.approx(1e-3)


def test_a_cut_that_makes_no_difference_is_taken_back():
    run = simulate(damage(*range(300, 500, 40), size=1e3))
    assert first(run, "relax").reason == "no_better"
    assert run.rate_share == 1


def test_a_negative_rate_is_held_at_zero():
    class PastItsEnd(Flat):
        def rate(self, step):
            return 1e-3 * (1 - step / 500)

    run = simulate(stream=PastItsEnd)
    assert [d.reason for d in run.decisions] == ["negative_lr"]
    assert run.policy.cut == 0


def test_the_snapshot_from_before_junk_labels_wins_when_they_end():
    def junk(run, seen):
        if 300 <= run.step < 400:
            run.weights.damage = 2.0
            run.policy.hear = lambda losses: Policy.hear(run.policy, dict.fromkeys(losses, 9.0))
            return replace(seen, loss=9.0 + seen.loss / 100)
        vars(run.policy).pop("hear", None)

    run = simulate(junk)
    assert first(run, "rollback").step > 400
    assert run.weights.damage == 0


def test_an_announced_change_is_never_rolled_back_across():
    run = simulate(damage(299, size=1e3), during(320, 321, corrupt=True), until=300)
    run.carry_out(run.policy.expect_change(300, "a new head"))
    assert first(run.run(), "rollback").evidence["to_step"] >= 300
    assert run.weights.damage == 1e3


def test_an_edit_with_an_absurd_result_is_a_fault():
    assert simulate(damage(299, size=1e3), during(300, 301, edited=True)).weights.damage == 0


def test_a_failed_comparison_falls_back_to_a_hold():
    run = simulate(damage(300), until=300)
    run.policy.hear = lambda losses: Policy.hear(run.policy, None)
    assert "hold" in actions(run.run())
    assert run.weights.damage == 0


@pytest.mark.parametrize(("shared", "rolled_back"), [(True, True), (False, False)])
def test_only_optimizers_with_one_loss_are_watched_for_damage(shared, rolled_back):
    def second_optimizer(run, seen):
        if run.step == 0:
            run.policy.decide(replace(seen, optimizer=1, loss=seen.loss if shared else 1.0))

    assert ("rollback" in actions(simulate(second_optimizer, damage(300)))) is rolled_back


def test_before_the_verdict_the_sound_weights_are_vouched_for_and_carried():
    run = simulate(damage(300), until=320)
    assert run.weights.damage > 0 == run.snapshots[run.policy.vouched().key].damage
    assert run.policy.worth_carrying() is run.policy.vouched()
    assert run.policy.finish(run.step, touched=False).restore is None


def test_early_in_a_contest_the_state_that_was_set_aside_is_vouched_for_with_no_cut():
    run = simulate(collapse(above=5e-4), until=26)
    assert run.policy.vouched() is run.policy.history.stash
    assert Policy(run.config, run.policy.export()).cut == run.policy.cut < 1
    assert Policy(run.config, run.policy.export(as_vouched=True)).cut is None


def test_a_warm_up_from_next_to_nothing_is_no_jump_of_the_rate():
    class WarmUp(Flat):
        def rate(self, step):
            return 1e-3 * min(1e-3 + step / 100, 1)

    assert not simulate(stream=WarmUp).policy.run.lead.ceiling.jumped


def test_an_edit_in_a_hold_stays():
    at = first(simulate(damage(300), can_compare=False), "hold").step + 2
    run = simulate(damage(300), during(at, at + 1, edited=True), can_compare=False, until=at)
    run.weights.damage += 0.5
    assert run.run().weights.damage == 0.5


def test_an_edit_before_an_unusable_step_stays():
    edit = damage(299), during(300, 301, edited=True, grad_norm=math.inf, overflow=True)
    assert simulate(*edit).weights.damage == 3


def test_a_fault_in_a_contest_brings_the_rival_back_and_lifts_the_cut():
    run = simulate(collapse(above=0), during(28, 29, corrupt=True), until=30)
    assert actions(run, "warn")[:4] == ["rollback", "lower_lr", "undo_rollback", "relax"]


@pytest.mark.parametrize("fault", [damage(300), collapse(above=0)])
def test_with_one_slot_nothing_better_is_given_up(fault):
    run = simulate(fault, until=1)
    run.policy.history.slots = 1
    assert run.run().weights.damage == 0
    assert "contest" not in [decision.reason for decision in run.decisions]


def test_a_hold_ends_even_if_its_optimizer_stops_stepping():
    at = first(simulate(damage(300), can_compare=False), "hold").step
    run = simulate(damage(300), during(at + 1, 700, optimizer=1, loss=None), can_compare=False)
    assert run.policy.run.hold is None


def test_data_that_eases_just_as_a_hold_begins_is_no_damage():
    at = first(simulate(damage(300), can_compare=False), "hold").step
    run = simulate(
        scaled(301, at + 1, 1.8),
        scaled(at + 1, at + 7, 0.1),
        scaled(at + 7, 700, 0.3),
        can_compare=False,
    )
    assert "hold" in actions(run) and "rollback" not in actions(run)


def test_stop_mode_never_repairs():
    run = simulate(damage(300, size=1e3), config={"mode": "stop"})
    assert (actions(run, "warn"), run.weights.damage) == (["stop"], 0)


def test_observe_mode_reports_a_dead_run_once():
    run = simulate(during(100, 700, **NAN), config={"mode": "observe"}, can_compare=False)
    assert actions(run) == ["skip", "skip", "rollback"]
    assert run.weights.updates == 700 and not any(d.applied for d in run.decisions)


def test_sensitivity_moves_the_thresholds():
    spike = during(200, 201, grad_norm=15.0)
    assert actions(simulate(spike)) == []
    assert actions(simulate(spike, config={"sensitivity": 9})) == ["clip"]


def test_a_huge_first_gradient_is_taken_back():
    run = simulate(during(0, 1, grad_norm=1e6))
    assert [(d.action, d.reason) for d in run.decisions] == [("rollback", "first_gradient_spike")]


factors = st.sampled_from([0.0, -1.0, 1e-9, 0.1, 1.0, 3.0, 30.0, 1e4, 1e30, math.inf, math.nan])
spans = st.tuples(st.integers(0, 200), st.integers(1, 60), factors, factors, st.integers(0, 5))


def storm(spans, scale=1.0):
    def fault(run, seen):
        assert len(run.policy.history.keys()) <= SLOTS
        for start, length, loss, norm, extra in spans:
            if start <= run.step < start + length:
                seen.loss, seen.grad_norm = seen.loss * loss, abs(seen.grad_norm * norm)
            if run.step == start:
                seen.edited, seen.corrupt = extra == 1, extra == 2
                run.weights.damage += 4 * (extra == 3)
        return replace(seen, loss=seen.loss * scale, grad_norm=seen.grad_norm * scale)

    return fault


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(spans, max_size=6), st.sampled_from(["protect", "observe", "stop"]), st.booleans())
def test_any_storm_gives_the_same_decisions_at_any_scale_and_can_be_saved(spans, mode, compare):
    options = {"steps": 260, "config": {"mode": mode}, "can_compare": compare and mode != "observe"}
    plain, larger = (simulate(storm(spans, scale), **options) for scale in (1.0, 1024.0))
    assert [(d.step, d.action) for d in plain.decisions] == [
        (d.step, d.action) for d in larger.decisions
    ]
    assert 0 <= plain.policy.risk <= 1
    saved = json.dumps(plain.policy.export())
    assert json.dumps(Policy(plain.config, json.loads(saved)).export()) == saved


def test_a_resumed_policy_decides_as_an_unbroken_one():
    faults = scaled(100, 101, 1e6), scaled(400, 700, 3, 3), scaled(600, 601, norm=1e3)
    broken = simulate(*faults, until=300)
    broken.policy = Policy(broken.config, broken.policy.export())
    broken.snapshots = {broken.policy.begin(300): replace(broken.weights)}
    assert broken.run().decisions == simulate(*faults).decisions
