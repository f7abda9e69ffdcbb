"""Tiny training jobs, and one way to run each through the wrapper or through Lightning."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F

from autoguard import AutoGuard, GuardConfig, GuardedOptimizer, TrainingDiverged, read_log
from autoguard.act.state import TrainingState
from autoguard.diagnose.inspector import Inspector
from autoguard.measure.ranks import Ranks
from autoguard.predict.observation import Observation

# "forward" calls the LightningModule itself; "direct" calls its parts from `training_step`.
ENTRIES = ("wrapper", "forward", "direct")


def points(step):
    """Two classes that a line separates."""
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    y = (x[:, 0] > 0).long()
    x[:, 0] += 2 * y - 1
    return x, y


def mlp(*middle):
    return nn.Sequential(nn.Linear(4, 8), *(middle or [nn.ReLU()]), nn.Linear(8, 2))


def classify(net, batch):
    return F.cross_entropy(net(batch[0]).float(), batch[1])


@dataclass
class Job:
    net: nn.Module = field(default_factory=mlp)
    loss: Callable = classify
    data: Callable = points
    optimizer: Callable = field(default_factory=lambda: partial(torch.optim.Adam, lr=1e-2))
    fp16: bool = False
    accumulate: int = 1
    clip: float | None = None
    steps: int = 400
    validate: bool = False
    config: GuardConfig = field(default_factory=GuardConfig)
    scaler: torch.amp.GradScaler | None = None


class Inspected:
    """An inspector under the simplest policy: a step with a bad gradient is skipped.

    Attributes:
        faults: What `inspect` found, for each such step.
    """

    def __init__(self, net, optimizer=None, **config):
        self.net, self.state = net, TrainingState()
        self.optimizer = optimizer or torch.optim.SGD(net.parameters(), lr=0.01)
        self.state.add(self.optimizer, net)
        self.state.scan()
        self.inspector = Inspector(self.state, GuardConfig(**config))
        self.steps, self.alerts, self.faults, self.saved = 0, [], [], []

    def train(self, loss=classify, steps=3, data=points):
        try:
            for _ in range(steps):
                self.optimizer.zero_grad()
                value = loss(self.net, data(self.steps))
                value.backward()
                self.step(value)
        finally:
            self.inspector.close()
        return self

    def step(self, loss):
        inspector, ranks = self.inspector, Ranks()
        params = self.optimizer.param_groups[0]["params"]
        inspector.pause()
        suspect = not math.isfinite(inspector.screen_buffers(False))
        norm = math.hypot(*(p.grad.double().norm() for p in params if p.grad is not None))
        reading = SimpleNamespace(loss=loss.item(), own_loss=loss.item(), grad_norm=norm)
        reading.state_suspect, reading.screened_update, reading.scale = suspect, False, None
        reading.has_news, reading.idle = inspector.has_news, 0.0
        seen = Observation(self.steps, reading.loss, norm)
        self.alerts += [(self.steps, alert) for alert in inspector.check(seen, reading, ranks)]
        if suspect:
            self.state.buffers.restore(only_spoiled=True)
        if math.isfinite(norm):
            self.optimizer.step()
            inspector.after_update(0, params, self.steps)
            self.state.buffers.save()
        else:
            self.faults.append(inspector.inspect(self.steps, reading, params, ranks, True))
            inspector.keep_batch()
            inspector.save_skipped_batch(self.saved.append, None, ranks)
        inspector.end_step()
        self.steps += 1

    def only_alert(self):
        ((_, alert),) = self.alerts
        return alert

    def known_bug(self):
        return self.inspector.known_bug(Ranks())


class Lit(pl.LightningModule):
    def __init__(self, job, entry):
        super().__init__()
        self.net, self.job, self.entry = job.net, job, entry

    def forward(self, *args, **kwargs):
        return self.net(*args, **kwargs)

    def training_step(self, batch, _):
        return self.job.loss(self if self.entry == "forward" else self.net, batch)

    def validation_step(self, batch, index):
        self.training_step(batch, index)

    def on_before_batch_transfer(self, index, _):
        return self.job.data(index)

    def configure_optimizers(self):
        return self.job.optimizer(self.parameters())


def train(job, entry, folder, resume=None):
    """Returns the decisions. The entry "closure" is the wrapper, stepped with a closure."""
    job.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=job.fp16)
    log = folder / "decisions.jsonl"
    (_loop if entry in ("wrapper", "closure") else _fit)(job, entry, log, resume)
    return read_log(log)


def stop(job, entry, folder):
    """Trains until the guard stops the run, and checks what every stop promises."""
    with pytest.raises(TrainingDiverged) as caught:
        train(job, entry, folder)
    error = caught.value
    error.actions = [d.action for d in read_log(folder / "decisions.jsonl")]
    assert error.actions[-1] == "stop"
    assert error.diagnosis.docs in str(error)
    assert not has_hooks(job.net)
    if error.diagnosis.cause != "initial_state":
        assert all(param.isfinite().all() for param in job.net.parameters())
        assert not any(buffer.isnan().any() for buffer in job.net.buffers())
    return error


def named(entry, name):
    """A module's path as the guard sees it. The wrapper's root has no name."""
    return (name or None) if entry in ("wrapper", "closure") else f"net.{name}".rstrip(".")


def has_hooks(net):
    return any(module._forward_hooks or module._forward_pre_hooks for module in net.modules())


def _loop(job, entry, log, resume):
    scaler, inner = job.scaler, job.optimizer(job.net.parameters())
    optimizer = GuardedOptimizer(inner, job.net, job.config, log, scaler=scaler)
    if resume:
        saved = torch.load(resume, weights_only=True)
        job.net.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    def backward(step):
        optimizer.zero_grad()
        total = 0.0
        for part in range(job.accumulate):
            with torch.autocast("cpu", torch.float16, enabled=job.fp16):
                loss = job.loss(job.net, job.data(step * job.accumulate + part)) / job.accumulate
            scaler.scale(loss).backward()
            total += loss.detach()
        if job.clip:
            optimizer.clip_grad_norm_(job.clip)
        return total

    for step in range(job.steps):
        if entry == "closure":
            optimizer.step(partial(backward, step))
        else:
            scaler.step(optimizer, loss=backward(step))
            scaler.update()
    optimizer.close()


def _fit(job, entry, log, resume):
    trainer = pl.Trainer(
        accelerator="cpu",
        max_steps=job.steps,
        callbacks=[AutoGuard(job.config, log)],
        plugins=[MixedPrecision("16-mixed", "cpu", job.scaler)] if job.fp16 else None,
        accumulate_grad_batches=job.accumulate,
        gradient_clip_val=job.clip,
        limit_val_batches=2 if job.validate else 0,
        default_root_dir=log.parent,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Lit(job, entry), range(job.steps * job.accumulate), range(2), ckpt_path=resume)
