import pytest

from autoguard.decide.ceiling import Ceiling
from autoguard.decide.experiments import Trial
from autoguard.decide.ladder import Finding
from autoguard.predict.assessment import Assessment, Level

LEARNT, UNTRAINED = Assessment(untrained=4.0, gain=1.0), Assessment(untrained=4.0)
SLIPPING = LEARNT._replace(recent=Level(loss=3.5), best=Level(loss=3.0))


@pytest.mark.parametrize(
    ("updates", "rival", "challenger", "scheduled", "verdict"),
    [
        (0, LEARNT, LEARNT, 1.0, Finding.REMEDY_WON),
        (0, LEARNT, UNTRAINED, 1.0, Finding.REMEDY_LOST),
        (500, SLIPPING, LEARNT, 1.0, Finding.REMEDY_LOST),
        (500, SLIPPING, LEARNT, 2.0, Finding.REMEDY_WON),
        (500, LEARNT, LEARNT, 2.0, Finding.REMEDY_LOST),
    ],
)
def test_a_draw_goes_to_the_lower_rate_only_if_the_other_is_in_doubt(
    updates, rival, challenger, scheduled, verdict
):
    trial = Trial(0, 24, 12, updates, rival, [Ceiling(schedule=[1.0])], is_contest=True)
    for _ in range(3):
        trial.note(3.01, 3.0)
    assert trial.weigh(23, challenger, scheduled) is None
    assert trial.weigh(24, challenger, scheduled) is verdict
