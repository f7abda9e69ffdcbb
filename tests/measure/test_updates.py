import pytest
import torch
from torch import nn

from autoguard.measure.meter import Meter
from autoguard.measure.updates import UpdateSample


def reading_after_a_move_of_one(*values):
    params = [nn.Parameter(torch.full((16, 16), value)) for value in values]
    for param in params:
        param.grad = torch.ones_like(param)
    meter, sample = Meter(), UpdateSample(params)
    torch.optim.SGD(params, lr=1.0).step()
    meter.update_sizes[0] = sample.size()
    return meter.read(0, params, [1.0], None, False)


def test_the_weight_size_is_a_geometric_mean_from_before_the_update_without_zeros():
    reading = reading_after_a_move_of_one(2.0, 0.0, 8.0)
    assert reading.weight_size == pytest.approx(16 * 4)
    assert reading.update_size == pytest.approx(1 / 8)


def test_weights_that_are_all_zero_have_no_size():
    assert reading_after_a_move_of_one(0.0).weight_size is None
