"""The wrapper as a torch optimizer, its bad input, and the end of its run."""

import copy
import gc
import logging
import math
import pickle
import warnings
import weakref
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged, read_log, read_metrics
from autoguard.cli import main
from tests.helpers import (
    actions,
    batch,
    finite,
    first,
    loss_on,
    make_model,
    records,
    same,
    state,
    train,
    train_with_recompute,
)

SCHEDULERS = {
    "exponential": partial(lr_scheduler.ExponentialLR, gamma=0.9),
    "one-cycle": partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=20),
    "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=20),
}


def guarded(kind=optim.AdamW, **settings):
    model = make_model()
    return model, GuardedOptimizer(kind(model.parameters(), lr=3e-3), model, **settings)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=list(SCHEDULERS))
def test_schedulers_work_built_before_or_after_wrapping(schedule, before):
    model, plain = make_model(), optim.AdamW(make_model().parameters())
    inner, reference = optim.AdamW(model.parameters()), schedule(plain)
    scheduler = schedule(inner) if before else None
    optimizer = GuardedOptimizer(inner, model)
    scheduler = scheduler or schedule(optimizer)
    for step in range(6):
        train(model, optimizer, [step], nan_at={0})
        plain.step()
        scheduler.step()
        reference.step()
    assert inner.param_groups[0]["lr"] == plain.param_groups[0]["lr"]
    assert isinstance(optimizer, optim.Optimizer) and actions(optimizer) == [(0, "skip")]


def test_a_closure_runs_once_and_every_way_of_giving_the_loss_is_the_same(tmp_path):
    calls = []

    def closure():
        calls.append(loss_on(model, 0))
        calls[-1].backward()
        return calls[-1]

    model, optimizer = guarded(log_path=tmp_path)
    with torch.no_grad():
        assert optimizer.step(closure) is calls[0]
    assert len(calls) == 1
    optimizer.step(loss=calls[0].item())
    optimizer.observe(calls[0] / 2)
    optimizer.observe(calls[0] * 1.5)
    optimizer.step()
    assert [row.loss for row in read_metrics(tmp_path)] == [pytest.approx(calls[0].item())] * 3


def test_without_model_or_loss_it_still_skips_and_says_once_what_is_lost(caplog):
    model = make_model()
    optimizer = GuardedOptimizer(optim.AdamW(model.parameters()))
    for step in range(8):
        optimizer.zero_grad()
        (loss_on(model, step) * (math.nan if step == 5 else 1)).backward()
        optimizer.step()
    assert actions(optimizer) == [(5, "skip")] and finite(state(model, optimizer))
    assert caplog.text.count("no model given") == caplog.text.count("no loss given") == 1


def test_hooks_fire_once_for_each_update():
    (model, optimizer), fired = guarded(), []
    optimizer.register_step_pre_hook(lambda *_: fired.append("pre"))
    handle = optimizer.register_step_post_hook(lambda *_: fired.append("post"))
    optimizer.register_state_dict_post_hook(lambda *_: fired.append("save"))
    optimizer.register_load_state_dict_post_hook(lambda *_: fired.append("load"))
    train(model, optimizer, range(2), nan_at={1})
    handle.remove()
    train(model, optimizer, [2])
    optimizer.load_state_dict(optimizer.state_dict())
    assert fired == ["pre", "post", "pre", "save", "load"]


