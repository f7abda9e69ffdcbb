import math

import pytest

from autoguard import Decision
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.runaway import LossFall, reconsider


@pytest.mark.parametrize(
    ("losses", "cause"),
    [
        ([3.0**step for step in range(20)], "unknown"),
        ([1.0] * 5 + [1e12] * 15, "outlying_batches"),
        ([1.0, 1e6, 1e12], "outlying_batches"),
    ],
    ids=["grows", "jumps once", "too few"],
)
def test_only_steady_growth_overrules_the_fault(losses, cause):
    skips = [
        Decision(step=step, action="skip", reason="wild", message="", evidence={"loss": loss})
        for step, loss in enumerate(losses)
    ]
    assert reconsider(Fault("outlying_batches"), skips, len(losses)).cause == cause


@pytest.mark.parametrize(
    ("loss", "norm", "unbounded"),
    [
        (lambda t: 1 - t**2.5, lambda t: t, True),
        (lambda t: 1 - 1.5 ** min(t, 200), lambda t: 1.0, True),
        (lambda t: 5 - 3000 * math.log(t), lambda t: t, False),
        (lambda t: 1 - 10.0 * t, lambda t: t, False),
        (lambda t: -500 * (1 - math.exp(-((t / 800) ** 2))), lambda t: t, False),
        (lambda t: -1e9 if t % 50 == 0 else -0.1, lambda t: 1.0, False),
    ],
    ids=["speeds up", "explodes", "likelihood", "steady", "value", "wild batches"],
)
def test_only_a_fall_that_speeds_up_is_unbounded(loss, norm, unbounded):
    fall, found = LossFall(), False
    for step in range(1, 5000):
        fall.note(loss(step), norm(step))
        found |= fall.fault is not None
    assert found == unbounded
