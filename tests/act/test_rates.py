import pytest
import torch

from autoguard.act.rates import with_scaled_rates


def test_the_rate_is_lower_only_during_the_update_even_if_that_raises():
    rate = torch.tensor(1.0)
    optimizer = torch.optim.SGD([torch.ones(1)], lr=rate)
    assert with_scaled_rates(optimizer, [0.5], lambda: optimizer.param_groups[0]["lr"]) == 0.5
    with pytest.raises(ZeroDivisionError):
        with_scaled_rates(optimizer, [0.5], lambda: 1 / 0)
    assert optimizer.param_groups[0]["lr"] is rate and rate == 1
