import math

import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import distributions as D
from torch import nn
from torch.nn import functional as F

from autoguard.diagnose.exceptions import numerical_fault
from autoguard.diagnose.explain import explain
from tests.diagnose.jobs import Inspected, mlp, points

GOOD = torch.tensor([[0.5, 0.25], [0.25, 0.5]])
NAN = torch.tensor([[0.5, math.nan], [math.nan, 0.5]])


def factorises(x):
    return torch.linalg.cholesky(x)


def asserts_order(boxes):
    assert (boxes[:, 1] >= boxes[:, 0]).all(), "boxes are not well formed"


def asserts_earlier_test(boxes):
    ordered = boxes[:, 1] >= boxes[:, 0]
    torch._assert(ordered.all(), "boxes are not well formed")


def raises_on_loss(x):
    loss = x.sum().item()
    if not math.isfinite(loss):
        raise FloatingPointError("training has diverged")


def asserts_shape(x):
    assert x.shape[1] == 3 and len(x) > 1, f"got {x}"


def raises_on_shape(x):
    if x.size(1) != 3:
        raise ValueError(f"got {x}")


def asserts_setting(x, mode="eval"):
    assert mode == "train"


def runs_out_of_memory(x):
    raise torch.cuda.OutOfMemoryError("no room for the NaN check")


def with_more_context(x):
    try:
        D.Normal(x, 1.0)
    except ValueError as error:
        raise ValueError("at site 'z'") from error


def fault_of(code, x):
    with pytest.raises(Exception) as caught:
        code(x)
    return numerical_fault(caught.value)


@pytest.mark.parametrize(
    ("code", "x", "value", "held"),
    [
        (lambda x: D.Normal(x, 1.0), NAN, "loc of Normal", "NaN"),
        (lambda x: D.Normal(0.0, (-400 * x).exp()), GOOD, "scale of Normal", "edge"),
        (lambda x: D.Categorical(logits=x), NAN, "logits of Categorical", "NaN"),
        (lambda x: D.Normal(0.0, 1.0).log_prob(x), NAN, "the sample of Normal", "NaN"),
        (lambda x: D.LogNormal(0.0, 1.0).log_prob(0 * x), GOOD, "the sample of LogNormal", "edge"),
        (
            lambda x: D.MultivariateNormal(x[0], 0 * x + 1),
            GOOD,
            "covariance_matrix of MultivariateNormal",
            "singular",
        ),
        (lambda x: torch.linalg.cholesky(0 * x), GOOD, "the matrix", "singular"),
        (factorises, NAN, "x", "NaN"),
        (lambda x: F.binary_cross_entropy(x, GOOD), NAN, "input", "NaN"),
        (lambda x: torch.multinomial(x, 1), NAN, "x", "NaN"),
        (lambda x: linear_sum_assignment(x.numpy()), NAN, "x", "NaN"),
        (asserts_order, NAN, "boxes", "NaN"),
        (asserts_earlier_test, NAN, "boxes", "NaN"),
        (raises_on_loss, NAN, "loss", "NaN"),
        (raises_on_loss, GOOD - math.inf, "loss", "infinity"),
        (with_more_context, NAN, "loc of Normal", "NaN"),
    ],
)
def test_a_numerical_error_says_what_and_where(code, x, value, held):
    fault = fault_of(code, x)
    assert (fault.details["value"], fault.details["held"]) == (value, held)
    assert "at test_exceptions.py:" in explain(fault, "it raised", []).seen


@pytest.mark.parametrize(
    ("code", "x"),
    [
        (lambda x: x @ torch.ones(3), NAN),
        (lambda x: {"x": x}["nan"], NAN),
        (lambda x: x[5], NAN),
        (lambda x: x.isnan(1), NAN),
        (lambda x: torch.linalg.cholesky(x[:1]), NAN),
        (lambda x: D.Normal(torch.ones(3), 1.0).log_prob(x), NAN),
        (asserts_shape, NAN),
        (raises_on_shape, NAN),
        (asserts_setting, NAN),
        (runs_out_of_memory, NAN),
        (asserts_order, GOOD),
        (asserts_order, GOOD.masked_fill(GOOD < 0.5, -math.inf)),
        (lambda x: D.Normal(0.0, x - 0.5), GOOD),
        (lambda x: D.Bernoulli(0.5).log_prob(x), GOOD),
        (lambda x: F.binary_cross_entropy(x + 1, GOOD), GOOD),
    ],
)
def test_a_bug_is_not_numerical_even_beside_a_nan(code, x):
    assert fault_of(code, x) is None


class Samples(nn.Module):
    def forward(self, x):
        return D.Normal(x.sqrt(), 1.0).rsample()


def inspect_errors(run, x, count):
    faults = []
    for _ in range(count):
        with pytest.raises(ValueError) as caught:
            run.net(x)
        faults.append(run.inspector.inspect_error(caught.value))
        run.net[0].weight.grad = torch.full((8, 4), math.nan)
        run.step(torch.tensor(math.nan))
    run.inspector.close()
    assert faults == run.faults
    return faults


def test_the_module_is_named_at_once_and_the_operation_when_it_returns():
    first, _, third = inspect_errors(Inspected(mlp(Samples())), points(0)[0], 3)
    assert (first.cause, first.module) == ("forward", "1")
    assert (third.module, third.details["operation"]) == ("1", "sqrt")
    assert "loc of Normal held NaN" in explain(third, "it raised", []).seen


def test_an_error_from_bad_input_or_bad_weights_says_so():
    run, x = Inspected(mlp(Samples())), torch.full((2, 4), math.nan)
    run.inspector.batches.append(x)
    assert inspect_errors(run, x, 1)[0].cause == "bad_input"
    run.net[0].bias.data[0] = math.nan
    with pytest.raises(ValueError) as caught:
        run.net(points(0)[0])
    fault = run.inspector.inspect_error(caught.value)
    assert (fault.cause, fault.module) == ("stored_state", "0.bias")
