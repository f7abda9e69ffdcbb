import pytest
import torch

from tests.diagnose.jobs import ENTRIES


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)


@pytest.fixture(params=ENTRIES)
def entry(request):
    return request.param
