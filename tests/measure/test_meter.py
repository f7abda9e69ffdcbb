import math

import pytest
import torch
from torch import nn

from autoguard.measure.meter import Meter


@pytest.fixture
def params():
    param = nn.Parameter(torch.zeros(2))
    param.grad = torch.tensor([3.0, 4.0])
    return [param]


def read(meter, params, scale=None):
    return meter.read(meter.true_norm(0, params, scale), [torch.tensor([0.5]), 0.25], scale)


def test_losses_are_averaged(params):
    meter = Meter()
    meter.observe(torch.tensor([1.0]))
    meter.observe(2)
    reading = read(meter, params)
    assert (reading.loss, reading.grad_norm, reading.rates) == (1.5, 5.0, [0.5, 0.25])


def test_the_loss_scale_is_taken_out(params):
    reading = read(Meter(), params, torch.tensor([4.0]))
    assert (reading.grad_norm, reading.scale) == (1.25, 4.0)


def test_the_norm_is_the_one_before_clipping(params):
    meter = Meter()
    assert meter.clip(0, params, 1.0).item() == 5.0
    assert read(meter, params).grad_norm == 5.0
    assert params[0].grad.norm() == pytest.approx(1.0)


def test_a_nan_that_comes_after_an_early_look_is_seen(params):
    meter = Meter()
    meter.note_early(0, meter.own_norm(params), final=False)
    params[0].grad[0] = math.nan
    assert math.isnan(read(meter, params).grad_norm)


def test_a_loss_tensor_that_is_reused_is_read_as_it_was(params):
    meter, static = Meter(), torch.zeros(())
    for value in (1.0, 2.0, 9.0):
        meter.observe(static.fill_(value))
    assert read(meter, params).loss == 4.0


def test_a_gradient_that_turns_sparse_is_still_measured(params):
    meter = Meter()
    assert read(meter, params).grad_norm == 5.0
    params[0].grad = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (2,), check_invariants=True)
    assert read(meter, params).grad_norm == 3.0
