import math
import random

import pytest

from autoguard.predict.observation import Observation
from autoguard.predict.recent import Recent, Step


def feed(steps, first=3.0):
    recent, draw = Recent(), random.Random(0)
    for step in range(steps):
        recent.accept(Observation(step, 1 + draw.gauss(0, 0.02) if step else first, 1.0))
    return recent


@pytest.mark.parametrize(
    ("loss", "norm", "kind"),
    [
        (8.0, 5.0, Step.NORMAL),
        (1.0, 50.0, Step.NORMAL),
        (100.0, 5.0, Step.ABSURD),
        (100.0, None, Step.ABSURD),
        (100.0, 1.0, Step.NORMAL),  # a surrogate can take any value
        (math.nan, 1.0, Step.NAN_LOSS),
        (1.0, math.inf, Step.NON_FINITE),
    ],
)
def test_a_step_is_judged_against_the_run(loss, norm, kind):
    assert feed(100).screen(Observation(100, loss, norm), caution=1.0) is kind


def test_the_second_step_can_be_absurd():
    assert feed(1).screen(Observation(1, 4e7, 1e4), caution=1.0) is Step.ABSURD


def test_memory_is_bounded():
    recent = feed(3000)
    assert max(len(recent.losses), len(recent.norms)) < 100


def test_a_copy_is_not_changed_by_what_follows():
    recent = feed(30)
    copy = recent.copy()
    recent.accept(Observation(30, 5.0, 5.0))
    assert copy == feed(30) != recent
