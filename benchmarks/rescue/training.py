"""One run: a job under a guard."""

import hashlib
import math
import time
import warnings
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from benchmarks.rescue.contenders.guard import Decision, Guard, Stopped
from benchmarks.rescue.workloads.job import Job
from benchmarks.rescue.workloads.tasks import Learner, Loss


@dataclass(frozen=True)
class Curve:
    """One entry a step, for the first learner (of a GAN, the discriminator).

    Attributes:
        loss: The training loss.
        grad_norm: The gradient norm: unscaled, and before any clipping.
        lr: The scheduled rate.
        risk: The guard's risk after the step. Empty for a guard that has none.
        moves: How far the weights moved in each block of steps. Empty unless the guard says.
    """

    loss: list[float] = field(default_factory=list)
    grad_norm: list[float] = field(default_factory=list)
    lr: list[float] = field(default_factory=list)
    risk: list[float] = field(default_factory=list)
    moves: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    initial: float  # validation loss
    final: float
    stopped: bool
    weights_hash: str
    seconds: float  # of CPU time, which a busy machine distorts less than the clock
    recomputes: float  # forward passes that the guard asked for, averaged over the learners
    curve: Curve
    decisions: list[Decision]
    status: str | None = None


class _Counter:
    """Hands the guard the present batch's loss, and counts how often it asks."""

    loss: Loss
    calls = 0

    def __call__(self) -> Tensor:
        self.calls += 1
        return self.loss()


def train(job: Job, guard_type: type[Guard]) -> Run:
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # its set-up costs more than it saves at these sizes
    torch.manual_seed(job.seed)
    task = job.family.task(job)
    initial = task.validate()
    first_learner, *other_learners = task.learners
    first = guard_type(first_learner)
    guards = [first, *(guard_type(learner, first) for learner in other_learners)]
    curve, recompute = Curve(moves=first.moves), _Counter()

    def take_step(step: int) -> None:
        curve.lr.append(job.lr * job.rate_factor(step))
        for guard, recompute.loss in zip(guards, task.losses(step), strict=True):
            learner, loss = guard.learner, recompute.loss()
            learner.optimizer.zero_grad()
            (learner.scaler.scale(loss) if learner.scaler else loss).backward()
            if guard is first:
                curve.loss.append(loss.item())
                curve.grad_norm.append(_gradient_norm(learner))
            guard.step(loss, recompute)
            learner.scheduler.step()
        if (risk := first.risk) is not None:
            curve.risk.append(risk)

    started, stopped = time.process_time(), False
    try:
        with warnings.catch_warnings():
            # A skipped first step looks to the scheduler like a call out of order.
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
            for step in range(job.steps):
                take_step(step)
    except Stopped:
        stopped = True
    finally:
        for guard in reversed(guards):
            guard.close()
    return Run(
        initial=initial,
        final=task.validate(),
        stopped=stopped,
        weights_hash=hash_weights(task.model),
        seconds=time.process_time() - started,
        recomputes=recompute.calls / len(guards),
        curve=curve,
        decisions=first.decisions,
        status=first.status,
    )


def _gradient_norm(learner: Learner) -> float:
    parameters = learner.optimizer.param_groups[0]["params"]
    norm = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None]).norm().item()
    scale = learner.scaler.get_scale() if learner.scaler else 1.0
    return norm / scale if scale else math.nan


def hash_weights(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()
