import math
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import optim

import autoguard
from autoguard import AutoGuard, GuardedOptimizer, TrainingDiverged, read_log, read_metrics
from tests.helpers import (
    Job,
    actions,
    finite,
    first,
    load,
    loss_on,
    make_model,
    records,
    same,
    saved,
    spoil,
    state,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def build(**settings):
    model = make_model().eval()  # no dropout, since a checkpoint does not hold the RNG
    return model, GuardedOptimizer(optim.AdamW(model.parameters()), model, **settings)


def test_a_resumed_loop_decides_as_an_unbroken_one(log):
    def go(model, optimizer, steps):
        for index in steps:
            optimizer.zero_grad()
            loss = loss_on(model, index) * {10: math.nan, 42: 1e6, 50: math.nan}.get(index, 1)
            loss.backward()
            optimizer.step(loss=loss)
        optimizer.close()
        return [(d.step, d.action, d.message) for d in optimizer.decisions if d.step >= 40]

    unbroken, broken = build(), build(log_path=log)
    expected = go(*unbroken, range(55))
    go(*broken, range(40))
    stored = saved(*broken)
    for _ in range(2):
        resumed = load(build(log_path=log), stored)
        assert go(*resumed, range(40, 55)) == expected
        assert same(state(*resumed), state(*unbroken))
    steps = [(d.segment, d.step) for d in read_log(log)]
    assert steps == [(0, 10), (1, 42), (1, 50), (2, 42), (2, 50)]
    assert len({d.run_id for d in read_log(log)}) == 1
    assert [summary["skipped"] for summary in records(log, "summary")] == [1, 3, 3]


def test_a_checkpoint_from_any_step_of_an_incident_resumes():
    model, optimizer = build()
    train(model, optimizer, range(30))
    spoil(model, 3e4)
    for index in range(30, 44):
        train(model, optimizer, [index], nan_at={40, 41, 42})
        resumed = load(build(), saved(model, optimizer))
        after, before = (each.state_dict()["autoguard"] for each in (resumed[1], optimizer))
        assert after["state"] == before["state"]
        train(*resumed, range(index + 1, index + 6))
        assert finite(state(*resumed))
    assert first(optimizer, "rollback")


def test_optimizer_checkpoints_load_with_and_without_the_guard():
    model, optimizer = build()
    train(model, optimizer, range(3))
    plain = optim.AdamW(model.parameters())
    load([plain], saved(optimizer))
    (again,) = load([GuardedOptimizer(optim.AdamW(model.parameters()), model)], saved(plain))
    assert same(state(model, again), state(model, optimizer))


def test_a_scheduler_still_controls_the_rate_after_a_load():
    model, optimizer = build()
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.0)
    load([optimizer], saved(optimizer))
    train(model, optimizer, range(1))
    scheduler.step()
    before = state(model)
    train(model, optimizer, range(1, 2))
    assert same(state(model), before)


@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_loading_in_mid_run_forgets_the_old_snapshots_and_buffers(order):
    model, optimizer = build()
    train(model.train(), optimizer, range(4))
    parts = (model, optimizer)[::order]
    stored, expected = saved(*parts), state(model, optimizer)
    train(model, optimizer, range(4, 30))
    load(parts, stored)
    train(model, optimizer, range(4, 5))
    spoil(model)
    train(model, optimizer, range(5, 6))
    now = state(model, optimizer)
    # The buffers may have seen the first batch after the load, as a load has no hook for its end.
    assert now["model"]["1.num_batches_tracked"] in (4, 5)
    assert same(now["moments"], expected["moments"])
    assert same(now["model"]["3.weight"], expected["model"]["3.weight"])


def test_what_a_plain_loop_saves_is_finite():
    model, optimizer = build()
    train(model, optimizer, range(3))
    spoil(model)
    assert finite(saved(model, optimizer)) and actions(optimizer) == [(3, "rollback")]


@pytest.mark.parametrize(
    ("entry", "advice"), [({"version": 99}, "upgrade"), ({"version": 1, "state": "{"}, "damaged")]
)
def test_guard_state_that_cannot_be_read_says_what_to_do(entry, advice):
    _, optimizer = build()
    with pytest.raises(ValueError, match=advice):
        optimizer.load_state_dict({**optimizer.state_dict(), "autoguard": entry})


