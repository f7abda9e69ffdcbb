"""The policy against a simulated run, whose only weight is how damaged it is."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoguard import GuardConfig
from autoguard.decide.ledger import SLOTS
from autoguard.decide.modes import make_policy
from autoguard.engine import checkpoint
from autoguard.predict.observation import Observation
from autoguard.record.recorder import Tally

seeded = settings(derandomize=True, deadline=None, max_examples=40)


class Run:
    """`fault(run, loss, norm)` may change what is seen, or `run.damage`."""

    def __init__(self, fault=None, steps=600, scale=1.0, seed=0, rate=lambda _: 0.1, **config):
        self.policy, self.damage, self.decisions = make_policy(GuardConfig(**config)), 0.0, []
        self.stop, self.applied = None, 0
        saved, draw = {self.policy.begin(0): 0.0}, random.Random(seed)
        for self.step in range(steps):
            loss = 1 + 2 * math.exp(-self.step / 40) + draw.gauss(0, 0.03) + self.damage
            norm = draw.lognormvariate(0, 0.2) * (1 + 10 * self.damage)
            loss, norm = fault(self, loss, norm) if fault else (loss, norm)
            seen = Observation(self.step, loss * scale, norm * scale, [rate(self.step)])
            plan = self.policy.decide(seen)
            self.decisions += plan.decisions
            assert not plan.update or seen.is_finite or norm == 0 or config.get("mode") == "observe"
            assert len(self.policy.ledger.keys()) <= SLOTS
            self.applied += plan.update
            saved[plan.stash] = self.damage
            self.damage = self.damage if plan.restore is None else saved[plan.restore]
            saved[plan.snapshot] = self.damage
            if plan.stop:
                self.stop = plan.stop
                break

    @property
    def rate(self):
        return self.policy.channel.ceiling.rate

    def actions(self, *ignored):
        return [d.action for d in self.decisions if d.action not in ignored]


def damage_at(*steps, size=50.0):
    def fault(run, loss, norm):
        run.damage += size * (run.step in steps)
        return loss, norm

    return fault


def during(start, end, change):
    return lambda run, *seen: change(*seen) if start <= run.step < end else seen


def nan(*_):
    return math.nan, math.nan


@seeded
@given(st.integers(0, 10**6))
def test_a_healthy_run_is_left_alone(seed):
    assert Run(seed=seed).decisions == []


def test_a_long_plateau_raises_no_false_alarm():
    assert Run(steps=100_000).decisions == []


@pytest.mark.parametrize("offset", [-100.0, -1.5, -1.0])
def test_negative_and_near_zero_losses_are_ordinary(offset):
    assert Run(lambda _, loss, norm: (loss + offset, norm)).decisions == []


def test_one_bad_batch_is_skipped_and_one_extreme_gradient_clipped():
    assert Run(during(200, 201, nan)).actions() == ["skip"]
    assert Run(during(200, 201, lambda *_: (1e9, 1e9))).actions() == ["skip"]
    assert Run(during(200, 201, lambda loss, _: (loss, 1e4))).actions() == ["clip"]


def test_a_rising_risk_climbs_the_ladder_before_the_loss_is_hurt():
    def fault(run, loss, norm):
        growth = 1.06 ** max(run.step - 250, 0) if "lower_lr" not in run.actions() else 1.0
        return 1 + (loss - 1) * min(growth, 8), norm * growth

    run = Run(fault, steps=1000)
    assert run.actions("clip")[:4] == ["warn", "tighten_clip", "lower_lr", "relax"]
    assert (run.rate, run.policy.channel.clip_norm) == (0.1, None)


def test_damage_is_rolled_back_and_the_rate_is_cut_only_if_it_recurs():
    once, twice = Run(damage_at(300)), Run(damage_at(300, 350))
    assert once.actions("skip") == ["rollback", "hold"]
    assert twice.actions("skip", "hold", "relax") == ["rollback", "rollback", "lower_lr"]
    assert once.damage == twice.damage == 0


def test_a_slow_drift_with_a_rising_norm_is_rolled_back_to_before_it_began():
    def fault(run, loss, norm):
        run.damage += 0.004 * (run.step > 300 and run.rate == 0.1)
        return loss, norm

    run = Run(fault, steps=480)
    assert run.actions("warn", "clip", "tighten_clip", "hold") == ["rollback", "lower_lr"]
    assert run.damage < 0.1


def test_a_jump_of_the_rate_is_cut_back_to_the_last_healthy_rate():
    def fault(run, loss, norm):
        run.damage += 50 * (run.rate > 1 and not run.damage and not run.policy.state.trial)
        return loss, norm

    run = Run(fault, rate=lambda step: 0.1 if step < 300 else 10.0)
    assert run.actions("skip") == ["rollback", "hold", "lower_lr"]
    assert run.rate == pytest.approx(0.1)


@pytest.mark.parametrize("factor", [3, 10, 1000])
def test_a_lasting_change_of_data_is_accepted_with_no_cut(factor):
    run = Run(during(300, 600, lambda loss, norm: (loss * factor, norm * factor * 2)))
    heavy = run.actions("skip", "clip", "warn", "relax")
    assert heavy == ["rollback", "hold", "undo_rollback", "rebaseline"]
    assert run.applied > 560


def test_a_bad_shard_is_waited_out_and_no_work_is_lost():
    run = Run(during(300, 325, nan))
    assert run.actions("skip") == ["rollback", "hold", "undo_rollback"]
    assert run.policy.state.budgets.depth == 575


def test_data_that_alternates_is_put_on_trial_only_twice():
    def fault(run, loss, norm):
        return (loss + 2, norm * 5) if run.step > 200 and run.step % 100 < 30 else (loss, norm)

    counts = Counter(Run(fault, steps=2000).actions())
    assert counts["rollback"] == counts["undo_rollback"] <= 3
    assert not counts["lower_lr"]


@pytest.mark.parametrize(
    ("fault", "reason", "by"),
    [
        (during(100, 600, nan), "skip_budget", 150),
        (during(100, 600, lambda *_: (math.nan, 0.0)), "no_usable_steps", 150),
        (damage_at(*range(100, 600, 9)), "_budget", 250),
        (lambda run, *seen: [v * 1.1 ** max(run.step - 100, 0) for v in seen], "_budget", 300),
    ],
)
def test_no_run_goes_on_as_a_zombie(fault, reason, by):
    run = Run(fault)
    assert run.stop.reason.endswith(reason)
    assert run.step < by
    assert run.damage == 0


def test_a_long_run_is_not_stopped_for_its_age():
    run = Run(damage_at(*range(300, 20_000, 400)), steps=20_000)
    assert run.stop is None
    assert run.actions().count("rollback") == 50


def test_a_rollback_past_the_limit_is_a_stop():
    assert Run(damage_at(300), max_rollback_steps=4).stop.reason == "rollback_too_far"


def test_stop_mode_never_repairs():
    run = Run(damage_at(300), mode="stop")
    assert run.actions() == ["stop"]
    assert run.damage == 0


def test_observe_mode_reports_a_dead_run_once():
    run = Run(during(100, 600, nan), mode="observe")
    assert run.actions() == ["skip", "skip", "rollback"]
    assert run.applied == 600
    assert not any(decision.applied for decision in run.decisions)


def test_sensitivity_moves_the_thresholds():
    spike = during(200, 201, lambda loss, _: (loss, 9.0))
    assert Run(spike).actions() == []
    assert Run(spike, sensitivity=3).actions("warn") == ["clip"]


factors = st.sampled_from([0.0, -1.0, 1e-9, 0.1, 1.0, 3.0, 30.0, 1e4, 1e30, math.inf, math.nan])
storms = st.lists(st.tuples(st.integers(0, 250), st.integers(1, 60), factors, factors), max_size=6)


def storm(spans):
    def fault(run, loss, norm):
        for start, length, loss_factor, norm_factor in spans:
            if start <= run.step < start + length:
                loss, norm = loss * loss_factor, abs(norm * norm_factor)
        return loss, norm

    return fault


@settings(seeded, max_examples=150)
@given(storms, st.sampled_from(["protect", "observe", "stop"]))
def test_any_storm_gives_the_same_decisions_at_any_scale(spans, mode):
    plain, scaled = (Run(storm(spans), 300, scale, mode=mode) for scale in (1.0, 1024.0))
    assert [(d.step, d.action) for d in plain.decisions] == [
        (d.step, d.action) for d in scaled.decisions
    ]
    assert 0 <= plain.policy.risk <= 1


@seeded
@given(storms)
def test_the_state_survives_a_checkpoint_at_any_moment(spans):
    state = Run(storm(spans), steps=spans[0][0] + 4 if spans else 50).policy.state
    saved = checkpoint.Saved(0, state, Tally(), {}, None)
    assert checkpoint.load(checkpoint.dump(saved)) == saved


def test_a_loss_that_rises_with_no_witness_is_left_alone_and_snapshots_go_on():
    run = Run(during(300, 900, lambda loss, norm: (loss + 1, norm)), steps=900)
    assert run.actions("warn") == []
    assert run.policy.ledger.trusted()[-1].step > 800


def test_a_hard_source_is_trained_on_and_garbage_is_not():
    def every_25th(factor):
        return lambda run, *seen: [v * factor for v in seen] if run.step % 25 == 24 else seen

    assert Run(every_25th(50)).actions() == ["skip", "skip"]
    assert Run(every_25th(1e4)).actions() == ["skip"] * 24


def test_frequent_lone_bad_batches_within_the_budget_are_only_skipped():
    run = Run(lambda run, *seen: nan() if run.step % 7 == 3 else seen)
    assert set(run.actions()) == {"skip"}


def test_an_early_accident_costs_no_cut():
    assert Run(damage_at(3)).actions("skip") == ["rollback", "hold"]


def test_a_freak_first_gradient_is_taken_back():
    run = Run(during(0, 1, lambda loss, _: (loss, 1e6)))
    assert [(d.action, d.reason) for d in run.decisions] == [("rollback", "first_gradient_spike")]


def test_batches_with_nothing_to_learn_set_no_standard():
    assert Run(lambda run, *seen: seen if run.step % 3 == 2 else (0.0, 0.0)).decisions == []


def test_a_rising_norm_is_seen_under_a_constant_loss():
    run = Run(lambda run, _, norm: (1.0, norm * 1.05 ** max(run.step - 100, 0)), steps=230)
    assert run.actions("clip")[:3] == ["warn", "tighten_clip", "lower_lr"]


def test_a_slowly_growing_fault_is_not_accepted_for_ever():
    run = Run(lambda run, *seen: [v * 1.02 ** max(run.step - 100, 0) for v in seen])
    assert run.stop.reason == "rebaseline_budget"
