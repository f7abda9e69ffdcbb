import pytest
import torch

from tests.diagnose.jobs import ENTRIES


@pytest.fixture(autouse=True)
def _repeatable():
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture(params=ENTRIES)
def entry(request):
    return request.param
