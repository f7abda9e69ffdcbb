"""A GAN on the digits: two optimizers, and losses that say little about progress."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.rescue.workloads.data import digits
from benchmarks.rescue.workloads.job import Learner, generators
from benchmarks.rescue.workloads.schedules import cosine

NOISE = 16  # dimensions
BATCH_SIZE = 64
VALIDATION_SAMPLES = 2048


@dataclass(frozen=True)
class Gan:
    lr: float

    def start(self, seed: int) -> "GanTraining":
        return GanTraining(self, seed)


class GanTraining:
    def __init__(self, job: Gan, seed: int) -> None:
        self.data = digits()
        (self.random,) = generators(seed, 1)
        self.validation_noise = torch.randn(VALIDATION_SAMPLES, NOISE, generator=self.random)
        self.discriminator = nn.Sequential(nn.Linear(64, 128), nn.LeakyReLU(0.2), nn.Linear(128, 1))
        self.generator = nn.Sequential(
            nn.Linear(NOISE, 64), nn.ReLU(), nn.Linear(64, 64), nn.Sigmoid()
        )
        self.learners = []
        for model in (self.discriminator, self.generator):
            optimizer = torch.optim.Adam(model.parameters(), job.lr, (0.5, 0.999), fused=True)
            self.learners.append(Learner(model, optimizer, LambdaLR(optimizer, cosine)))

    def losses(self, step: int) -> Iterator[Tensor]:
        real, _ = self.data.sample(BATCH_SIZE, self.random)
        noise = torch.randn(BATCH_SIZE, NOISE, generator=self.random)
        with torch.no_grad():
            fake = self.generator(noise)
        yield (F.softplus(-self.discriminator(real)) + F.softplus(self.discriminator(fake))).mean()
        # A fresh forward pass: a rollback in between would have spoiled an earlier graph.
        yield F.softplus(-self.discriminator(self.generator(noise))).mean()

    @torch.no_grad()
    def validate(self) -> float:
        """The Fréchet distance, in pixel space, from generated digits to held-out ones."""
        fake = self.generator(self.validation_noise).double()
        if not fake.isfinite().all():
            return math.nan
        real = self.data.validation[0].double()
        fake_cov, real_cov = fake.T.cov(), real.T.cov()
        overlap = torch.linalg.eigvals(fake_cov @ real_cov).real.clamp(min=0).sqrt().sum()
        mean_gap = (fake.mean(0) - real.mean(0)).square().sum()
        return (mean_gap + fake_cov.trace() + real_cov.trace() - 2 * overlap).item()
