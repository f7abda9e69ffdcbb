"""Ordinary supervised training, which all but two of the cases are."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.rescue.workloads.data import Dataset
from benchmarks.rescue.workloads.events import Event
from benchmarks.rescue.workloads.job import Learner, generators
from benchmarks.rescue.workloads.schedules import Schedule, cosine

# Steps between doublings of the loss scale. The default, 2,000, would never overflow here.
SCALE_GROWTH_INTERVAL = 20


def sgd(parameters: Iterable[Tensor], lr: float) -> Optimizer:
    return torch.optim.SGD(parameters, lr)


def momentum(parameters: Iterable[Tensor], lr: float) -> Optimizer:
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def adam(parameters: Iterable[Tensor], lr: float) -> Optimizer:
    # Fused, because the Python loop over tensors would be a third of a step on these models.
    return torch.optim.Adam(parameters, lr, fused=True)


def unfused_adam(parameters: Iterable[Tensor], lr: float) -> Optimizer:
    return torch.optim.Adam(parameters, lr)


def adamw(parameters: Iterable[Tensor], lr: float) -> Optimizer:
    return torch.optim.AdamW(parameters, lr, fused=True)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets)


def gaussian_nll(outputs: Tensor, targets: Tensor) -> Tensor:
    mean, log_std = outputs.chunk(2, dim=1)
    return (log_std + ((targets - mean) / log_std.exp()).square() / 2).mean()


@dataclass(frozen=True)
class Supervised:
    data: Callable[[], Dataset]
    model: Callable[[], nn.Module]
    optimizer: Callable[[Iterable[Tensor], float], Optimizer]
    lr: float
    schedule: Schedule = cosine
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy
    batch_size: int = 32
    event: Event = field(default_factory=Event)
    fp16: bool = False

    def start(self, seed: int) -> "SupervisedTraining":
        return SupervisedTraining(self, seed)


class SupervisedTraining:
    def __init__(self, job: Supervised, seed: int) -> None:
        self.job = job
        self.data = job.data()
        # Two streams, so that a faulty run draws the same rows as its reference.
        self.row_generator, self.event_generator = generators(seed, 2)
        self.model = job.model()
        optimizer = job.optimizer(self.model.parameters(), job.lr)
        scaler = None
        if job.fp16:
            scaler = torch.amp.GradScaler("cpu", growth_interval=SCALE_GROWTH_INTERVAL)
        self.learners = [Learner(self.model, optimizer, LambdaLR(optimizer, job.schedule), scaler)]

    def losses(self, step: int) -> Iterator[Tensor]:
        job = self.job
        job.event.before_step(step, self.learners[0])
        batch = self.data.sample(job.batch_size, self.row_generator)
        inputs, targets = job.event.train_batch(step, batch, self.event_generator)
        with torch.autocast("cpu", torch.float16, enabled=job.fp16):
            outputs = self.model(inputs)
        yield job.loss(outputs.float(), targets)

    @torch.no_grad()
    def validate(self) -> float:
        inputs, targets = self.job.event.validation_batch(self.data.validation)
        self.model.eval()
        loss = self.job.loss(self.model(inputs), targets).item()
        self.model.train()
        return loss
