import pytest
import torch

from autoguard.measure.ranks import _usable_device


@pytest.mark.parametrize(
    ("backends", "parameters", "expected"),
    [
        ("cuda:nccl", "cuda:3", "cuda:3"),
        ("cuda:nccl", "cpu", "cuda:1"),
        ("cpu:gloo,cuda:nccl", "cpu", "cpu"),
        ("cpu:gloo,cuda:gloo,mps:gloo", "mps:0", "cpu"),
    ],
)
def test_collectives_run_with_the_parameters_where_they_can(
    backends, parameters, expected, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert _usable_device(backends, torch.device(parameters)) == torch.device(expected)
