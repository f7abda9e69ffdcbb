from dataclasses import replace

import pytest

from tests.decide.runs import Doubling, first, simulate


def risk_of(*faults, **options):
    return simulate(*faults, **options).policy.run.risk


def level_from(step):
    def fault(run, seen):
        run.weights.updates = min(run.weights.updates, step)

    return fault


def growing_norm(run, seen):
    return replace(seen, grad_norm=seen.grad_norm * 1.02 ** max(run.step - 300, 0))


def test_a_calm_run_has_a_low_risk():
    assert risk_of(steps=3000) < 0.15


def warnings_of(run):
    return [decision for decision in run.decisions if decision.reason == "rising_risk"]


def test_a_rate_that_climbs_under_a_level_loss_is_warned_of():
    warning = first(simulate(level_from(200), stream=Doubling, until=330), "warn")
    assert warning.reason == "rising_risk" and warning.evidence["update_rise"] > 1.5


def test_a_rise_that_no_rate_shows_is_read_from_the_weights():
    def hidden(run, seen):
        return replace(
            seen,
            relative_updates=[
                m * 2 ** max(0, (run.step - 300) / 50) for m in seen.relative_updates
            ],
        )

    warning = warnings_of(simulate(level_from(200), hidden, until=420))[0]
    assert "the size of the updates" in warning.message


@pytest.mark.parametrize("start", [300, 30_000])
def test_the_norm_and_the_variance_warn_by_themselves_and_give_their_numbers(start):
    def shaken(run, seen):
        growth = 2 ** max(0, 4 * (run.step - start) / start)
        calm = run.stream.loss(run.weights)
        swing = (seen.loss - calm + 0.01 * calm) * growth  # unstable weights do a little worse
        loss, norm = calm + swing, seen.grad_norm * growth
        return replace(seen, loss=loss, grad_norm=norm, rates=[], relative_updates=[])

    run = simulate(level_from(200), shaken, steps=2 * start)
    warning = warnings_of(run)[0]
    numbers, growth = warning.evidence, 2 ** (4 * (warning.step - start) / start)
    assert start < warning.step and numbers["update_rise"] == 1
    assert numbers["norm_rise"] == pytest.approx(growth, rel=0.25)
    assert f"the gradient norm {numbers['norm_rise']:.1f}x" in warning.message
    assert f"the variance of the loss {numbers['variance_rise']:.1f}x" in warning.message
    assert f"within {numbers['over_steps']} steps" in warning.message
    assert len(run.policy.run.progress.history_buckets) < 8


def test_a_growing_norm_counts_once_the_loss_has_stopped_falling():
    def falling(run, seen):
        return replace(seen, loss=seen.loss - run.step / 100)

    assert risk_of(level_from(200), growing_norm, steps=400) > 0.15
    assert risk_of(falling, growing_norm, steps=400) < 0.1


def test_a_loss_that_never_fell_has_no_stall():
    def surrogate(run, seen):
        return replace(seen, loss=run.random.gauss(0, 1) if run.step else 0.0)

    assert risk_of(surrogate, growing_norm, steps=400) < 0.1
