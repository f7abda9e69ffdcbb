"""One run: a job, a guard and a seed."""

import hashlib
import math
import time
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor

from benchmarks.rescue.contenders.guard import Decision, Guard, Stopped
from benchmarks.rescue.workloads.job import STEPS, Job, Learner, Training


@dataclass(frozen=True)
class Curve:
    """One entry a step, for the first learner (of a GAN, the discriminator).

    Attributes:
        loss: The training loss.
        grad_norm: The gradient norm: unscaled, and before any clipping.
        lr: The rate that the optimizer really stepped with; 0 when it did not step.
    """

    loss: list[float] = field(default_factory=list)
    grad_norm: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    initial: float  # validation loss
    final: float
    stopped: bool
    weights_hash: str
    seconds: float  # of CPU time, which a busy machine distorts less than the clock
    curve: Curve
    decisions: list[Decision]


def train(job: Job, guard_type: type[Guard], seed: int) -> Run:
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up costs more than it saves at these sizes
    torch.manual_seed(seed)
    training = job.start(seed)
    initial = training.validate()
    curve = Curve()

    def record_lr(optimizer: torch.optim.Optimizer, *_: object) -> None:
        curve.lr[-1] = float(optimizer.param_groups[0]["lr"])

    first_learner, *other_learners = training.learners
    first_learner.optimizer.register_step_pre_hook(record_lr)
    first = guard_type(first_learner)
    guards = [first, *(guard_type(learner, first) for learner in other_learners)]

    started, stopped = time.process_time(), False
    try:
        with warnings.catch_warnings():
            # A skipped first step looks to the scheduler like a call out of order.
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
            for step in range(STEPS):
                _step(training, guards, step, curve)
    except Stopped:
        stopped = True
    finally:
        for guard in reversed(guards):
            guard.close()
    return Run(
        initial=initial,
        final=training.validate(),
        stopped=stopped,
        weights_hash=_hash_weights(training.learners),
        seconds=time.process_time() - started,
        curve=curve,
        decisions=first.decisions,
    )


def _step(training: Training, guards: list[Guard], step: int, curve: Curve) -> None:
    for guard, loss in zip(guards, training.losses(step), strict=True):
        learner = guard.learner
        learner.optimizer.zero_grad()
        (learner.scaler.scale(loss) if learner.scaler else loss).backward()
        if guard is guards[0]:
            _record(curve, learner, loss)
        guard.step(loss)
        learner.scheduler.step()


def _record(curve: Curve, learner: Learner, loss: Tensor) -> None:
    parameters = learner.optimizer.param_groups[0]["params"]
    norm = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]).norm().item()
    scale = learner.scaler.get_scale() if learner.scaler else 1.0
    curve.loss.append(loss.item())
    curve.grad_norm.append(norm / scale if scale else math.nan)
    curve.lr.append(0.0)


def _hash_weights(learners: list[Learner]) -> str:
    digest = hashlib.sha256()
    for learner in learners:
        for tensor in learner.model.state_dict().values():
            digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
