"""REINFORCE on the digits as a bandit: the policy names a digit and hears only right or wrong."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from benchmarks.rescue.workloads.data import digits
from benchmarks.rescue.workloads.job import Learner, generators
from benchmarks.rescue.workloads.models import mlp
from benchmarks.rescue.workloads.schedules import cosine
from benchmarks.rescue.workloads.supervised import adam

BATCH_SIZE = 128
ENTROPY_BONUS = 0.1  # without it, luck decides which digits the policy never tries again


@dataclass(frozen=True)
class PolicyGradient:
    lr: float

    def start(self, seed: int) -> "PolicyTraining":
        return PolicyTraining(self, seed)


class PolicyTraining:
    def __init__(self, job: PolicyGradient, seed: int) -> None:
        self.data = digits()
        (self.random,) = generators(seed, 1)
        self.policy = mlp()
        optimizer = adam(self.policy.parameters(), job.lr)
        self.learners = [Learner(self.policy, optimizer, LambdaLR(optimizer, cosine))]

    def losses(self, step: int) -> Iterator[Tensor]:
        pixels, labels = self.data.sample(BATCH_SIZE, self.random)
        log_probs = self.policy(pixels).log_softmax(1)
        # Gumbel sampling draws the same numbers whatever the policy, and does not raise on NaN.
        gumbel = -(-torch.rand(log_probs.shape, generator=self.random).log()).log()
        actions = (log_probs.detach() + gumbel).argmax(1)
        rewards = (actions == labels).float()
        chosen = log_probs.gather(1, actions[:, None]).squeeze(1)
        entropy = -(log_probs.exp() * log_probs).sum(1)
        yield -((rewards - rewards.mean()) * chosen + ENTROPY_BONUS * entropy).mean()

    @torch.no_grad()
    def validate(self) -> float:
        """The expected regret: the chance that the policy names the wrong digit."""
        pixels, labels = self.data.validation
        return 1 - self.policy(pixels).softmax(1).gather(1, labels[:, None]).mean().item()
