import math
from functools import partial

import pytest

from autoguard import GuardConfig, TrainingDiverged, read_metrics
from tests.helpers import ENTRIES, FUSED, OPTIMIZERS, Job, actions, finite, first, records, same

pytestmark = pytest.mark.parametrize("entry", ENTRIES)
fused_or_plain = pytest.mark.parametrize(
    "optimizer", [OPTIMIZERS["AdamW"], FUSED], ids=["plain", "fused"]
)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "fp16"])
@fused_or_plain
def test_idle_means_identical(entry, optimizer, precision, tmp_path):
    make = partial(Job, 10, optimizer, precision=precision, keep_history=False)
    guarded = make().run(entry, tmp_path)
    assert guarded.guard.decisions == []
    assert same(guarded.end, make().run(entry, tmp_path, guarded=False).end)


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "fp16"])
@fused_or_plain
def test_skips_and_rollbacks_are_exact(entry, optimizer, precision, tmp_path):
    job = Job(34, optimizer, nan_inputs={5}, spoil_at={30: math.nan}, precision=precision)
    job.run(entry, tmp_path)
    assert actions(job.guard)[:2] == [(5, "skip"), (30, "rollback")]
    assert same(job.history[6], job.history[5])
    assert same(job.history[31], job.history[first(job.guard, "rollback").evidence["to_step"]])
    assert finite(job.end)


@pytest.mark.parametrize("mode", ["protect", "observe"])
@fused_or_plain
def test_routine_overflows_are_left_to_the_scaler(entry, optimizer, mode, tmp_path, log):
    make = partial(Job, 20, optimizer, precision="fp16", first_scale=2.0**21)
    guarded = make().run(entry, tmp_path, config=GuardConfig(mode=mode))
    plain = make().run(entry, tmp_path, guarded=False)
    assert guarded.guard.decisions == []
    assert same(guarded.end, plain.end)
    assert guarded.scaler.get_scale() == plain.scaler.get_scale() < 2.0**21
    (summary,) = records(log, "summary")
    assert summary["overflowed"] == 21 - math.log2(plain.scaler.get_scale())


@pytest.mark.parametrize("clip", [None, 0.05])
@fused_or_plain
def test_logged_norms_are_true_norms(entry, optimizer, clip, tmp_path):
    if entry == "callback" and optimizer is FUSED:
        clip = None  # Lightning refuses to clip for a fused optimizer
    make = partial(Job, 6, optimizer, accumulate=2, clip=clip, precision="fp16")
    guarded = make().run(entry, tmp_path)
    assert same(guarded.end, make().run(entry, tmp_path, guarded=False).end)
    Job(2, accumulate=2).run("wrapper", tmp_path / "fp32.jsonl")
    expected, logged = read_metrics(tmp_path / "fp32.jsonl")[0], read_metrics(tmp_path)[0]
    assert logged.grad_norm == pytest.approx(expected.grad_norm, rel=0.02)
    assert logged.loss == pytest.approx(expected.loss, rel=0.02)


@fused_or_plain
def test_the_scale_survives_150_nan_losses(entry, optimizer, tmp_path):
    job = Job(175, optimizer, nan_inputs=range(15, 165), precision="fp16", keep_history=False)
    job.run(entry, tmp_path, config=GuardConfig(max_skip_share=0.9))
    assert job.scaler.get_scale() >= 1024 / 32
    assert finite(job.end) and job.end["moments"][0][0]["step"] >= 20


def test_a_stop_leaves_a_usable_scale(entry, tmp_path):
    job = Job(100, nan_inputs=range(15, 100), precision="fp16", keep_history=False)
    with pytest.raises(TrainingDiverged):
        job.run(entry, tmp_path, config=GuardConfig(max_skip_share=0.05))
    assert job.scaler.get_scale() == 1024 and finite(job.end)


def test_every_change_of_the_scale_is_a_decision(entry, tmp_path):
    job = Job(30, nan_inputs=range(15, 23), precision="fp16", keep_history=False)
    job.run(entry, tmp_path)
    changes = [d.evidence for d in job.guard.decisions if d.action == "rescale"]
    raised = math.prod(change["scale_after"] / change["scale_before"] for change in changes)
    assert changes and job.scaler.get_scale() == 1024 / 2**8 * raised
