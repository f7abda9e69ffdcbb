import pytest

from autoguard.decide.ceiling import Ceiling


def cut_ceiling(rates, to, has_scheduler=True):
    ceiling = Ceiling()
    for _ in range(2):
        ceiling.follow(rates, has_scheduler)
    ceiling.cut([to])
    return ceiling


def test_a_warm_up_cannot_outgrow_a_cut_and_the_decay_keeps_its_shape():
    ceiling, rates = cut_ceiling([1.0], 0.1), []
    for scheduled in (2.0, 4.0, 2.0):
        ceiling.follow([scheduled], has_scheduler=True)
        rates.append(ceiling.rate)
    assert rates == pytest.approx([0.1, 0.1, 0.05])


@pytest.mark.parametrize(("by_hand", "effective"), [(0.15, 0.004), (0.011, 0.004), (0.001, 0.001)])
def test_a_rate_set_by_hand_is_not_taken_below_the_cap(by_hand, effective):
    ceiling = cut_ceiling([0.2], 0.004, has_scheduler=False)
    ceiling.follow([by_hand])
    assert ceiling.rate == pytest.approx(effective)


def test_nor_is_one_that_was_set_at_a_resume_under_a_scheduler():
    ceiling = cut_ceiling([0.2], 0.004)
    ceiling.resumed = True
    ceiling.follow([0.05], has_scheduler=True)
    assert ceiling.rate == pytest.approx(0.004)


def test_each_group_has_its_own_cap_and_a_new_one_gets_the_highest():
    ceiling = Ceiling()
    ceiling.follow([100.0, 1e-4], has_scheduler=True)
    ceiling.cut([1e-2, 3e-5])
    ceiling.follow([100.0, 1e-4, 1.0], has_scheduler=True)
    assert ceiling.rates == pytest.approx([1e-2, 3e-5, 1e-2])


def test_a_cap_that_is_raised_past_the_schedule_is_gone():
    ceiling = cut_ceiling([1.0], 0.3)
    ceiling.double()
    assert ceiling.rate == pytest.approx(0.6)
    ceiling.double()
    assert (ceiling.cap, ceiling.scales, ceiling.rate) == (None, [1.0], 1.0)
