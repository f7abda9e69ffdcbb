import random

import pytest

from autoguard.predict import stats


def test_the_noise_ignores_a_trend_a_shift_and_an_outlier():
    draw = random.Random(0)
    values = [0.001 * i + 5 * (i > 500) + draw.gauss(0, 0.1) for i in range(1000)]
    values[100] = 1e9
    assert stats.noise(values) == pytest.approx(0.1, rel=0.1)


def test_the_median_of_huge_values_does_not_overflow():
    assert stats.median([1.7e308, 1.7e308]) == 1.7e308
