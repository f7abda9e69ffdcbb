"""The promises of one process, for every optimizer and through both entry points."""

import math
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from autoguard import GuardConfig, TrainingDiverged, read_log, read_metrics
from autoguard.record.incidents import find_incidents
from autoguard.record.segments import Segments
from tests.helpers import ENTRIES, OPTIMIZERS, Job, actions, finite, first, records, same

pytestmark = pytest.mark.parametrize("entry", ENTRIES)
every_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=list(OPTIMIZERS))
DECAY = partial(lr_scheduler.ExponentialLR, gamma=0.99)


@every_optimizer
def test_idle_means_identical(entry, optimizer, tmp_path):
    plain, guarded = (
        Job(14, optimizer, DECAY, keep_history=False).run(entry, tmp_path, on)
        for on in (False, True)
    )
    assert guarded.guard.decisions == []
    assert same(guarded.end, plain.end)
    assert same(guarded.rng, plain.rng)


@every_optimizer
def test_a_skip_changes_nothing_but_the_schedule(entry, optimizer, tmp_path):
    job = Job(12, optimizer, DECAY, nan_inputs={0, 9}).run(entry, tmp_path)
    assert actions(job.guard) == [(0, "skip"), (9, "skip")]
    assert same(job.history[1], job.history[0])
    assert same(job.history[10], job.history[9])
    assert finite(job.end) and not same(job.end, job.history[10])
    group = job.inner.param_groups[0]
    assert group["lr"] == pytest.approx(group["initial_lr"] * 0.99**12)


@every_optimizer
def test_a_rollback_is_exact_and_logged(entry, optimizer, tmp_path, log):
    job = Job(36, optimizer, spoil_at={30: math.nan})
    addresses = [param.data_ptr() for param in job.model.parameters()]
    heard = []
    job.run(entry, tmp_path, on_decision=heard.append)
    rollback = first(job.guard, "rollback")
    assert rollback.step == 30 and rollback.evidence["to_step"] > 0
    assert same(job.history[31], job.history[rollback.evidence["to_step"]])
    assert [param.data_ptr() for param in job.model.parameters()] == addresses
    assert finite(job.end) and not same(job.end, job.history[31])
    assert heard == job.guard.decisions
    logged = read_log(log)
    assert [(d.step, d.action, d.message) for d in logged] == [
        (d.step, d.action, d.message) for d in heard
    ]
    assert math.isnan(logged[0].evidence["loss"]) and logged[0].lr_before > 0


@every_optimizer
def test_decisions_are_scale_free(entry, optimizer, tmp_path):
    def run(factor):
        job = Job(20, optimizer, nan_inputs={8}, factors={18: 1e6}, keep_history=False)
        # The guard sees the scaled values, and the optimizer does not.
        job.shape_loss = lambda loss, index: loss * factor
        job.optimizer = lambda params: _unscaling(optimizer(params), factor)
        return actions(job.run(entry, tmp_path).guard)

    assert run(1024.0) == run(1.0) == [(8, "skip"), (18, "skip")]


def _unscaling(optimizer, factor):
    plain_step = optimizer.step

    def unscale(loss):
        for param in optimizer.param_groups[0]["params"]:
            param.grad /= factor
        return loss if loss is None else loss / factor

    optimizer.step = lambda closure=lambda: None: plain_step(lambda: unscale(closure()))
    return optimizer


@every_optimizer
def test_a_hopeless_run_stops_with_trusted_weights(entry, optimizer, tmp_path, log):
    job = Job(200, optimizer, nan_inputs=range(20, 200))
    with pytest.raises(TrainingDiverged) as caught:
        job.run(entry, tmp_path, config=GuardConfig(max_skip_share=0.03))
    assert caught.value.diagnosis.cause == "bad_input"
    assert same(job.end, job.history[caught.value.restored_step])
    assert read_log(log)[-1].action == "stop"
    assert [summary["outcome"] for summary in records(log, "summary")] == ["stopped"]
    (saved,) = tmp_path.glob("*.ckpt")
    assert finite(torch.load(saved, weights_only=True))


def test_a_loss_below_zero_is_ordinary(entry, tmp_path):
    job = Job(40, shape_loss=lambda loss, index: loss - 1.2).run(entry, tmp_path)
    losses = [row.loss for row in read_metrics(tmp_path)]
    assert min(losses) < 0 < max(losses)
    assert job.guard.decisions == []


def test_observe_mode_changes_nothing(entry, tmp_path):
    make = partial(Job, 40, factors={30: 1e6})
    observed = make().run(entry, tmp_path, config=GuardConfig(mode="observe"))
    assert same(observed.end, make().run(entry, tmp_path, guarded=False).end)
    assert first(observed.guard, "skip").step == 30
    assert not any(decision.applied for decision in read_log(tmp_path))


