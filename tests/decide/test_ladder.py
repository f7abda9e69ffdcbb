"""Each rung of the ladder: a run that reaches it, and what must then be true of that run."""

import math
import re
from pathlib import Path

import pytest

from autoguard.decide import policy
from autoguard.decide.ladder import ANY, LADDER, REMEDIES, STEPPING
from autoguard.decide.ladder import Finding as F
from tests.decide.runs import (
    NAN,
    actions,
    collapse,
    damage,
    during,
    first,
    scaled,
    simulate,
    swelling_norm,
)

TESTS = {}


@pytest.fixture(autouse=True)
def reaches_its_rungs(request, monkeypatch):
    reached = set()

    class Spy(dict):
        def get(self, key):
            reached.update([key[1]] * (key in self))
            return super().get(key)

    monkeypatch.setattr(policy, "REMEDIES", Spy(REMEDIES))
    yield
    assert set(TESTS.get(request.function, ())) <= reached


def rungs(*findings):
    def register(test):
        TESTS[test] = findings
        return test

    return register


def test_every_rung_has_a_test():
    assert {finding for each in TESTS.values() for finding in each} == set(F)
    assert [rung.finding for rung in LADDER] == list(dict.fromkeys(r.finding for r in LADDER))


def test_the_manual_shows_the_ladder():
    page = (Path(__file__).parents[2] / "docs/how-it-decides.md").read_text()
    shown = re.findall(r"^\| ([a-z, ]+) \| `([A-Z_]+)` \| `([A-Z_]+)` \|", page, re.MULTILINE)
    short = {ANY: "any", STEPPING: "stepping"}
    assert shown == [
        (short.get(states) or ", ".join(s.value for s in states), finding.name, remedy.name)
        for states, finding, remedy in LADDER
    ]


@rungs(F.OVERFLOW)
def test_an_overflow_is_left_to_the_scaler():
    run = simulate(during(300, 301, grad_norm=math.inf, overflow=True))
    assert (run.decisions, run.weights.updates) == ([], 699)


@rungs(F.NAN_LOSS)
def test_a_nan_loss_with_finite_gradients_is_trained_on():
    run = simulate(during(300, 500, loss=math.nan))
    assert (actions(run), run.weights.updates) == (["warn"], 700)


@rungs(F.SPIKE)
def test_one_extreme_gradient_is_clipped():
    run = simulate(scaled(300, 301, norm=1e3))
    assert actions(run) == ["clip"]
    assert run.decisions[0].clip_after < 4


@rungs(F.BAD_BATCH)
@pytest.mark.parametrize("fault", [during(300, 301, **NAN), scaled(300, 301, 1e6, 1e6)])
def test_one_bad_batch_is_skipped(fault):
    run = simulate(fault)
    assert (actions(run), run.weights.updates) == (["skip"], 699)


@rungs(F.BAD_STREAK)
def test_a_bad_shard_is_waited_out_and_no_work_is_lost():
    run = simulate(during(300, 325, **NAN))
    assert (set(actions(run)), run.weights.updates) == ({"skip"}, 675)


@rungs(F.CORRUPT)
def test_non_finite_state_is_rolled_back_at_once():
    run = simulate(during(300, 301, corrupt=True, origin="stored_state"))
    assert actions(run) == ["rollback"]
    assert run.weights.updates == 699 - run.decisions[0].evidence["discarded_steps"] > 620


@rungs(F.EDITED)
def test_what_the_user_does_to_the_weights_stays():
    edit = damage(299), during(300, 301, edited=True)
    run = simulate(*edit, during(330, 331, corrupt=True, origin="stored_state"))
    assert actions(run) == ["rebaseline", "rollback"]
    assert run.weights.damage == 3


@rungs(F.HIGH_LOSS, F.HEALED)
@pytest.mark.parametrize("can_compare", [True, False])
def test_a_spike_that_heals_is_left_alone(can_compare):
    run = simulate(damage(300, healing=0.02), can_compare=can_compare)
    assert (actions(run, "warn"), run.weights.updates) == ([], 700)


@rungs(F.CHECK_DUE, F.DAMAGED, F.REMEDY_WON)
def test_lasting_damage_is_rolled_back_with_no_cut():
    run = simulate(damage(300))
    assert actions(run, "warn", "tighten_clip") == ["rollback"]
    assert run.weights.damage == 0
    assert first(run, "rollback").evidence["to_step"] == 256


@rungs(F.HELD_ENOUGH)
def test_with_the_loss_alone_a_hold_comes_first():
    run = simulate(damage(300), can_compare=False)
    assert actions(run, "warn", "tighten_clip", "relax") == ["hold", "rollback"]
    assert (run.weights.damage, run.passes) == (0, 0)


@rungs(F.DATA_CHANGED)
@pytest.mark.parametrize("factor", [1.5, 5, 30])
def test_a_change_of_data_touches_nothing(factor):
    run = simulate(scaled(300, 700, factor, factor))
    assert (actions(run, "warn"), run.weights.updates) == (["rebaseline"], 700)


@rungs(F.RISK_RISING, F.RISK_HIGH, F.RISK_LASTING, F.RISK_PASSED)
def test_a_rising_risk_climbs_the_ladder_before_the_loss_is_hurt():
    run = simulate(swelling_norm)
    assert actions(run, "clip")[:4] == ["warn", "tighten_clip", "lower_lr", "relax"]
    assert "rollback" not in actions(run)
    assert run.policy.clip_norm is None


@rungs(F.TOO_FAST)
def test_a_lower_rate_saves_a_run_that_does_not_learn():
    run = simulate(collapse(above=5e-4))
    assert actions(run, "warn")[:2] == ["rollback", "lower_lr"]
    assert run.rate_share < 0.5 and run.weights.updates > 600


@rungs(F.REMEDY_LOST, F.NOT_LEARNING)
def test_a_lower_rate_that_is_no_help_is_taken_back():
    run = simulate(collapse(above=0))
    assert run.rate_share == 1
    assert "not_learning" in [decision.reason for decision in run.decisions]
    assert run.stop is None


@rungs(F.CALM)
def test_an_old_cut_is_forgiven():
    run = simulate(damage(300, 400, size=1e3), steps=2000)
    assert actions(run, "clip") == ["rollback", "rollback", "lower_lr", "relax", "relax"]
    assert run.rate_share == 1


@rungs(F.NO_CURE)
def test_a_finite_run_is_never_stopped_and_ends_on_its_best_weights():
    run = simulate(damage(300), config={"max_rollbacks": 0})
    assert run.stop is None and "stood_down" in [decision.reason for decision in run.decisions]
    run.carry_out(run.policy.finish(run.step, touched=False))
    assert run.weights.damage == 0


@rungs(F.FAULT_PERSISTS)
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (during(300, 700, **NAN), "skip_budget"),
        (during(300, 700, loss=math.nan, grad_norm=0.0), "no_usable_steps"),
        (damage(*range(300, 700, 9), size=1e3), "rollback_budget"),
    ],
)
def test_a_fault_that_persists_ends_the_run_on_its_best_weights(fault, reason):
    run = simulate(fault)
    assert run.stop.reason == reason and run.step < 400
    assert run.weights.damage == 0 and run.weights.updates >= 256
