import math
import random

from autoguard import GuardConfig
from autoguard.replay.history import Point
from autoguard.replay.run import replay


def points(change, with_norm=True):
    draw = random.Random(0)
    for row in range(600):
        loss, norm = change(
            row, 1 + 2 * math.exp(-row / 40) + draw.gauss(0, 0.03), draw.uniform(1, 2)
        )
        yield Point(1000 + 10 * row, loss, norm if with_norm else None, None)


def blow_ups(row, loss, norm):
    factor = 50 if 200 <= row < 220 else 500 if 500 <= row < 520 else 1
    return loss * factor, norm * factor


def test_each_incident_is_reported_once_in_the_steps_of_the_file():
    decisions, metrics = replay(points(blow_ups), GuardConfig())
    first, second = (d for d in decisions if d.action == "rollback")
    assert (first.step, second.step) == (3020, 6020)
    assert 1000 < first.evidence["to_step"] < 3000
    assert first.message.endswith(f"to step {first.evidence['to_step']}")
    assert [row.step for row in metrics] == list(range(1000, 7000, 10))


def test_the_loss_alone_is_enough():
    decisions, _ = replay(points(blow_ups, with_norm=False), GuardConfig())
    assert next(d.step for d in decisions if d.action == "rollback") == 3020


def test_a_lone_infinite_norm_is_taken_for_a_routine_overflow():
    def overflow(row, loss, norm):
        return loss, math.inf if row % 100 == 50 else norm

    assert replay(points(overflow), GuardConfig())[0] == []


def test_a_run_of_non_finite_norms_is_reported():
    decisions, _ = replay(
        points(lambda row, loss, n: (loss, math.nan if row > 99 else n)), GuardConfig()
    )
    assert [d.action for d in decisions] == ["skip", "skip", "rollback"]