def test_stop_mode_stops_at_the_first_fault(entry, tmp_path):
    job = Job(nan_inputs={20})
    with pytest.raises(TrainingDiverged) as caught:
        job.run(entry, tmp_path, config=GuardConfig(mode="stop"))
    assert actions(job.guard) == [(20, "stop")]
    assert same(job.end, job.history[caught.value.restored_step])


def test_a_fault_that_always_returns_is_no_endless_loop(entry, tmp_path):
    job = Job(300, spoil_at=dict.fromkeys(range(20, 300, 3), math.nan), keep_history=False)
    with pytest.raises(TrainingDiverged) as caught:
        job.run(entry, tmp_path)
    assert caught.value.step < 60 and finite(job.end)


def test_a_loss_that_grows_for_good_is_learnt(entry, tmp_path):
    job = Job(130, factors=dict.fromkeys(range(40, 130), 10.0)).run(entry, tmp_path)
    done = {decision.action for decision in job.guard.decisions}
    assert done <= {"rebaseline", "warn", "tighten_clip", "loosen_clip"}
    assert read_metrics(tmp_path)[-1].clip_norm is None
    assert not any(same(job.history[step], job.history[step + 1]) for step in range(120, 130))


@pytest.mark.parametrize(
    ("precision", "fused"), [("32-true", False), ("fp16", False), ("fp16", True)]
)
def test_one_huge_gradient_is_clipped_in_true_units(entry, precision, fused, tmp_path):
    def steepen(loss, index):
        return loss + (loss - loss.detach()) * (300.0 if index == 40 else 0.0)

    sgd = partial(torch.optim.SGD, lr=0.01, fused=fused)
    job = Job(42, sgd, shape_loss=steepen, precision=precision, first_scale=16.0)
    job.run(entry, tmp_path)
    assert actions(job.guard) == [(40, "tighten_clip")]
    before, after = (job.history[step]["model"] for step in (40, 41))
    moved = torch.cat([(after[k] - before[k]).flatten() for k in after if k.endswith("weight")])
    assert moved.norm() == pytest.approx(0.01 * job.guard.decisions[0].clip_after, rel=1e-3)


def test_the_next_accumulation_window_starts_clean(entry, tmp_path):
    job = Job(24, accumulate=3, nan_inputs={10}).run(entry, tmp_path)
    assert actions(job.guard) == [(3, "skip")]
    assert same(job.history[12], job.history[9])
    assert finite(job.end) and not same(job.history[15], job.history[12])


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"clip": 0.05}], ids=str)
def test_accumulation_and_clipping_keep_the_bits_and_log_raw_values(entry, options, tmp_path):
    guarded = Job(12, **options).run(entry, tmp_path)
    assert same(guarded.end, Job(12, **options).run(entry, tmp_path, guarded=False).end)
    twin = Job(optimizer=partial(torch.optim.SGD, lr=0.0), steps=guarded.accumulate)
    twin.accumulate = guarded.accumulate
    twin.run("wrapper", tmp_path / "twin.jsonl")
    expected, logged = read_metrics(tmp_path / "twin.jsonl")[0], read_metrics(tmp_path)[0]
    assert logged.loss == pytest.approx(expected.loss)
    assert logged.grad_norm == pytest.approx(expected.grad_norm) and logged.grad_norm > 0.05


def test_the_summary_agrees_with_the_weights_and_the_incidents(entry, tmp_path, log):
    job = Job(80, nan_inputs={10, 15}, spoil_at={40: math.nan, 65: 3e4}).run(entry, tmp_path)
    (summary,) = records(log, "summary")
    (run,) = Segments.of(read_log(log)).by_run()
    lost = sum(summary[key] for key in ("skipped", "discarded", "held"))
    assert sum(incident.cost for incident in find_incidents(run)) == lost
    assert summary["skipped"] >= 2 and summary["discarded"] > 0
    assert summary["applied"] + summary["skipped"] + summary["held"] == summary["steps"] == 80
    assert job.end["moments"][0][0]["step"] == summary["applied"] - summary["discarded"]
    assert summary["message"].startswith("80 steps, ")


def test_a_nan_loss_with_finite_gradients_is_only_a_warning(entry, tmp_path):
    make = partial(Job, 12, shape_loss=lambda loss, index: loss + (math.nan if index == 8 else 0))
    job = make().run(entry, tmp_path)
    assert actions(job.guard) == [(8, "warn")]
    assert same(job.end, make().run(entry, tmp_path, guarded=False).end)
