import pytest

from autoguard.decide.lr_cap import LRCap


def cut_lr_cap(rates, to, has_scheduler=True):
    lr_cap = LRCap()
    for _ in range(2):
        lr_cap.follow(rates, has_scheduler)
    lr_cap.cut([to])
    return lr_cap


def test_a_warm_up_cannot_outgrow_a_cut_and_the_decay_keeps_its_shape():
    lr_cap, rates = cut_lr_cap([1.0], 0.1), []
    for scheduled in (2.0, 4.0, 2.0):
        lr_cap.follow([scheduled], has_scheduler=True)
        rates.append(lr_cap.rate)
    assert rates == pytest.approx([0.1, 0.1, 0.05])


@pytest.mark.parametrize(("by_hand", "effective"), [(0.15, 0.004), (0.011, 0.004), (0.001, 0.001)])
def test_a_rate_set_by_hand_is_not_taken_below_the_cap(by_hand, effective):
    lr_cap = cut_lr_cap([0.2], 0.004, has_scheduler=False)
    lr_cap.follow([by_hand])
    assert lr_cap.rate == pytest.approx(effective)


def test_nor_is_one_that_was_set_at_a_resume_under_a_scheduler():
    lr_cap = cut_lr_cap([0.2], 0.004)
    lr_cap.resumed = True
    lr_cap.follow([0.05], has_scheduler=True)
    assert lr_cap.rate == pytest.approx(0.004)


def test_each_group_has_its_own_cap_and_a_new_one_gets_the_highest():
    lr_cap = LRCap()
    lr_cap.follow([100.0, 1e-4], has_scheduler=True)
    lr_cap.cut([1e-2, 3e-5])
    lr_cap.follow([100.0, 1e-4, 1.0], has_scheduler=True)
    assert lr_cap.rates == pytest.approx([1e-2, 3e-5, 1e-2])


def test_a_cap_that_is_raised_past_the_schedule_is_gone():
    lr_cap = cut_lr_cap([1.0], 0.3)
    lr_cap.double()
    assert lr_cap.rate == pytest.approx(0.6)
    lr_cap.double()
    assert (lr_cap.cap, lr_cap.scales, lr_cap.rate) == (None, [1.0], 1.0)
