"""Whatever breaks into a step leaves it whole."""

import copy
import faulthandler
import math
import random
import signal
import sys
import time
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO
from torch import optim
from torch.optim.lr_scheduler import LambdaLR
from torch.utils._python_dispatch import TorchDispatchMode

import autoguard
from autoguard import AutoGuard, GuardedOptimizer, TrainingDiverged, read_metrics
from autoguard.act.buffers import Buffers
from autoguard.act.snapshots import Snapshots
from autoguard.decide.policy import Policy
from autoguard.diagnose.audit import Audit
from autoguard.diagnose.inspector import Inspector
from autoguard.engine.edits import TrainedWeights
from autoguard.measure.meter import Meter
from autoguard.measure.movement import Movement
from autoguard.record.recorder import Recorder
from tests.helpers import (
    Job,
    Module,
    actions,
    clone,
    finite,
    first,
    load,
    loss_on,
    make_model,
    make_trainer,
    records,
    same,
    saved,
    spoil,
    state,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PACKAGE = str(Path(autoguard.__file__).parent)


def build(**settings):
    model = make_model()
    model[2].p = 0.0
    return model, GuardedOptimizer(optim.AdamW(model.parameters(), lr=0.01), model, **settings)


def weights(model):
    return clone(list(model.parameters()))


@contextmanager
def handling(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def signal_at_call(count, number):
    """Sends the signal as the guard makes its `count`th function call."""

    def note(frame, event, _):
        nonlocal count
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            count -= 1
            if not count:
                signal.raise_signal(number)

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("seed", range(3))
def test_interrupts_saves_and_resumes_at_random_points(seed):
    """An interrupted step is whole or not begun, so the run is that of an unbroken twin."""
    chance, saves = random.Random(seed), []
    damage = {40: math.nan, 60: 50.0, 85: 1e4}
    (model, optimizer), (twin, twins) = build(), build()

    def step(model, optimizer, index, signalled=None):
        optimizer.zero_grad()
        (loss := loss_on(model, index) * (math.nan if index == 20 else 1)).backward()
        with signalled or nullcontext():
            optimizer.step(loss=loss, recompute=partial(loss_on, model, index))

    with (
        handling(signal.SIGINT, signal.default_int_handler),
        handling(signal.SIGTERM, lambda *_: saves.append(saved(model, optimizer))),
    ):
        for index in range(100):
            for each in (model, twin) if index in damage else ():
                each[3].weight.data[0, 0] = damage[index]
            # A save would notice the damage sooner than the twin does.
            quiet = not any(0 <= index - at < 5 for at in damage)
            number = chance.choice([signal.SIGINT, signal.SIGTERM if quiet else signal.SIGINT])
            when = int(2 ** chance.uniform(0, 9))
            with suppress(KeyboardInterrupt):
                step(model, optimizer, index, signal_at_call(when, number))
            if optimizer._engine.step == index:  # it had not begun, and is made again
                loss = loss_on(copy.deepcopy(model), index) * (math.nan if index == 20 else 1)
                optimizer.step(loss=loss, recompute=partial(loss_on, model, index))
            step(twin, twins, index)
            assert same(weights(model), weights(twin)), index
        optimizer.close()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert actions(optimizer) == actions(twins) and first(optimizer, "rollback")
    assert len(saves) > 10
    for stored in chance.sample(saves, 4):
        resumed = load(build(), stored)
        train(*resumed, range(100, 110))
        assert loss_on(resumed[0], 0) < 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("place", ["update", "take", "restore"])
def test_an_exception_in_every_update_snapshot_or_rollback(place, error, monkeypatch):
    def once_each(original):
        def call(*args, **kwargs):
            armed.append(None)
            if len(armed) % 2 and (place != "take" or len(armed) == 1):
                raise error
            return original(*args, **kwargs)

        return call

    (model, optimizer), armed = build(), []
    train(model, optimizer, range(1))
    owner, name = (optimizer._inner, "step") if place == "update" else (Snapshots, place)
    monkeypatch.setattr(owner, name, once_each(getattr(owner, name)))
    for index in range(1, 60):
        if index == 50:
            spoil(model)
        with suppress(error):
            train(model, optimizer, [index])
    assert armed and first(optimizer, "rollback").step == 50
    assert finite(state(model, optimizer)) and loss_on(model, 0) < 2


class Raising(TorchDispatchMode):
    """Raises at the `count`th operation on a tensor."""

    def __init__(self, count, error):
        super().__init__()
        self.count, self.error = count, error

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count -= 1
        if not self.count:
            raise self.error
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("seed", range(4))
def test_exceptions_at_random_operations_never_cost_the_rollback(seed):
    chance, (model, optimizer) = random.Random(seed), build()
    for index in range(100):
        if index in (50, 80):
            model[3].weight.data[0, 0] = math.nan if index != 80 else 1e4
        optimizer.zero_grad()
        (loss := loss_on(model, index)).backward()
        # Adam itself does not survive an exception while it makes its state.
        count = chance.randrange(1, 150) if optimizer.state else 0
        with suppress(KeyboardInterrupt), Raising(count, KeyboardInterrupt):
            optimizer.step(loss=loss, recompute=partial(loss_on, model, index))
    train(model, optimizer, range(100, 110))
    assert finite(state(model, optimizer)) and loss_on(model, 0) < 2, actions(optimizer)
    assert not {"internal_error", "snapshot_memory"} & {d.reason for d in optimizer.decisions}


def cut_run():
    model = make_model()
    optimizer = GuardedOptimizer(optim.SGD(model.parameters(), lr=0.01), model)
    scheduler = LambdaLR(optimizer, lambda index: 1.0 if index < 30 else 1e4)
    for index in range(50):
        train(model, optimizer, [index])
        scheduler.step()
    return model, optimizer


def test_a_save_holds_the_rate_in_use_even_from_a_signal_handler_and_says_so_once(caplog):
    (model, optimizer), saves = cut_run(), []
    optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    with handling(signal.SIGTERM, lambda *_: saves.append(optimizer.state_dict())):
        train(model, optimizer, [50, 51])
    in_use = first(optimizer, "lower_lr").lr_after
    assert saves[0]["param_groups"][0]["lr"] == pytest.approx(in_use)
    assert caplog.text.count("holds the lowered learning rate") == 1
    resumed = GuardedOptimizer(optim.SGD(model.parameters()), model)
    resumed.load_state_dict(saves[0])
    assert resumed.param_groups[0]["lr"] == optimizer.param_groups[0]["lr"] == pytest.approx(100)


def test_lightning_saves_the_rate_in_use_and_resumes_at_the_scheduled_one(tmp_path):
    def job():
        return Job(50, partial(optim.SGD, lr=0.01), partial(LambdaLR, lr_lambda=schedule))

    def schedule(index):
        return 1e4 if index >= 30 else 1.0

    (old := job()).fit(tmp_path, guard := AutoGuard(), enable_checkpointing=True)
    (path,) = tmp_path.rglob("*.ckpt")
    (saved,) = torch.load(path, weights_only=True)["optimizer_states"][0]["param_groups"]
    assert saved["lr"] == pytest.approx(first(guard, "lower_lr").lr_after)
    assert old.inner.param_groups[0]["lr"] == pytest.approx(100)
    rates, new = [], job()
    note = callbacks.LambdaCallback(
        on_train_batch_start=lambda *_: rates.append(new.inner.param_groups[0]["lr"])
    )
    new.fit(tmp_path, AutoGuard(), note, ckpt_path=path, max_epochs=2)
    assert rates[0] == pytest.approx(100) and loss_on(new.model, 0) < 2


def test_a_cut_can_be_lifted_after_a_resume(log):
    model, old = cut_run()
    optimizer = GuardedOptimizer(optim.SGD(model.parameters()), model, log_path=log)
    optimizer.load_state_dict(old.state_dict())
    optimizer.lift_cut()
    train(model, optimizer, [50])
    assert "relax" in [record["action"] for record in records(log, "decision")]
    assert read_metrics(log)[0].lr == pytest.approx(100)


def test_lightnings_progress_bar_shows_a_cut_while_it_is_in_force(tmp_path):
    def look(trainer, *_):
        shown.append(trainer.progress_bar_metrics.get("autoguard/lr_cut"))
        if trainer.global_step == 48:
            job.inner.param_groups[0]["lr"] = 0.01
            guard.lift_cut()

    schedule = partial(LambdaLR, lr_lambda=lambda index: 1e4 if 30 <= index < 48 else 1.0)
    job, guard, shown = Job(50, partial(optim.SGD, lr=0.01), schedule), AutoGuard(), []
    job.fit(tmp_path, guard, callbacks.LambdaCallback(on_train_batch_end=look))
    assert shown[0] is None and 0 < shown[45] < 0.01 and shown[-1] is None


def test_an_abandoned_window_does_not_count_but_a_late_zero_grad_is_none(log):
    model, optimizer = build(log_path=log)
    optimizer.observe(math.nan)
    train(model, optimizer, [0])
    optimizer.observe(loss := loss_on(model, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    assert optimizer.decisions == [] and read_metrics(log)[1].loss == pytest.approx(loss.item())


def test_micro_batches_do_not_pile_up_on_an_accelerator(tmp_path):
    class Elsewhere(Module):
        def transfer_batch_to_device(self, index, *_):
            return index, torch.empty(4, device="meta")

        def on_train_batch_start(self, *_):
            kept = guard._engine._run.inspector.batches
            counts.append(sum(each is not None for each in kept))

        def training_step(self, data):
            return super().training_step(data[0])

    guard, counts = AutoGuard(), []
    make_trainer(tmp_path, guard, accumulate_grad_batches=8).fit(Elsewhere(Job(8)))
    assert counts == [1] * 8


def test_the_checkpoint_of_a_stop_is_whole_under_asynchronous_saving(tmp_path):
    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            time.sleep(0.05)
            super().save_checkpoint(*args, **kwargs)

    job, guard = Job(nan_inputs={5}), AutoGuard({"mode": "stop"})
    with pytest.raises(TrainingDiverged) as caught:
        job.fit(tmp_path, guard, plugins=[AsyncCheckpointIO(Slow())])
    assert finite(torch.load(caught.value.checkpoint_path, weights_only=True)["state_dict"])


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Meter, "own_norm"),
        (Movement, "measure"),
        (Audit, "screen"),
        (Audit, "find_at_start"),
        (Inspector, "check"),
        (Buffers, "save"),
        (Snapshots, "reserve"),
        (Policy, "decide"),
        (Recorder, "measure"),
        (TrainedWeights, "look"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_an_error_of_the_guards_own_never_ends_a_healthy_run(owner, name, monkeypatch, tmp_path):
    plain = Job(20, keep_history=False).run("wrapper", tmp_path, guarded=False)
    monkeypatch.delenv("AUTOGUARD_RAISE")
    monkeypatch.setattr(owner, name, lambda *_, **__: 1 / 0)
    job = Job(20, keep_history=False).run("wrapper", tmp_path)
    assert same(job.end, plain.end)
    (notice,) = job.guard.decisions
    assert notice.reason == "internal_error" and "ZeroDivisionError" in notice.message


def test_without_its_policy_the_guard_still_skips(monkeypatch, tmp_path):
    monkeypatch.delenv("AUTOGUARD_RAISE")
    monkeypatch.setattr(Policy, "decide", lambda *_: 1 / 0)
    assert finite(Job(8, nan_inputs={5}).run("wrapper", tmp_path).end)


@pytest.mark.parametrize("when", ["before the guard", "in the run"])
def test_faulthandler_still_dumps(when, tmp_path):
    with open(tmp_path / "dump", "w") as file, handling(signal.SIGUSR2, lambda *_: heard.append(1)):
        (model, optimizer), heard = build(), []
        train(model, optimizer, range(2 if when == "in the run" else 0))
        faulthandler.register(signal.SIGUSR2, file, chain=True)
        try:
            for end in (partial(train, model, optimizer, range(20)), optimizer.close):
                end()
                size = (tmp_path / "dump").stat().st_size
                signal.raise_signal(signal.SIGUSR2)
                assert (tmp_path / "dump").stat().st_size > size
        finally:
            faulthandler.unregister(signal.SIGUSR2)
    assert heard == [1, 1]
