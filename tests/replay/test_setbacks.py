import math
import random

import pytest

from autoguard import GuardConfig
from autoguard.replay.history import Point
from autoguard.replay.run import replay


def replayed(extra, steps=20_000, every=1, norm=None, rate=None):
    """A language model's curve, with `extra` added. Both take the share of the run that is over."""
    draw, points = random.Random(0), []
    for step in range(0, steps, every):
        loss = 2 + 9 / (1 + 400 * step / steps) + extra(step / steps) + draw.gauss(0, 0.03)
        points.append(Point(step, loss, norm and norm(step / steps), rate))
    return [d for d in replay(points, GuardConfig())[0] if d.reason != "rising_risk"]


def wreck(share):
    return 0 if share < 0.5 else 0.3 + 7 / (1 + 8 * (share - 0.5))


def creep(share):
    return 2 * min(max(share - 0.5, 0), 0.25)


@pytest.mark.parametrize("steps, every", [(600, 1), (20_000, 1), (20_000, 50), (600, 10)])
def test_a_wreck_is_told_with_its_onset_and_size_and_gets_a_remedy(steps, every):
    seen, rollback = replayed(wreck, steps, every)
    assert seen.evidence["onset_step"] == steps // 2 and seen.evidence["recovered_step"] is None
    assert seen.evidence["loss"] > 7 and 2 < seen.evidence["typical_loss"] < 2.2
    assert f"got worse from step {steps // 2}: the loss jumped" in seen.message
    assert rollback.action == "rollback" and not rollback.applied
    assert rollback.evidence["to_step"] < steps // 2 < rollback.step <= steps // 2 + 150


@pytest.mark.parametrize("every", [1, 50])
def test_a_slow_failure_with_no_norm_is_told_but_not_blamed_on_the_weights(every):
    (seen,) = replayed(creep, every=every)
    assert seen.action == "warn" and 10_000 < seen.evidence["onset_step"] < 11_000
    assert "crept up" in seen.message and "never got back" in seen.message
    assert seen.evidence["final_loss"] == pytest.approx(2.52, abs=0.03)


def test_with_a_norm_that_rises_it_gets_a_cut():
    decisions = replayed(creep, norm=lambda share: 1 + 20 * creep(share), rate=1e-3)
    assert [d.action for d in decisions] == ["warn", "rollback", "lower_lr"]
    assert decisions[-1].lr_after < decisions[-1].lr_before == 1e-3


def test_a_recovery_is_told():
    (seen,) = replayed(lambda share: 0.5 * (0.5 <= share < 0.6))
    assert seen.evidence["recovered_step"] == pytest.approx(12_000, abs=20)


@pytest.mark.parametrize(
    "extra",
    [
        lambda share: 0,
        lambda share: 4 * math.exp(-2500 * (share - 0.3)) if share >= 0.3 else 0,
        lambda share: 0.025 * math.sin(40 * share),
    ],
    ids=["calm", "a spike that heals", "a slow wander"],
)
def test_a_healthy_run_gets_nothing(extra):
    assert replayed(extra) == []


def test_a_surrogate_that_rises_from_zero_gets_no_remedy():
    draw = random.Random(0)
    points = [Point(s, 1e-5 * (s + 1) ** 2 * draw.uniform(0.5, 2), 1.0, 1e-6) for s in range(500)]
    assert {d.action for d in replay(points, GuardConfig())[0]} <= {"warn"}


@pytest.mark.parametrize(
    "losses", [[], [1.0], [0.0] * 99, [1.0, 9.0] * 2, [-3.0] * 50 + [1e300] * 50]
)
def test_degenerate_curves_raise_nothing(losses):
    points = [Point(step, loss, None, None) for step, loss in enumerate(losses)]
    decisions, metrics = replay(points, GuardConfig())
    assert len(metrics) == len(losses) and bool(decisions) == (1e300 in losses)


def decisions_for(losses, norm=None):
    points = [Point(10 * row, loss, norm, 1e-3) for row, loss in enumerate(losses)]
    return [d for d in replay(points, GuardConfig())[0] if d.reason != "rising_risk"]


def noisy(levels, noise=0.03):
    draw = random.Random(0)
    return [level + draw.gauss(0, noise) for level in levels]


def test_a_lucky_first_batch_or_a_dip_is_no_best():
    assert decisions_for([0.4, *noisy([1.0] * 999, 0.2)]) == []
    assert decisions_for(noisy([9.0] * 20 + [2.0] * 500 + [0.0] * 10 + [2.0] * 500)) == []


def test_a_loss_that_never_fell_needs_the_norm_to_rise_too():
    decisions = decisions_for(noisy([0.7 + min(row / 50, 4) for row in range(500)]), norm=1.0)
    assert {decision.action for decision in decisions} == {"warn"}


def test_a_negative_loss_can_be_wrecked():
    decisions = decisions_for(noisy([-2.0] * 20 + [-5.0] * 300 + [10.0] * 200))
    assert [decision.action for decision in decisions] == ["warn", "rollback"]


def test_two_jumps_are_two_setbacks_and_a_nan_ending_is_told():
    losses = noisy([9.0] * 20 + [2.0] * 300 + [5.0] * 300 + [15.0] * 300) + [math.nan] * 9
    first, second = (d for d in decisions_for(losses) if d.reason == "got_worse")
    assert first.evidence["loss"] < 5.2 and second.evidence["onset_step"] == 6200
    assert "ended at NaN" in first.message


@pytest.mark.parametrize("seed", range(40))
def test_every_number_in_the_account_is_true_of_the_log(seed):
    chance, rows = random.Random(seed), 20 + seed * 7
    losses = [2 + 5 / (1 + row / 5) + chance.gauss(0, 0.02) for row in range(rows)]
    for _ in range(chance.randint(1, 3)):
        start, height = chance.randrange(8, rows), chance.choice([3, 50, 2e12])
        for row in range(start, min(start + chance.randint(3, 90), rows)):
            losses[row] += height * (chance.random() < 0.9)
    points = [Point(100 * row, loss, None, None) for row, loss in enumerate(losses)]
    for told in (d for d in replay(points, GuardConfig())[0] if d.reason == "got_worse"):
        before, peak, last = (told.evidence[key] for key in ("typical_loss", "loss", "final_loss"))
        assert before < peak and last in losses[-3:]
        assert f"(at step {100 * losses.index(peak)})" in told.message
        if (back := told.evidence["recovered_step"]) is None:
            assert "never got back" in told.message and last > before
        else:
            assert losses[back // 100] < (before + peak) / 2 or losses[back // 100] < 1.2 * before
            assert ("rose again" in told.message) == (last >= (before + peak) / 2)


@pytest.mark.parametrize("first", [0.0, 0.0004])
def test_a_policys_loss_that_creeps_up_from_zero_has_not_got_worse(first):
    chance = random.Random(0)
    losses = [first + 0.04 * row / 500 * chance.uniform(0.9, 1.1) for row in range(500)]
    points = [Point(row, loss, 1.0, None) for row, loss in enumerate(losses)]
    assert [d for d in replay(points, GuardConfig())[0] if d.reason == "got_worse"] == []


@pytest.mark.parametrize("losses", [[-2.9, -2.5, 12, 56], [2.9, 2.5, 2.2, 2.0, 1.9, 1.8, 30, 56]])
def test_a_blow_up_in_the_last_rows_of_a_short_log_is_told(losses):
    points = [Point(1000 * row, loss, None, None) for row, loss in enumerate(losses)]
    assert "ended at 56" in replay(points, GuardConfig())[0][0].message