@pytest.mark.parametrize("scheduled", [False, True], ids=["alone", "scheduled"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_deep_copy_trains_by_itself_and_stays_guarded(duplicate, scheduled, log):
    model, optimizer = guarded(log_path=log)
    scheduler = SCHEDULERS["exponential"](optimizer) if scheduled else None
    train(model, optimizer, range(5))
    twin_model, twin, twin_scheduler = duplicate((model, optimizer, scheduler))
    duplicate(optimizer).close()  # a copy that never trains leaves no trace in the log
    before = state(model, optimizer)
    torch.manual_seed(2)
    train(twin_model, twin, range(5, 9), nan_at={7})
    assert same(state(model, optimizer), before) and optimizer.decisions == []
    torch.manual_seed(2)
    train(model, optimizer, range(5, 9), nan_at={7})
    assert same(state(twin_model, twin), state(model, optimizer))
    assert twin_scheduler is None or twin_scheduler.optimizer is twin
    assert [(d.step, d.segment) for d in read_log(log)] == [(7, 1), (7, 0)]
    assert records(log, "summary") == []


def test_a_model_that_holds_its_wrapper_can_be_copied():
    model, model.optimizer = guarded()
    train(model, model.optimizer, range(2))
    twin = copy.deepcopy(model)
    train(twin, twin.optimizer, range(2, 4), nan_at={3})
    assert actions(twin.optimizer) == [(3, "skip")] and not same(state(twin), state(model))


def test_a_shallow_copy_shares_the_run(log):
    model, optimizer = guarded(log_path=log)
    train(model, copy.copy(optimizer), range(3), nan_at={2})
    assert actions(optimizer) == [(2, "skip")] and records(log, "summary") == []


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda m, o: o.step(loss=torch.ones(3)), ValueError, r"loss\.mean"),
        (lambda m, o: o.step(loss="1.0"), TypeError, "scalar tensor or a number"),
        (lambda m, o: o.step(torch.ones(())), TypeError, r"step\(loss=loss\)"),
        (lambda m, o: o.step(loss=1.0, recompute=torch.ones(())), TypeError, "lambda"),
        (lambda m, o: o.register_state("x", []), TypeError, "state_dict"),
        (lambda m, o: [o.register_state("x", make_model()) for _ in "ab"], ValueError, "new name"),
        (lambda m, o: GuardedOptimizer(o, m), TypeError, "only once"),
        (lambda m, o: GuardedOptimizer(m, o), TypeError, "first argument"),
        (lambda m, o: GuardedOptimizer(sgd(m), GuardConfig()), TypeError, "config="),
        (lambda m, o: GuardedOptimizer(sgd(m), m, "observe"), TypeError, "GuardConfig"),
        (lambda m, o: GuardedOptimizer(sgd(m), m, on_decision=1), TypeError, "function"),
        (lambda m, o: GuardedOptimizer(sgd(m), m, share_with=m), TypeError, "share_with"),
        (lambda m, o: GuardedOptimizer(sgd(m), m, {}, share_with=o), ValueError, "first wrapper"),
    ],
)
def test_bad_input_is_told_what_to_change(call, error, advice):
    with pytest.raises(error, match=advice):
        call(*guarded())


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.01)


def test_a_model_that_the_optimizer_does_not_train_gets_a_warning():
    with pytest.warns(UserWarning, match="shares no parameter"):
        GuardedOptimizer(sgd(make_model()), make_model())


def test_clipping_scaled_gradients_is_refused():
    (model, optimizer), scaler = guarded(), torch.amp.GradScaler("cpu")
    scaler.scale(loss_on(model, 0)).backward()
    optimizer.clip_grad_norm_(1.0)
    with pytest.raises(RuntimeError, match="scaler=scaler"):
        scaler.step(optimizer)


def test_an_unwritable_log_and_a_failing_alert_never_end_the_run(tmp_path):
    (tmp_path / "file").touch()
    model, optimizer = guarded(log_path=tmp_path / "file" / "log", on_decision=lambda _: 1 / 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, range(9), nan_at={3, 6})
    assert len(caught) == 1 and actions(optimizer) == [(3, "skip"), (6, "skip")]


def test_logging_is_not_flooded_but_the_log_is_whole(caplog, log):
    model, optimizer = guarded(log_path=log)
    train(model, optimizer, range(120), nan_at=range(0, 120, 10))
    assert len(read_log(log)) == 12
    assert sum("skipped the step" in message for message in caplog.messages) == 5


def test_a_log_is_appended_to_and_its_summary_reads_well(log, capsys):
    for _ in range(2):
        model, optimizer = guarded(log_path=log)
        train(model, optimizer, range(3), nan_at={1})
        optimizer.close()
    assert len({decision.run_id for decision in read_log(log)}) == 2
    main(["log", str(log)])
    assert capsys.readouterr().out.count("Finished: 3 steps, 1 skipped; decisions: 1 skip") == 2


