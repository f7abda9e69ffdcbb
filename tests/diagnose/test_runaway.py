import pytest

from autoguard import Decision
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.runaway import reconsider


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
