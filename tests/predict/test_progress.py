import pytest

from autoguard.predict.progress import Block, Progress
from autoguard.thresholds import BLOCK


def feed(steps, loss, noise=0.03):
    progress = Progress()
    for age in range(BLOCK, steps, BLOCK):
        progress.add(Block(age, loss(age), noise, 1.0, [1e-3], []))
    return progress


@pytest.mark.parametrize("steps", [500, 500_000])
def test_the_margin_is_what_the_last_doubling_of_the_age_has_won(steps):
    progress = feed(steps, lambda age: 2 + steps / age)
    assert progress.margin(first=1e9) == pytest.approx(1.0, rel=0.5)
    assert len(progress.lows) + len(progress.blocks) < 80


def test_under_a_level_loss_it_is_the_batch_noise():
    assert feed(5000, lambda _: 2.0).margin(first=11.0) == pytest.approx(0.06)


def test_a_loss_that_has_risen_is_not_the_best():
    assert feed(500, lambda age: 2.0 + (age > 200)).best.age <= 200
