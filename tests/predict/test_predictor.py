import random

import pytest

from autoguard.predict import risk
from autoguard.predict.assessment import Step
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor


def feed(steps, loss=lambda step: 1 + 2 / (1 + step), norm=lambda _: 1.0, rate=lambda _: 1e-2):
    predictor, draw = Predictor(), random.Random(0)
    for step in range(steps):
        seen = Observation(
            step, loss(step) + draw.gauss(0, 0.02), norm(step), update_size=rate(step)
        )
        predictor.screen(seen)
        predictor.accept(seen.loss, seen.grad_norm, rate(step))
    return predictor


def test_a_calm_run_has_a_low_risk_in_bounded_memory():
    predictor = feed(3000)
    assert predictor.assessment.risk < 0.15
    assert max(map(len, (predictor.losses, predictor.norms, predictor.rates))) < 60


def test_the_risk_rises_with_the_rate_while_the_loss_is_still_level():
    now = feed(400, rate=lambda step: 3e-2 * 2 ** max((step - 300) / 50, 0)).assessment
    assert now.risk > 0.5 and not now.is_high
    assert {name for name, term in risk.terms(now.signals).items() if term > 1} == {
        "rate_climb",
        "untried_rate",
        "stall",
        "rising_updates",
    }


def test_a_rate_that_has_been_met_before_is_no_risk():
    def triangles(step):
        return 0.1 * (1 - 0.9 * abs(step / 100 % 2 - 1))

    first_climb, second_climb = (feed(steps, rate=triangles).assessment for steps in (90, 290))
    assert second_climb.risk < 0.05 < first_climb.risk


def test_a_norm_that_leaps_when_layers_are_unfrozen_is_no_risk():
    predictor = feed(300)
    for step in range(100):
        predictor.screen(Observation(step, 1.1, 10.0, regrouped=not step))
        predictor.accept(1.1, 10.0, 1e-2)
    assert predictor.assessment.risk < 0.05


def test_updates_with_no_momentum_count_for_less():
    def size(has_momentum):
        predictor = feed(1)
        for step in range(8):
            predictor.screen(Observation(step, 1, 1, has_momentum=has_momentum, update_size=0.3))
            predictor.accept(1, 1, 1e-2)
        return predictor.assessment.update_size

    assert (size(True), size(False)) == pytest.approx((0.3, 0.1), rel=0.02)


def test_a_norm_may_rise_while_the_loss_falls_but_not_after():
    def norm(step):
        return 1.01**step

    assert feed(500, lambda step: 9 - step / 100, norm).assessment.risk < 0.15
    assert feed(500, lambda step: 9 - min(step, 200) / 100, norm).assessment.risk > 0.85


@pytest.mark.parametrize(
    ("loss", "norm", "kind"),
    [
        (8.0, 5.0, Step.NORMAL),
        (1.0, 50.0, Step.SPIKE),
        (100.0, 1.0, Step.WILD),
        (1e5, 1.0, Step.OUTLIER),
        (float("nan"), 1.0, Step.NAN_LOSS),
        (1.0, float("inf"), Step.NON_FINITE),
    ],
)
def test_a_step_is_judged_against_the_run(loss, norm, kind):
    assert feed(100).judge(loss, norm) is kind


def test_a_loss_that_rises_from_the_first_step_is_not_taken_for_the_best():
    assert feed(40, lambda step: 1 + min(step, 8)).assessment.best.loss < 1.3


def test_a_copy_is_not_changed_by_what_follows():
    predictor = feed(30)
    copy = predictor.copy()
    predictor.accept(5.0, 5.0, 1e-2)
    assert copy == feed(30) != predictor
