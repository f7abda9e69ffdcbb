import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autoguard.predict import stats

seeded = settings(derandomize=True, deadline=None, max_examples=60)
values = st.lists(st.floats(-1e6, 1e6, allow_subnormal=False), min_size=12, max_size=48)


@seeded
@given(values, st.floats(1e10, 1e30), st.integers(0, 11))
def test_one_outlier_cannot_carry_a_statistic_away(window, outlier, place):
    spoiled = [*window[:place], outlier, *window[place:]]
    assert min(window) <= stats.median(spoiled) <= max(window)
    assert stats.noise(spoiled) <= max(window) - min(window)


@seeded
@given(values)
def test_statistics_scale_with_the_data(window):
    scaled = [1024 * value for value in window]
    assert stats.median(scaled) == pytest.approx(1024 * stats.median(window))
    assert stats.noise(scaled) == pytest.approx(1024 * stats.noise(window))


def test_noise_is_the_standard_deviation_whatever_the_trend():
    draw = random.Random(0)
    series = [draw.gauss(-0.01 * step, 2.0) for step in range(20_000)]
    assert stats.noise(series) == pytest.approx(2.0, rel=0.05)


def test_the_level_margin_holds_its_false_alarm_rate():
    draw, trials = random.Random(0), 5000

    def level():
        return stats.median([draw.gauss(0, 1) for _ in range(24)])

    gaps = [level() - level() for _ in range(trials)]
    assert sum(gap > stats.level_margin(24) for gap in gaps) <= 2 * stats.FALSE_ALARM * trials
    assert sum(gap > stats.level_margin(24) / 2 for gap in gaps) > 0.02 * trials
