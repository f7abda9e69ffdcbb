from dataclasses import replace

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
    assert risk_of(steps=3000) < 0.05


def test_a_rate_that_climbs_under_a_level_loss_is_warned_of():
    warning = first(simulate(level_from(200), stream=Doubling, until=300), "warn")
    assert warning.reason == "rising_risk" and "rate climbs" in warning.message


def test_a_growing_norm_counts_once_the_loss_has_stopped_falling():
    def falling(run, seen):
        return replace(seen, loss=seen.loss - run.step / 100)

    level = risk_of(level_from(200), growing_norm, steps=500)
    assert level > 5 * risk_of(falling, growing_norm, steps=500)
