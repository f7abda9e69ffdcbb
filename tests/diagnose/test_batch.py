import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autoguard.diagnose.explain import explain
from tests.diagnose.jobs import Inspected, classify, has_hooks, mlp, points


def spoilt(period, value=math.nan):
    def data(step):
        x, y = points(step)
        if step % period == 0:
            x[[3, 11], 1] = value
        return x, y

    return data


def test_a_frameworks_batch_is_named_at_once():
    def loss(net, batch):
        run.inspector.batches += [{"x": points(0)[0]}, {"x": batch[0], "y": batch[1]}]
        return classify(net, batch)

    run = Inspected(mlp())
    run.train(loss, steps=1, data=spoilt(1))
    evidence = run.inspector.evidence(run.faults[0])
    assert (evidence["origin"], evidence["input"]) == ("bad_input", "batch['x']")
    assert (evidence["rows"], evidence["micro_batch"]) == ([3, 11], 1)
    assert "batch['x'] already held non-finite values, in rows 3, 11" in (
        explain(run.faults[0], "it went wrong", []).seen
    )


def test_a_plain_loop_names_the_rows_when_they_come_back():
    run = Inspected(mlp()).train(steps=61, data=spoilt(30))
    named = [run.inspector.evidence(fault).get("rows") for fault in run.faults]
    assert named == [None, [3, 11], [3, 11]]
    assert run.faults[1].details["input"] == "input"  # as `nn.Sequential.forward` calls it
    assert not has_hooks(run.net)


def test_minus_infinity_in_a_feature_is_bad_input():
    fault = Inspected(mlp()).train(data=spoilt(1, -math.inf)).faults[-1]
    assert (fault.cause, fault.details["rows"]) == ("bad_input", [3, 11])


def test_targets_that_the_model_never_sees():
    targets = spoilt(1)(0)[0]
    run = Inspected(nn.Linear(4, 4)).train(lambda net, b: F.mse_loss(net(b[0]), targets))
    fault = run.faults[-1]
    assert (fault.cause, fault.details["rows"]) == ("bad_input", [3, 11])
    assert "mse_loss" in fault.details["input"]


@pytest.mark.parametrize(
    ("config", "count"), [({}, 3), ({"save_batch": False}, 0), ({"max_batch_mb": 1e-4}, 0)]
)
def test_the_first_few_skipped_batches_are_kept(config, count):
    run = Inspected(mlp(), **config).train(steps=6, data=spoilt(1))
    assert len(run.saved) == count
    for step, batch in enumerate(run.saved, start=1):
        assert torch.allclose(batch["args"][0], spoilt(1)(step)[0], equal_nan=True)
