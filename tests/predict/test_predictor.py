import math
import random

import pytest

from autoguard.predict.baseline import HISTORY, STRIDE
from autoguard.predict.findings import Finding
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor


def feed(pairs, predictor=None):
    predictor, findings = predictor or Predictor(), []
    for step, (loss, norm) in enumerate(pairs):
        seen = Observation(step, loss, norm)
        findings.append(predictor.assess(seen, 0.1))
        if findings[-1] in (Finding.NORMAL, Finding.SPIKE):
            predictor.accept(seen, 0.1)
    return predictor, findings


def calm(steps, noise=0.05, norm=1.0):
    draw = random.Random(0)
    return [(draw.gauss(2, noise), norm * draw.lognormvariate(0, 0.1)) for _ in range(steps)]


def test_risk_rises_with_the_norm_and_with_the_loss_variance():
    def risk(**change):
        return feed(calm(200) + calm(32, **change))[0].risk

    assert risk() < 0.2 < risk(norm=4) < risk(norm=7) < risk(norm=7, noise=0.3) < 1
    assert risk() < risk(noise=0.2) < risk(noise=0.4)


@pytest.mark.parametrize(
    ("bad", "finding"),
    [
        ((math.nan, 1.0), Finding.NON_FINITE),
        ((2.0, math.inf), Finding.NON_FINITE),
        ((1e9, 1e9), Finding.WILD),
        ((2.0, 1e9), Finding.SPIKE),
        ((math.nan, 0.0), Finding.EMPTY),
    ],
)
@pytest.mark.parametrize("at", [1, 100])
def test_a_bad_step_is_found_and_poisons_nothing(bad, finding, at):
    pairs = calm(200)
    predictor, findings = feed([*pairs[:at], bad, *pairs[at:]])
    assert [(i, f) for i, f in enumerate(findings) if f is not Finding.NORMAL] == [(at, finding)]
    assert predictor.baseline.top_norm < 2
    assert predictor.baseline.span < 2.3


def test_a_freak_first_batch_does_not_hide_later_ones():
    _, findings = feed([(1e12, 1e6), *calm(50), (1e12, 1e6)])
    assert findings[-1] is Finding.WILD


def test_a_hard_batch_may_have_a_large_gradient():
    learnt = [(2.0, 3.0)] * 5 + [(loss / 100, norm / 100) for loss, norm in calm(900)]
    assert feed([*learnt, (3.0, 5.0)])[1][-1] is Finding.NORMAL
    assert feed([*learnt, (0.02, 5.0)])[1][-1] is Finding.SPIKE


def test_one_huge_weight_is_found_by_the_size_of_the_weights():
    predictor, _ = feed(calm(50))
    findings = [
        predictor.assess(Observation(50, 2.0, 1.0, weight_norm=size), 0.1) for size in (20, 30, 3e4)
    ]
    assert findings == [Finding.NORMAL, Finding.NORMAL, Finding.LEAP]


def test_frequent_overflows_raise_the_risk_and_rare_ones_do_not():
    def risk(every):
        predictor = Predictor()
        for step, (loss, norm) in enumerate(calm(400)):
            overflow = step % every == 0
            seen = Observation(step, loss, math.inf if overflow else norm, overflow=overflow)
            if predictor.assess(seen, 0.1) is Finding.NORMAL:
                predictor.accept(seen, 0.1)
        return predictor.signals["overflows"]

    assert 0 == risk(100) < risk(10) < risk(4)


def test_memory_is_bounded():
    predictor, _ = feed(calm(5000))
    assert len(predictor.baseline.losses) <= HISTORY + STRIDE
    assert len(predictor.baseline.norms) <= HISTORY + STRIDE