def fit(folder, *callbacks, **options):
    job = Job(20, nan_inputs={10, 50}, factors={42: 1e6}, keep_history=False)
    job.model[2].p = 0.0
    job.fit(folder, *callbacks, max_epochs=3, **options)
    return job


def test_a_resumed_trainer_decides_as_an_unbroken_one(tmp_path, log):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    unbroken = fit(tmp_path, AutoGuard(), saver, enable_checkpointing=True)
    resumed = fit(tmp_path, AutoGuard(), ckpt_path=tmp_path / "epoch=1.ckpt")
    assert same(state(resumed.model, resumed.inner), state(unbroken.model, unbroken.inner))
    decisions = read_log(log)
    assert [(d.segment, d.step) for d in decisions] == [(0, 10), (0, 42), (0, 50), (1, 42), (1, 50)]
    assert [d.message for d in decisions[1:3]] == [d.message for d in decisions[3:]]
    assert len({decision.run_id for decision in decisions}) == 1


@pytest.mark.parametrize("made_with_guard", [True, False])
def test_trainer_checkpoints_load_with_and_without_the_guard(made_with_guard, tmp_path):
    job, path = Job(4), tmp_path / "run.ckpt"
    job.fit(tmp_path, *[AutoGuard()] * made_with_guard)
    job.trainer.save_checkpoint(path)
    resumed = Job(4)
    resumed.fit(tmp_path, *[AutoGuard()] * (not made_with_guard), ckpt_path=path, max_epochs=2)
    assert resumed.inner.state[resumed.model[0].weight]["step"] == 8


def test_a_trainer_resumes_from_the_checkpoint_of_a_stop(tmp_path, log):
    with pytest.raises(TrainingDiverged):
        Job(nan_inputs={20}).fit(tmp_path, AutoGuard({"mode": "stop"}))
    Job().fit(tmp_path, AutoGuard(), ckpt_path=next(tmp_path.glob("*.ckpt")))
    assert [summary["outcome"] for summary in records(log, "summary")] == ["stopped", "finished"]


SCRIPT = """
import os, signal, sys, torch
from autoguard import GuardedOptimizer

def run(ending):
    model = torch.nn.Linear(2, 1)
    global optimizer
    inner = torch.optim.SGD(model.parameters())
    optimizer = GuardedOptimizer(inner, model, log_path=f"{ending}.jsonl")
    for step in range(6):
        loss = model(torch.ones(2)).sum() * (float("nan") if (step, ending) == (4, "kill") else 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step(loss=loss)
    torch.save(optimizer.state_dict(), f"{ending}.pt")

os.chdir(sys.argv[1])
torch.set_num_threads(1)
GuardedOptimizer(torch.optim.SGD([torch.ones(1)])).state_dict()  # forks share the slow imports
for ending in ("kill", "crash", "exit"):
    if os.fork() == 0:
        run(ending)
        if ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if ending == "crash":
            raise KeyError
        if os.fork():  # as a loader's worker is; it must not write a summary of its own
            os.wait()
        sys.exit()
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_every_way_for_a_process_to_end_leaves_a_log_that_opens(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path],
        cwd=Path(autoguard.__file__).parents[1],
        capture_output=True,
        text=True,
    )
    assert done.stdout.split() == [str(-signal.SIGKILL), "1", "0"], done.stderr
    outcomes = {
        path.stem: [summary["outcome"] for summary in records(path, "summary")]
        for path in tmp_path.glob("*.jsonl")
    }
    assert outcomes == {"kill": [], "crash": ["interrupted"], "exit": ["finished"]}
    assert done.stderr.count("autoguard: finished: 6 steps") == 1
    assert [decision.step for decision in read_log(tmp_path / "kill.jsonl")] == [4]
    assert len(read_metrics(tmp_path / "kill.jsonl")) == 6
    assert "autoguard" in torch.load(tmp_path / "kill.pt", weights_only=True)
