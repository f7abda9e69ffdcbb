"""Each private name that snapshots and measurements use. FSDP1's is in `tests/distributed`."""

import torch

from autoguard import upstream, upstream_state


def test_same_version_takes_back_the_count_of_writes():
    tensor = torch.zeros(1)
    with upstream_state.same_version(tensor):
        tensor.add_(1)
    assert (upstream.version(tensor), tensor.item()) == (0, 1)


def test_the_foreach_operations_work_in_place():
    tensors = [torch.ones(1), torch.ones(1)]
    upstream_state.foreach_multiply(tensors, torch.tensor(3.0))
    upstream_state.foreach_zero(tensors[:1])
    assert tensors == [0, 3]
