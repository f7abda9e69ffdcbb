import pytest

from benchmarks.overhead import launches
from benchmarks.overhead.models import resnet50


@pytest.mark.parametrize("fp16", [False, True])
def test_no_healthy_step_launches_once_a_tensor(fp16):
    model = resnet50(width=2)
    assert len(list(model.buffers())) == 159
    counts = launches.count(model, fp16, steps=60)  # snapshots, audits and samples are among them
    totals = sorted(step.total() for step in counts)
    assert totals[len(totals) // 2] <= 26 and totals[-1] < 80, max(counts, key=lambda c: c.total())
