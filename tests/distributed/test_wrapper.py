"""The wrapper on several ranks. Each body runs on every rank."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.utils._python_dispatch import TorchDispatchMode

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged, read_log, read_metrics
from tests.distributed import jobs
from tests.distributed.jobs import LAYOUTS, Job, agreed, ranks_for
from tests.distributed.launch import LOOPBACK, free_port, gather, on_ranks
from tests.helpers import assert_same

MORE_LAYOUTS = ["fsdp1 unsharded", "fsdp1 hybrid", "fsdp2 and tp", "tp and sequence"]
SETTLED = 24  # steps, after which the guard knows what is normal


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace and "wait" not in op.name():
            self.seen.append(op.name())
        return op(*args, **kwargs or {})


def first_metrics(job, log):
    job.optimizer.close()
    dist.barrier()
    row = read_metrics(log)[0]
    return row.loss, row.grad_norm


def last_rank(layout):
    """The rank to be named for a bad batch; none where all ranks see the same one."""
    return None if layout == "tp" else dist.get_world_size() - 1


@pytest.mark.parametrize("layout", LAYOUTS + MORE_LAYOUTS)
@on_ranks(ranks_for)
def test_idle_is_identical_and_the_norm_is_true(layout, log):
    guarded, plain = Job(layout, log_path=log).train(10), Job(layout, guarded=False).train(10)
    assert guarded.optimizer.decisions == []
    assert_same(guarded.state(), plain.state())
    assert first_metrics(guarded, log) == pytest.approx(jobs.reference(layout), rel=1e-5)


@on_ranks(2)
def test_the_norm_is_true_when_fsdp1_is_not_the_given_model(log):
    job = Job("fsdp1 unsharded", model=None, log_path=log).train(1)
    assert first_metrics(job, log) == pytest.approx(jobs.reference(job.layout), rel=1e-5)


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp1", "tp", "hsdp"])
@on_ranks(ranks_for)
def test_a_healthy_step_takes_one_collective(layout):
    guarded, plain = Job(layout).train(1), Job(layout, guarded=False).train(1)
    for _ in range(8):  # long enough for snapshots and samples of the update
        seen = []
        for job in (guarded, plain):
            loss = job.backward()
            with Collectives() as collectives:
                job.step(loss)
            seen.append(collectives.seen)
        assert seen[0] == ["c10d::allreduce_", *seen[1]], seen


@pytest.mark.parametrize("layout", ["zero", "fsdp2", "fsdp1", "tp"])
@on_ranks(2)
def test_a_snapshot_holds_only_the_own_shard(layout):
    job = Job(layout).train(1)
    store = job.optimizer._engine._run.store
    with Collectives() as collectives:
        store.release_spare()
        before = store.nbytes
        store.take(-1)
        store.finish()
    own = sum(tensor.nbytes for tensor in job.state())
    assert collectives.seen == []
    assert store.nbytes - before == own < 3 * sum(p.nbytes for p in jobs.Net().parameters())


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(ranks_for)
def test_a_bad_batch_on_one_rank_is_skipped_by_all(layout, log):
    job = Job(layout, log_path=log).train(SETTLED)
    for fault in (jobs.nan_input, jobs.wild_target):
        before = job.state()
        assert_same(job.train(1, fault).state(), before)
        job.train(4)
    rank = last_rank(layout)
    expected = [(SETTLED, "skip", rank), (SETTLED + 5, "skip", rank)]
    assert agreed(job.optimizer.decisions) == expected, job.optimizer.decisions
    job.assert_sound()
    assert [(d.step, d.action, d.rank) for d in read_log(log)] == expected


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
@on_ranks(2)
def test_a_gradient_spike_on_one_rank_is_clipped_by_all(layout):
    def spike(ids, x, y):
        handles.append(job.model.down.register_forward_hook(magnify))
        return ids, x, y

    def magnify(module, args, output):
        output.register_hook(lambda grad: grad * 200)
        handles.pop().remove()

    job, handles = Job(layout).train(SETTLED), []
    if layout == "ddp":
        job.model.down = job.model.module.down
    job.train(1, spike)
    assert [d[:2] for d in agreed(job.optimizer.decisions)] == [(SETTLED, "tighten_clip")]
    norm = job.optimizer.clip_grad_norm_(math.inf)
    norm = norm.full_tensor() if layout == "fsdp2" else norm
    assert norm.item() == pytest.approx(job.optimizer.decisions[0].clip_after, rel=1e-3)
    job.assert_sound()


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(ranks_for)
def test_a_corrupted_weight_on_one_rank_rolls_all_back_exactly(layout):
    job, past = Job(layout), []
    for value in (math.nan, 3e6) if layout in ("ddp", "fsdp2") else (math.nan,):
        for _ in range(SETTLED):
            past.append(job.state())
            job.train(1)
        job.spoil_a_weight(value)
        known = len(job.optimizer.decisions)
        while not (found := [d for d in job.optimizer.decisions[known:] if d.action == "rollback"]):
            assert job.steps < 3 * SETTLED, job.optimizer.decisions
            past.append(job.state())
            job.train(1)
        assert_same(job.state(), past[found[0].evidence["to_step"]])
        job.assert_sound()
    job.train(6).assert_sound()
    decisions = agreed(job.optimizer.decisions)
    assert decisions[0] == (SETTLED, "rollback", dist.get_world_size() - 1), decisions
    assert "undo_rollback" not in [action for _, action, _ in decisions]


@pytest.mark.parametrize(("layout", "snapshots"), [("ddp", 0), ("ddp", 1), ("fsdp1", 1)])
@on_ranks(2)
def test_snapshots_that_one_rank_lacks_are_given_up_by_all(layout, snapshots):
    size = sum(tensor.nbytes for tensor in Job(layout, guarded=False).train(1).state())
    config = GuardConfig(snapshot_memory_gb=snapshots * size / 2**30 if dist.get_rank() else 1)
    job = Job(layout, config=config).train(SETTLED)
    job.spoil_a_weight(math.nan)
    if snapshots:
        job.train(8).assert_sound()
    else:
        with pytest.raises(TrainingDiverged):
            job.train(8)
    actions = [action for _, action, _ in agreed(job.optimizer.decisions)]
    assert job.optimizer.decisions[0].reason == "snapshot_memory"
    assert ("rollback" if snapshots else "stop") in actions


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2", "fsdp1", "fsdp1 original", "tp"])
@on_ranks(2)
def test_the_users_clipping_works_and_hides_nothing(layout, log):
    guarded, plain = Job(layout, log_path=log), Job(layout, guarded=False)
    loss = guarded.backward()
    guarded.optimizer.clip_grad_norm_(0.01)
    plain.backward()
    true = jobs.reference(layout)
    for ours, theirs in zip(guarded.params, plain.params, strict=True):
        if ours.grad is not None:
            expected = jobs.local(theirs.grad) * 0.01 / true[1]
            torch.testing.assert_close(jobs.local(ours.grad), expected, rtol=1e-4, atol=0)
    guarded.step(loss)
    assert first_metrics(guarded, log) == pytest.approx(true, rel=1e-5)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1"])
@on_ranks(2)
def test_a_loss_scaler_keeps_its_job(layout, log):
    def overflow_on_one_rank(job):
        loss = job.backward()
        if dist.get_rank() or layout == "ddp":
            jobs.local(job.params[0].grad).view(-1)[0] = math.inf
        job.step(loss)

    kind = ShardedGradScaler if layout == "fsdp1" else torch.amp.GradScaler
    guarded = Job(layout, scaler=kind("cpu", init_scale=1024.0), log_path=log)
    plain = Job(layout, guarded=False, scaler=kind("cpu", init_scale=1024.0))
    for job in (guarded, plain):
        overflow_on_one_rank(job.train(3))
        job.train(3)
    assert_same(guarded.state(), plain.state())
    assert gather(guarded.scaler.get_scale()) == [512.0, 512.0]
    assert_same(guarded.train(1, jobs.nan_input).state(), plain.state())
    assert agreed(guarded.optimizer.decisions) == [(7, "skip", 1)]
    assert first_metrics(guarded, log) == pytest.approx(jobs.reference(layout), rel=1e-5)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp1 original"])
@on_ranks(2)
def test_distributed_checkpoint_resumes(layout, tmp_path):
    def content(job):
        model, optimizer = get_state_dict(job.model, job.optimizer)
        guard = job.optimizer.state_dict()["autoguard"]  # which get_state_dict drops
        return {"model": model, "optimizer": optimizer, "autoguard": guard}

    first = Job(layout).train(4).train(1, jobs.nan_input).train(2)
    dcp.save(content(first), checkpoint_id=tmp_path)
    second = Job(layout)
    dcp.load(saved := content(second), checkpoint_id=tmp_path)
    model, optimizer = second.model, second.optimizer
    set_state_dict(
        model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
    )
    optimizer.load_state_dict({**optimizer.state_dict(), "autoguard": saved["autoguard"]})
    second.steps = first.steps
    for job in (first, second):
        job.train(2).train(1, jobs.nan_input).train(1)
    assert_same(second.state(), first.state())
    assert agreed(second.optimizer.decisions) == [(9, "skip", 1)]


@on_ranks(2)
def test_the_dry_step_of_a_checkpoint_after_a_rollback_to_the_start_is_not_judged():
    job = Job("ddp").train(1)
    job.spoil_a_weight(math.nan)
    job.train(1).optimizer.zero_grad()
    before = job.optimizer.state_dict()
    assert not before["state"]
    assert get_state_dict(job.model, job.optimizer)[1]["state"]
    assert job.optimizer.state_dict()["autoguard"] == before["autoguard"]


@pytest.mark.parametrize("layout", ["ddp", "zero", "fsdp2", "fsdp1", "tp"])
@on_ranks(ranks_for)
def test_a_stop_raises_on_every_rank_and_leaves_a_checkpoint(layout, log):
    config = GuardConfig(max_skip_share=0.02)
    job = Job(layout, config=config, log_path=None if dist.get_rank() else log).train(8)
    with pytest.raises(TrainingDiverged) as caught:
        job.train(100, jobs.nan_input)
    error = caught.value
    assert agreed(job.optimizer.decisions)[-1] == (error.step, "stop", last_rank(layout))
    assert gather(error.diagnosis.cause) == ["bad_input"] * dist.get_world_size()
    assert torch.load(error.batch_path, weights_only=True)["args"][1].isnan().all()
    records = [json.loads(line) for line in log.read_text().splitlines()]
    assert [record["kind"] for record in records].count("start") == 1
    job.assert_sound()
    saved = torch.load(error.checkpoint_path, weights_only=True)
    fresh = Job(layout)
    fresh.model.load_state_dict(saved["model"])
    fresh.optimizer.load_state_dict(saved["optimizer"])
    assert_same(fresh.state(), job.state())


@pytest.mark.parametrize(("layout", "step"), [("ddp", 0), ("ddp", 3), ("fsdp2", 3), ("fsdp1", 0)])
@on_ranks(2)
def test_ids_out_of_range_on_one_rank_stop_all(layout, step, log):
    job = Job(layout, log_path=log).train(step)
    with pytest.raises(TrainingDiverged) as caught:
        job.train(1, jobs.large_ids)
    diagnosis = caught.value.diagnosis
    assert (diagnosis.cause, diagnosis.details["rank"]) == ("ids_out_of_range", 1)
    assert diagnosis.details["rows"] == jobs.TOKENS
    assert Path(caught.value.checkpoint_path).exists()


@on_ranks(2)
def test_a_rank_without_gradients_or_a_loss_still_acts_with_the_others():
    model = torch.nn.Linear(1, 1)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model)
    for value in (1.0, 1.0, math.nan, 1.0):
        optimizer.zero_grad()
        if dist.get_rank():
            (loss := model(torch.tensor([value])).square().sum()).backward()
            optimizer.observe(loss)
        optimizer.step()
    assert agreed(optimizer.decisions) == [(2, "skip", 1)]


@on_ranks(2)
def test_rates_that_differ_between_ranks_give_the_same_decisions():
    job = Job("fsdp1").train(SETTLED)
    job.inner.param_groups[0]["lr"] *= 1e4 if dist.get_rank() else 1
    job.train(12)
    assert agreed(job.optimizer.decisions)


@on_ranks(4)
def test_each_process_group_has_a_guard_of_its_own(tmp_path):
    group, _ = dist.new_subgroups(2)
    team = dist.get_rank() // 2
    log = tmp_path / f"{team}.jsonl"
    job = Job("ddp", group=group, model=None, process_group=group, log_path=log)
    inferred = Job("ddp", group=group)
    for each in (job, inferred):
        each.train(4 + team).train(1, jobs.nan_input)
        assert [(d.step, d.rank) for d in each.optimizer.decisions] == [(5, 1)] * team
    dist.barrier()
    assert len(read_log(log)) == team


def test_the_torchrun_example_runs(tmp_path):
    root = Path(__file__).parents[2]
    script = root / "examples" / "torchrun_ddp.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    environment["PYTHONPATH"] = str(root)
    subprocess.run([*torchrun, script, "--out", tmp_path], check=True, timeout=250, env=environment)
    assert [(d.action, d.rank) for d in read_log(tmp_path / "decisions.jsonl")] == [("skip", 1)]
