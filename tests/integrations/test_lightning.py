"""Lightning's own features."""

import csv
import gc
import math
import pickle
import subprocess
import sys
import weakref

import lightning.pytorch as pl
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn, optim

from autoguard import AutoGuard, GuardedOptimizer, read_log, read_metrics
from tests.helpers import (
    CountingBackend,
    Job,
    Lookup,
    Module,
    actions,
    batch,
    clone,
    comparing,
    finite,
    first,
    loss_on,
    make_model,
    make_trainer,
    records,
    same,
    spoil,
    state,
    total_norm,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
needs_ema = pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="Lightning 2.6")


def test_decisions_and_metrics_reach_the_trainers_logger_and_folder(tmp_path):
    guard, logger = AutoGuard(), CSVLogger(tmp_path)
    Job(6, nan_inputs={7}).fit(tmp_path, guard, logger=logger, log_every_n_steps=5, max_epochs=2)
    assert str(guard.log_path.parent) == logger.log_dir
    assert [(d.step, d.epoch, d.batch) for d in read_log(logger.log_dir)] == [(7, 1, 1)]
    with (guard.log_path.parent / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    shown = [(row["step"], row["autoguard/skip"], row["autoguard/skipped_steps"]) for row in rows]
    assert shown == [("4", "", "0.0"), ("7", "1.0", "1.0"), ("9", "", "1.0")]
    assert float(rows[0]["autoguard/lr"]) == 3e-3 and 0 <= float(rows[0]["autoguard/risk"]) <= 1


@pytest.mark.parametrize("precision", ["32-true", "fp16"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_training_step_may_return_none(precision, accumulate, tmp_path):
    def run(guarded):
        job = Job(12, precision=precision, accumulate=accumulate)
        job.shape_loss = lambda loss, index: None if index in (0, 1, 4, 7) else loss
        return job.run("callback", tmp_path, guarded)

    guarded = run(True)
    assert guarded.guard.decisions == [] and same(guarded.end, run(False).end)


def test_clipping_by_value_or_by_hand_does_not_hide_the_norm(tmp_path):
    class ByHand(Module):
        def on_before_optimizer_step(self, optimizer):
            nn.utils.clip_grad_norm_(self.parameters(), 1e-3)

    Job(1).fit(tmp_path, AutoGuard())
    Job(1, clip=1e-3).fit(tmp_path, AutoGuard(), gradient_clip_algorithm="value")
    make_trainer(tmp_path, AutoGuard()).fit(ByHand(Job(1, keep_history=False)))
    norms = [row.grad_norm for row in read_metrics(tmp_path)]
    assert norms == [pytest.approx(norms[0])] * 3


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker, self.critic = make_model(), nn.Linear(1, 1)
        self.history, self.norms = [], []

    def weights(self):
        return clone(list(self.parameters()))

    def training_step(self, index):
        x, real = batch(index)
        if index == 20:
            spoil(self.maker)
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.history.append(self.weights())
            with optimizer.toggle_model():
                optimizer.zero_grad()
                scores = torch.cat([sign * self.critic(self.maker(x)), -self.critic(real)])
                self.manual_backward(nn.functional.softplus(scores).mean())
                grads = [param.grad for param in optimizer.param_groups[0]["params"]]
                self.norms.append(total_norm(grads))
                self.clip_gradients(optimizer, 1e-3, "norm")
                optimizer.step()

    def on_before_optimizer_step(self, optimizer):
        """A hook of the user's own, which may clip, makes the guard measure here too."""

    def configure_optimizers(self):
        return optim.Adam(self.critic.parameters()), optim.Adam(self.maker.parameters())


def test_a_gan_under_manual_optimization_rolls_back_as_a_whole(tmp_path):
    gan, guard = Gan(), AutoGuard()
    make_trainer(tmp_path, guard).fit(gan, range(21))
    assert guard.decisions[0].step == 40
    assert same(gan.weights(), gan.history[first(guard, "rollback").evidence["to_step"]])
    assert [row.grad_norm for row in read_metrics(tmp_path)[:4]] == pytest.approx(gan.norms[:4])


class SpoilAfterStep(pl.Callback):
    """Damage that no forward pass has met yet when the other callbacks run."""

    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step == self.step:
            spoil(module)


@needs_ema
@pytest.mark.parametrize("guard_first", [True, False])
def test_ema_weights_roll_back(guard_first, tmp_path):
    job, guard, ema = Job(34), AutoGuard(), callbacks.EMAWeightAveraging(decay=0.9)
    job.fit(tmp_path, SpoilAfterStep(30), *([guard, ema] if guard_first else [ema, guard]))
    assert first(guard, "rollback").step == 30
    assert finite(job.model.state_dict())  # at the end, the average replaces the model


def test_swa_weights_roll_back(tmp_path):
    job, guard = Job(8), AutoGuard()
    swa = callbacks.StochasticWeightAveraging(3e-3, swa_epoch_start=2)
    job.fit(tmp_path, SpoilAfterStep(24), swa, guard, max_epochs=5)
    assert first(guard, "rollback").step == 24 and finite(job.model.state_dict())


def test_registered_state_rolls_back(tmp_path):
    extra, guard = nn.BatchNorm1d(4), AutoGuard()
    guard.register_state("normaliser", extra)
    job = Job(31, spoil_at={30: math.nan})
    job.shape_loss = lambda loss, index: (extra(batch(index)[0]), loss)[1]
    job.fit(tmp_path, guard)
    # Like an average that is updated after the step, it is copied when the next step begins.
    assert extra.num_batches_tracked == first(guard, "rollback").evidence["to_step"] + 1


@pytest.mark.parametrize("with_ema", [False, pytest.param(True, marks=needs_ema)])
def test_checkpoints_are_always_finite_and_saving_goes_on(with_ema, tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path, every_n_train_steps=10, save_top_k=-1)
    ema = [callbacks.EMAWeightAveraging(decay=0.9)] if with_ema else []
    guard = AutoGuard()
    Job(30).fit(tmp_path, SpoilAfterStep(20), *ema, guard, saver, enable_checkpointing=True)
    saved = [torch.load(path, weights_only=True) for path in tmp_path.glob("*.ckpt")]
    for checkpoint in saved:
        del checkpoint["callbacks"]  # the saver's best score starts at infinity
    assert len(saved) == 3 and finite(saved) and first(guard, "rollback").step == 20


def test_damage_in_the_last_step_does_not_outlive_the_run(tmp_path):
    job = Job(5)
    job.fit(tmp_path, SpoilAfterStep(5), AutoGuard())
    assert finite(job.model.state_dict())


def test_the_lr_finder_runs_unguarded_and_the_fit_after_it_is_guarded(tmp_path):
    def suggest(*guard):
        job = Job(20, nan_inputs=set(), keep_history=False)
        trainer, module = make_trainer(tmp_path, *guard), Module(job)
        results = Tuner(trainer).lr_find(module, max_lr=1e4, num_training=15).results
        job.nan_inputs.add(5)
        trainer.fit(module)
        return results

    guard = AutoGuard()
    assert suggest(guard) == suggest()
    assert actions(guard) == [(5, "skip")] and guard.decisions[0].segment == 0


def test_the_lr_finder_may_run_in_mid_fit(tmp_path):
    class Finder(callbacks.LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)
                job.nan_inputs = {45}

    job, guard = Job(20, keep_history=False), AutoGuard()
    job.fit(tmp_path, guard, Finder(max_lr=1e4, num_training_steps=15), max_epochs=3)
    assert [(d.action, d.epoch, d.batch) for d in guard.decisions] == [("skip", 2, 5)]
    assert finite(job.model.state_dict())


def test_optimizers_replaced_in_mid_fit_are_guarded(tmp_path):
    def replace(trainer, module):
        if trainer.current_epoch == 1:
            trainer.strategy.setup_optimizers(trainer)

    job, guard = Job(5, nan_inputs={7}), AutoGuard()
    job.fit(tmp_path, guard, callbacks.LambdaCallback(on_train_epoch_start=replace), max_epochs=2)
    assert actions(guard) == [(7, "skip")] and finite(job.model.state_dict())


def test_fast_dev_run_is_guarded_and_writes_nothing(tmp_path):
    job, guard = Job(nan_inputs={0}), AutoGuard()
    job.fit(tmp_path, guard, fast_dev_run=True)
    assert actions(guard) == [(0, "skip")] and list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("find_lr", [False, True])
def test_a_second_fit_starts_afresh(find_lr, tmp_path, log):
    job, guard = Job(25, nan_inputs={40}, factors=dict.fromkeys(range(25, 50), 1e3)), AutoGuard()
    job.fit(tmp_path, guard)
    job.trainer.fit_loop.max_epochs = 2
    if find_lr:
        Tuner(job.trainer).lr_find(Module(job), num_training=3, update_attr=False)
    job.trainer.fit(Module(job))
    assert [(d.action, d.segment) for d in read_log(log)] == [("skip", 1)]
    assert [summary["outcome"] for summary in records(log, "summary")] == ["finished"] * 2


def test_an_exception_leaves_a_summary_and_no_trace_of_the_guard(tmp_path, log):
    job, guard = Job(shape_loss=lambda loss, index: loss + 0 / (index - 4)), AutoGuard()
    with pytest.raises(ZeroDivisionError):
        job.fit(tmp_path, guard)
    assert [(s["outcome"], s["steps"]) for s in records(log, "summary")] == [("interrupted", 4)]
    assert "step" not in vars(job.inner) and "save_checkpoint" not in vars(job.trainer)


def test_the_snapshots_go_when_the_fit_ends_and_the_callback_can_be_pickled(tmp_path):
    guard, stores = pickle.loads(pickle.dumps(AutoGuard())), []
    spy = callbacks.LambdaCallback(
        on_train_epoch_end=lambda *_: stores.append(weakref.ref(guard._engine._run.store))
    )
    gc.disable()
    try:
        Job(5, spoil_at={3: math.nan}).fit(tmp_path, guard, spy)
        assert stores[0]() is None
    finally:
        gc.enable()
    assert first(guard, "rollback").step == 3


def test_guarding_twice_is_refused(tmp_path):
    with pytest.raises((ValueError, RuntimeError), match="AutoGuard"):
        Job().fit(tmp_path, AutoGuard(), AutoGuard())
    job = Job(optimizer=lambda params: GuardedOptimizer(optim.SGD(params)))
    with pytest.raises(TypeError, match="remove GuardedOptimizer"):
        job.fit(tmp_path, AutoGuard())


class Plain:
    """For either package."""

    def __init__(self):
        super().__init__()
        self.model = make_model()

    def train_dataloader(self):
        return range(5)

    def training_step(self, index):
        return loss_on(self.model, index) * (math.nan if index == 3 else 1)

    def configure_optimizers(self):
        return optim.AdamW(self.parameters())


def test_the_pytorch_lightning_package(tmp_path):
    class Old(Plain, pytorch_lightning.LightningModule):
        pass

    module, guard = Old(), AutoGuard()
    trainer = make_trainer(tmp_path, guard, package=pytorch_lightning, gradient_clip_val=0.01)
    trainer.fit(module)
    assert actions(guard) == [(3, "skip")] and finite(state(module, *trainer.optimizers))


def test_importing_the_guard_leaves_lightnings_messages_with_their_logger():
    program = """
import logging, lightning
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
from autoguard import AutoGuard
lightning.Trainer(callbacks=[AutoGuard()], accelerator="cpu", logger=False)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert b"GPU available" not in ended.stdout + ended.stderr


class New(Plain, pl.LightningModule):
    pass


def test_lightning_cli_takes_the_config_from_yaml(tmp_path, log, monkeypatch):
    settings = tmp_path / "run.yaml"
    settings.write_text(f"""
trainer:
  accelerator: cpu
  max_epochs: 1
  default_root_dir: {tmp_path}
  logger: false
  callbacks:
    - class_path: autoguard.AutoGuard
      init_args:
        log_path: {log}
        config:
          mode: observe
          sensitivity: 2
""")
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", str(settings)])
    LightningCLI(New, seed_everything_default=False)
    assert records(log, "start")[0]["config"]["sensitivity"] == 2
    assert (read_log(log)[0].step, read_log(log)[0].applied) == (3, False)
    assert "sensitivity: 2" in (tmp_path / "config.yaml").read_text()


def test_a_compiled_model_is_not_compiled_again(tmp_path):
    class Compiled(New):
        def training_step(self, index):
            loss = self.model(torch.randint(6, (64,))).square().mean()
            return loss * (math.nan if index == 12 else 1)

    module, guard, counter = Compiled(), AutoGuard(), CountingBackend()
    module.model = torch.compile(Lookup(), backend=counter, fullgraph=True)
    steps = (3, 20) if hasattr(torch.compiler, "set_stance") else ()
    with comparing(steps) as heard:
        make_trainer(tmp_path, guard).fit(module, range(30))
    assert len(heard) == len(steps) and all(heard.values())
    assert actions(guard) == [(12, "skip")] and counter.graphs == 1
