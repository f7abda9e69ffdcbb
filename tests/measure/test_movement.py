import pytest
import torch
from torch import nn, optim

from autoguard.measure.movement import Movement


def watch(*groups, optimizer=optim.Adam):
    """Returns a function that adds to every weight, and gives each group's move."""
    groups = [[nn.Parameter(values) for values in group] for group in groups]
    weights, movement = [weight for group in groups for weight in group], Movement()
    movement.scan([optimizer([{"params": each} for each in groups])], weights)

    def move(by):
        for weight in weights:
            weight.data += by
        return [float(each) for each in movement.measure()]

    return move


def matrix(value):
    return torch.full((16, 16), value)


def test_each_group_has_the_move_of_its_median_matrix_and_biases_do_not_count():
    move = watch([matrix(1.0), matrix(2.0), matrix(8.0), torch.zeros(16)], [matrix(4.0)])
    assert move(1.0) == pytest.approx([0.5, 0.25])
    assert move(0.0) == [0.0, 0.0]


@pytest.mark.parametrize("start", [0.0, 1e-6])
def test_weights_that_start_at_next_to_nothing_make_no_far_move_of_a_usual_one(start):
    assert watch([matrix(start)])(0.1)[0] < 0.3


@pytest.mark.parametrize(("optimizer", "share"), [(optim.Adam, 10.0), (optim.SGD, 0.1)])
def test_only_under_sgd_may_weights_that_have_grown_move_further(optimizer, share):
    move = watch([matrix(1.0)], optimizer=optimizer)
    move(99.0)
    assert move(10.0) == pytest.approx([share])
