import pytest

from autoguard.decide.ceiling import Ceiling


def rates(ceiling, schedule):
    found = []
    for scheduled in schedule:
        ceiling.follow([scheduled])
        found.append(ceiling.rate)
    return found


def cut(at, to, proven=None):
    ceiling = Ceiling()
    ceiling.follow([proven or at])
    ceiling.prove([proven or 0.0])
    ceiling.follow([at])
    ceiling.cut(to)
    return ceiling


def test_a_warm_up_cannot_outgrow_the_cut_and_the_decay_keeps_its_shape():
    assert rates(cut(1.0, 0.5), [2, 4, 8, 4, 2]) == [0.5, 0.5, 0.5, 0.25, 0.125]


def test_a_step_decay_survives_the_cut():
    assert rates(cut(100.0, 1.0), [100, 10]) == pytest.approx([1.0, 0.1])


def test_a_brief_jump_does_not_slow_the_rest_of_the_run():
    assert rates(cut(100.0, 1.0, proven=1.0), [100, 1, 0.5]) == [1.0, 1.0, 0.5]


def test_one_mistyped_group_does_not_freeze_the_others():
    ceiling = Ceiling()
    ceiling.follow([5e3, 1e-3])
    ceiling.cut(5e-3)
    assert [group.rate for group in ceiling.groups] == pytest.approx([5e-3, 3e-4])


def test_a_group_added_after_a_cut_obeys_it():
    ceiling = cut(1.0, 0.1)
    ceiling.follow([1.0, 1.0])
    assert [group.rate for group in ceiling.groups] == [0.1, 0.1]


def test_relaxing_returns_to_a_rate_that_failed_once_but_not_twice():
    ceiling = cut(1.0, 0.5)
    while ceiling.relax(1.5):
        pass
    assert ceiling.rate == 1.0
    ceiling.cut(0.3)
    while ceiling.relax(1.5):
        pass
    assert ceiling.rate == pytest.approx(0.5)


def test_mending_a_mistyped_rate_lifts_the_cut():
    assert rates(cut(50.0, 0.004), [50, 0.05]) == [0.004, 0.05]
