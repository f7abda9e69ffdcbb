import math

import pytest

from autoguard import GuardConfig
from autoguard.config import as_config


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"sensitivty": 2}, "did you mean 'sensitivity'"),
        ({"zzz": 2}, "use one of mode"),
        ({"mode": "watch"}, "'protect', 'observe' or 'stop'"),
        ({"sensitivity": 0}, "greater than 0"),
        ({"sensitivity": math.nan}, "finite"),
        ({"max_skip_share": 20}, "less than 1"),
        ({"snapshot_interval": 0.5}, "integer"),
    ],
)
def test_a_wrong_setting_says_what_to_change(settings, advice):
    with pytest.raises(ValueError, match=advice):
        GuardConfig(**settings)


def test_it_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        GuardConfig().mode = "observe"


def test_a_mapping_or_nothing_serves_as_a_config():
    assert as_config({"mode": "stop"}) == GuardConfig(mode="stop")
    assert as_config(None) == GuardConfig()


def test_every_setting_is_documented():
    assert [
        name for name in GuardConfig.model_fields if f"{name}:" not in GuardConfig.__doc__
    ] == []
