import math

import pytest
import torch
from torch import nn

from autoguard.measure import gradients


def with_grad(grad):
    param = nn.Parameter(torch.zeros(grad.shape, dtype=grad.dtype))
    param.grad = grad
    return param


def norm_of(*params):
    return gradients.own_norm(params, 1, {})


def repeated_index():
    return torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (4,), check_invariants=True)


def test_gradients_of_every_kind_add_up():
    grads = [
        repeated_index(),
        torch.tensor([3 + 4j]),
        torch.empty(0),
        torch.tensor([2.0], dtype=torch.bfloat16),
        torch.tensor([1.0], dtype=torch.float64),
        torch.ones(1, 2, 2, 2).to(memory_format=torch.channels_last),
    ]
    norm = norm_of(nn.Parameter(torch.ones(1)), *map(with_grad, grads))
    assert norm.item() == pytest.approx(math.sqrt(9 + 25 + 4 + 1 + 8))


def test_no_gradient_is_not_a_norm_of_zero():
    assert norm_of(nn.Parameter(torch.ones(1))) is None


def test_finite_halves_have_a_finite_norm():
    assert norm_of(with_grad(torch.full((4,), 6e4, dtype=torch.float16))).item() == 1.2e5


def test_a_large_gradient_does_not_read_low():
    size = 8 * gradients.CPU_CHUNK
    grad = torch.randn(size, generator=torch.Generator().manual_seed(0))
    assert norm_of(with_grad(grad)).item() == pytest.approx(grad.double().norm().item(), rel=1e-4)


def test_the_shares_of_replicas_add_up_to_one_norm():
    share = gradients.own_norm([with_grad(torch.tensor([3.0, 4.0]))], 4, {})
    assert 4 * share.item() ** 2 == pytest.approx(25)


def test_multiply_and_discard_take_dense_and_sparse_gradients():
    dense, sparse = with_grad(torch.ones(1)), with_grad(repeated_index())
    gradients.multiply([dense, sparse], 2.0)
    assert (dense.grad.item(), sparse.grad.to_dense().sum().item()) == (2, 6)
    gradients.discard([dense, sparse])
    assert (dense.grad.item(), sparse.grad) == (0, None)