def test_a_healthy_summary_is_no_warning_where_logging_is_set_up(caplog):
    model, optimizer = guarded()
    train(model, optimizer, range(2))
    with caplog.at_level(logging.INFO, "autoguard"):
        optimizer.close()
    assert (
        caplog.records[-1].levelno == logging.INFO
        and "2 steps; nothing was changed" in caplog.messages[-1]
    )


@pytest.mark.parametrize("ending", ["rollback", "stop"])
def test_dropping_the_wrapper_writes_the_summary_and_frees_everything_at_once(ending, log):
    model, optimizer = guarded(log_path=log, config={"max_rollbacks": int(ending == "rollback")})
    scheduler = SCHEDULERS["exponential"](optimizer)
    gc.disable()
    try:
        train(model, optimizer, range(3))
        engine = optimizer._engine
        parts = [weakref.ref(part) for part in (engine, engine._run.store, model[0].weight)]
        del engine
        model[0].weight.data.fill_(math.nan)
        try:
            train(model, optimizer, range(3, 5))
        except TrainingDiverged:
            assert ending == "stop"
        assert first(optimizer, ending).step == 3
        del model, optimizer, scheduler
        assert [part() for part in parts] == [None] * 3
    finally:
        gc.enable()
    assert len(records(log, "summary")) == 1


@pytest.mark.filterwarnings("error")
def test_a_wrapper_in_a_cycle_still_writes_its_summary(log):
    model, optimizer = guarded(log_path=log)
    model.optimizer = optimizer
    train(model, optimizer, range(3))
    alive = weakref.ref(model)
    del model, optimizer
    gc.collect()
    assert alive() is None and [s["steps"] for s in records(log, "summary")] == [3]


def test_a_shared_guard_ends_with_its_last_wrapper(log):
    (_, one), model = guarded(log_path=log), nn.Linear(4, 1)
    other = GuardedOptimizer(sgd(model), model, share_with=one)
    train(model, other, range(2))
    del one
    train(model, other, range(2))
    del other
    assert [summary["steps"] for summary in records(log, "summary")] == [4]


def test_a_clamp_at_every_step_does_not_keep_the_best_weights_from_the_end_of_a_run():
    model = make_model()
    optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters()), model)
    for index in range(42):
        if index == 40:
            model[3].weight.data.mul_(100)
        train(model, optimizer, [index])
        with torch.no_grad():
            model[3].weight.clamp_(-1e3, 1e3)
    optimizer.close()
    assert model[3].weight.abs().max() < 2


@pytest.mark.parametrize("betas", [np.array([0.9, 0.99]), torch.tensor([0.9, 0.99]), [0.0, 0.99]])
def test_betas_of_any_type_are_left_alone(betas):
    model = make_model()
    optimizer = torch.optim.SGD([{"params": model.parameters(), "betas": betas}], 0.01)
    optimizer = GuardedOptimizer(optimizer, model)
    train(model, optimizer, range(4))
    assert optimizer.decisions == []


def test_weights_from_before_the_labels_broke_are_offered(log, capsys):
    model = make_model().eval()
    optimizer = GuardedOptimizer(torch.optim.Adam(model.parameters(), 0.01), model, log_path=log)

    def forward(index):
        x, _ = batch(index)
        return (model(x) - 2 * (x[:, :1] if index < 200 else x[:, :1].flip(0))).square().mean()

    train_with_recompute(model, optimizer, range(400), forward)
    optimizer.close()
    assert main(["log", str(log), "--check"]) == 6
    assert "From step 200 on the loss stayed high" in capsys.readouterr().out
    saved = records(log, "summary")[0]["weights_before_rise"]
    model.load_state_dict(torch.load(saved["path"])["model"], strict=False)
    assert saved["step"] <= 200 and forward(0) < 0.5


def test_a_healthy_run_prints_one_line_at_its_start_and_one_at_its_end(caplog):
    model, optimizer = guarded()
    with caplog.at_level("INFO"):
        train_with_recompute(model, optimizer, range(300))
        optimizer.close()
    assert [line.split()[1] for line in caplog.messages] == ["guarding", "finished:"]
