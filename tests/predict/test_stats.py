import random

import pytest
from scipy.stats import mannwhitneyu

from autoguard.predict import stats


def test_the_noise_ignores_a_trend_a_shift_and_an_outlier():
    draw = random.Random(0)
    values = [0.001 * i + 5 * (i > 500) + draw.gauss(0, 0.1) for i in range(1000)]
    values[100] = 1e9
    assert stats.noise(values) == pytest.approx(0.1, rel=0.1)


def test_the_trend_is_the_mann_whitney_statistic():
    draw = random.Random(0)
    values = [round(0.02 * i + draw.gauss(0, 1), 1) for i in range(48)]
    expected = mannwhitneyu(values[24:], values[:24]).statistic
    assert stats.trend(values) == pytest.approx(2 * expected / 24**2 - 1)
    assert (stats.trend([1.0]), stats.trend([1.0] * 8), stats.trend([3, 2, 1, 0])) == (0, 0, -1)


def test_the_median_of_huge_values_does_not_overflow():
    assert stats.median([1.7e308, 1.7e308]) == 1.7e308
