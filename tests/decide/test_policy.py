"""What holds throughout: long runs, modes, saves, and any storm of faults."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoguard.decide.policy import Policy
from autoguard.thresholds import SLOTS
from benchmarks.streams import HEALTHY, Simulation, Stream
from tests.decide.runs import (
    NAN,
    Doubling,
    Flat,
    actions,
    damage,
    during,
    first,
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


def test_a_rate_that_climbs_and_does_no_harm_is_left_alone():
    class SecondWarmUp(Doubling):
        def rate(self, step):
            return super().rate(min(step, 330))

    run = simulate(stream=SecondWarmUp)
    assert (run.rate_share, run.lost_share) == (1, 0)


def test_a_gans_warm_up_by_epochs_is_left_alone():
    class ByEpochs(Stream):
        def rate(self, step):
            return 1e-6 + 4e-3 * min(step // 120, 5)

    assert "lower_lr" not in actions(simulate(two_losses, stream=ByEpochs, steps=1000))


def test_a_gans_growing_norm_is_left_alone():
    def growing(run, seen):
        return replace(seen, loss=1.0 + run.step % 2, grad_norm=1 + run.step / 50)

    assert actions(simulate(two_losses, growing, steps=2000)) == []


def test_a_negative_rate_is_held_at_zero():
    class PastItsEnd(Flat):
        def rate(self, step):
            return 1e-3 * (1 - step / 500)

    run = simulate(stream=PastItsEnd)
    assert [d.reason for d in run.decisions] == ["negative_lr"]
    assert run.policy.cut == 0


def test_an_announced_change_is_never_rolled_back_across():
    run = simulate(damage(299, size=1e3), during(320, 321, corrupt=True), until=300)
    run.carry_out(run.policy.expect_change(300, "a new head"))
    assert first(run.run(), "rollback").evidence["to_step"] >= 300
    assert run.weights.damage == 1e3


def test_stop_mode_never_repairs():
    run = simulate(damage(300, size=1e3), config={"mode": "stop"})
    assert (actions(run, "warn"), run.weights.damage) == (["stop"], 0)


def test_observe_mode_reports_a_dead_run_once():
    run = simulate(during(100, 700, **NAN), config={"mode": "observe"}, can_compare=False)
    assert actions(run) == ["skip", "skip", "rollback"]
    assert run.weights.updates == 700 and not any(d.applied for d in run.decisions)


factors = st.sampled_from([0.0, -1.0, 1e-9, 0.1, 1.0, 3.0, 30.0, 1e4, 1e30, math.inf, math.nan])
spans = st.tuples(st.integers(0, 200), st.integers(1, 60), factors, factors, st.integers(0, 5))


def storm(spans, scale=1.0):
    def fault(run, seen):
        assert len(run.policy.history.keys()) <= SLOTS
        for start, length, loss, norm, extra in spans:
            if start <= run.step < start + length:
                seen.loss, seen.grad_norm = seen.loss * loss, abs(seen.grad_norm * norm)
            if run.step == start:
                seen.corrupt = extra == 2
                if extra == 1:
                    run.policy.note_edit()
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
    assert 0 <= plain.policy.run.risk <= 1
    saved = json.dumps(plain.policy.export())
    assert json.dumps(Policy(plain.config, json.loads(saved)).export()) == saved


def test_a_resumed_policy_decides_as_an_unbroken_one():
    faults = scaled(100, 101, 1e6), scaled(400, 700, 3, 3), scaled(600, 601, norm=1e3)
    broken = simulate(*faults, until=300)
    broken.policy = Policy(broken.config, broken.policy.export())
    broken.snapshots = {broken.policy.begin(300)[0]: replace(broken.weights)}
    assert broken.run().decisions == simulate(*faults).decisions
