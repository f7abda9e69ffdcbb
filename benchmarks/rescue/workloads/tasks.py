"""The objectives: how a batch becomes a loss, and how the result is validated."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from benchmarks.rescue.workloads.data import Batch
from benchmarks.rescue.workloads.job import Job
from benchmarks.rescue.workloads.models import CLASSES, LATENT, NOISE
from benchmarks.rescue.workloads.optimizers import OPTIMIZERS

# Gives one batch's loss on the present weights. Its noise is drawn already, so it can be repeated.
Loss = Callable[[], Tensor]

# Steps between doublings of the loss scale. The default, 2,000, would never overflow here.
SCALE_GROWTH_INTERVAL = 20


@dataclass(frozen=True)
class Learner:
    """One model and what updates it. A GAN has two."""

    model: nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: LRScheduler
    scaler: torch.amp.GradScaler | None
    clip: float | None


class Task:
    """The live state of one run. A subclass gives `objective` and `measure`."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.data = job.family.data()
        # No guard can rewind or use up these streams, unlike the global one. There are two, so
        # that a faulty run draws the same rows and noise as its reference.
        seeds = torch.randint(2**31, (2,), generator=torch.Generator().manual_seed(job.seed))
        self.random, self.event_random = (torch.Generator().manual_seed(s) for s in seeds.tolist())
        self.model = job.family.model(job.width, job.depth)
        job.event.prepare(self.model)
        self.learners = [self._learner(part) for part in self.parts()]

    def _learner(self, model: nn.Module) -> Learner:
        job, scaler = self.job, None
        optimizer = OPTIMIZERS[job.optimizer](model.parameters(), job.lr)
        if job.fp16:
            scaler = torch.amp.GradScaler("cpu", growth_interval=SCALE_GROWTH_INTERVAL)
        return Learner(model, optimizer, LambdaLR(optimizer, job.rate_factor), scaler, job.clip)

    def parts(self) -> list[nn.Module]:
        """The modules that have an optimizer each."""
        return [self.model]

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        raise NotImplementedError

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        """The validation loss. By default it is the training objective, as it is at the end."""
        return self.objective(self.job.steps, batch, random)()

    def losses(self, step: int) -> Iterator[Loss]:
        """Yield one loss for each learner. Each is applied before the next is asked for."""
        event = self.job.event
        event.before_step(step, self.model, self.learners[0].optimizer)
        batch = self.data.sample(self.job.batch_size, self.random)
        batch = event.train_batch(step, batch, self.event_random)
        objective = self.objective(step, batch, self.random)
        yield lambda: event.train_loss(step, objective(), batch, self.model)

    @torch.no_grad()
    def validate(self) -> float:
        """Measure the present weights on held-out data. Lower is better."""
        batch = self.job.event.validation_batch(self.data.validation)
        self.model.eval()
        value = self.measure(batch, torch.Generator().manual_seed(0)).item()
        self.model.train()
        return value


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(outputs, targets)


def gaussian_nll(outputs: Tensor, targets: Tensor) -> Tensor:
    mean, log_std = outputs.chunk(2, dim=1)
    return (log_std + ((targets - mean) / log_std.exp()).square() / 2).mean()


def pinball(outputs: Tensor, targets: Tensor) -> Tensor:
    errors, quantiles = targets - outputs, torch.tensor([0.1, 0.5, 0.9])
    return torch.maximum(quantiles * errors, (quantiles - 1) * errors).mean()


def _sample(logits: Tensor, random: torch.Generator) -> Tensor:
    """Gumbel sampling draws the same numbers whatever the policy, and does not raise on NaN."""
    gumbel = -(-torch.rand(logits.shape, generator=random).log()).log()
    return (logits.detach().log_softmax(-1) + gumbel).argmax(-1)


def _regret(logits: Tensor, labels: Tensor) -> Tensor:
    """The chance that the policy names the wrong digit."""
    return 1 - logits.softmax(1).gather(1, labels[:, None]).mean()


class Supervised(Task):
    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        inputs, targets = batch

        def loss() -> Tensor:
            if not (self.job.fp16 and self.model.training):
                return self.job.family.loss(self.model(inputs), targets)
            with torch.autocast("cpu", torch.float16):
                outputs = self.model(inputs)
            return self.job.family.loss(outputs.float(), targets)

        return loss


class Vae(Task):
    PRECISION = 10  # of a pixel: high enough that the code is worth its cost

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        (pixels, _), (encoder, decoder) = batch, self.model
        noise = torch.randn(len(pixels), LATENT, generator=random)
        weight = self.job.event.kl_weight(step) if self.model.training else 1.0

        def loss() -> Tensor:
            mean, log_variance = encoder(pixels - 0.3).chunk(2, dim=1)
            variance = log_variance.exp()
            rebuilt = decoder(mean + (log_variance / 2).exp() * noise) + 0.3
            error = F.mse_loss(rebuilt, pixels, reduction="sum")
            divergence = (mean.square() + variance - log_variance - 1).sum() / 2
            return (self.PRECISION * error + weight * divergence) / pixels.numel()

        return loss


class Diffusion(Task):
    """Predicts the velocity, under a cosine noise schedule."""

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        clean = 2 * batch[0] - 1
        angle = torch.rand(len(clean), 1, generator=random) * (math.pi / 2)
        noise = torch.randn(clean.shape, generator=random)
        cos, sin = angle.cos(), angle.sin()
        inputs = torch.cat([cos * clean + sin * noise, cos, sin], dim=1)
        velocity = cos * noise - sin * clean
        return lambda: F.mse_loss(self.model(inputs), velocity)


class TemporalDifference(Task):
    """TD(0) on a walk that counts up through the digits, and at each step may end.

    A state is seen as an image. The targets come from the live weights, and their noise grows
    with the values, so the loss rises as the run learns.
    """

    GOES_ON = 0.8  # the chance that the walk takes another step

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        labels = self.data.train[1]
        rows = [(labels == digit).nonzero().flatten() for digit in range(CLASSES)]
        self.rows = torch.stack([each[: min(map(len, rows))] for each in rows])
        self.rewards = (torch.arange(CLASSES) >= 6).float()
        moves = torch.eye(CLASSES).roll(1, dims=1)
        self.values = torch.linalg.solve(torch.eye(CLASSES) - self.GOES_ON * moves, self.rewards)

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        pixels, labels = batch
        picks = torch.randint(self.rows.shape[1], labels.shape, generator=random)
        following = self.data.train[0][self.rows[(labels + 1) % CLASSES, picks]]
        alive = torch.rand(labels.shape, generator=random) < self.GOES_ON
        states, rewards = torch.cat([pixels, following]), self.rewards[labels]

        def loss() -> Tensor:
            now, later = self.model(states).view(2, -1)
            return F.mse_loss(now, rewards + alive * later.detach())

        return loss

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        """The distance from the true values."""
        return F.mse_loss(self.model(batch[0]).flatten(), self.values[batch[1]]).sqrt()


class PolicyGradient(Task):
    """REINFORCE on a bandit: the policy names a digit and hears only right or wrong."""

    ENTROPY_BONUS = 0.1  # without it, luck decides which digits the policy never tries again

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        pixels, labels = batch
        actions = _sample(self.model(pixels), random)
        rewards = (actions == labels).float()

        def loss() -> Tensor:
            log_probs = self.model(pixels).log_softmax(1)
            chosen = log_probs.gather(1, actions[:, None]).squeeze(1)
            entropy = -(log_probs.exp() * log_probs).sum(1)
            return -((rewards - rewards.mean()) * chosen + self.ENTROPY_BONUS * entropy).mean()

        return loss

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        return _regret(self.model(batch[0]), batch[1])


class Grpo(Task):
    """The same bandit, with one update for each group of tries.

    The policy term is worth zero, so the loss is the distance from the first policy, and rises.
    """

    GROUP, KL_WEIGHT = 8, 0.04

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        (pixels, labels), (policy, reference) = batch, self.model
        actions = _sample(policy(pixels)[:, None].expand(-1, self.GROUP, -1), random)
        rewards = (actions == labels[:, None]).float()
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)
        anchor = reference(pixels).log_softmax(1).gather(1, actions)

        def loss() -> Tensor:
            chosen = policy(pixels).log_softmax(1).gather(1, actions)
            distance = (anchor - chosen).exp() - (anchor - chosen) - 1
            return (
                self.KL_WEIGHT * distance - (chosen - chosen.detach()).exp() * advantages
            ).mean()

        return loss

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        return _regret(self.model[0](batch[0]), batch[1])


class Ppo(Task):
    """The same bandit, with a few updates for each rollout.

    A right answer earns a long and noisy streak, so the critic's loss grows as the policy learns.
    """

    UPDATES, CLIP, STREAK, ENTROPY_BONUS = 4, 0.2, 10.0, 0.1

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        actor, critic = self.model
        if step % self.UPDATES == 0:
            with torch.no_grad():
                pixels, logits = batch[0], actor(batch[0])
                actions = _sample(logits, random)[:, None]
                streaks = torch.empty(len(pixels), 1).exponential_(generator=random)
                returns = (actions == batch[1][:, None]) * streaks * self.STREAK
                gains = returns - critic(pixels)
                gains = (gains - gains.mean()) / (gains.std() + 1e-8)
                self.rollout = (
                    pixels,
                    actions,
                    logits.log_softmax(1).gather(1, actions),
                    returns,
                    gains,
                )
        pixels, actions, before, returns, gains = self.rollout

        def loss() -> Tensor:
            log_probs = actor(pixels).log_softmax(1)
            ratio = (log_probs.gather(1, actions) - before).exp()
            gain = torch.minimum(ratio * gains, ratio.clamp(1 - self.CLIP, 1 + self.CLIP) * gains)
            bonus = -self.ENTROPY_BONUS * (log_probs.exp() * log_probs).sum(1).mean()
            return F.mse_loss(critic(pixels), returns) / 2 - gain.mean() - bonus

        return loss

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        return _regret(self.model[0](batch[0]), batch[1])


class QLearning(TemporalDifference):
    """The walk goes on while each digit is named rightly. A target network gives the values."""

    SYNC_EVERY = 20

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        (pixels, labels), (net, target) = batch, self.model
        if step % self.SYNC_EVERY == 0:
            target.load_state_dict(net.state_dict())
        picks = torch.randint(self.rows.shape[1], labels.shape, generator=random)
        following = self.data.train[0][self.rows[(labels + 1) % CLASSES, picks]]
        actions = _sample(3 * net(pixels).tanh(), random)
        goals = (actions == labels) * (1 + self.GOES_ON * target(following).amax(1))
        return lambda: F.smooth_l1_loss(net(pixels).gather(1, actions[:, None])[:, 0], goals)

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        values = self.model[0](batch[0])
        return (values.argmax(1) != batch[1]).float().mean() + 0 * values.sum()


class Contrastive(Task):
    """Two noisy views of a digit must pick each other out of the batch."""

    NOISE, TEMPERATURE = 0.25, 0.15

    def objective(self, step: int, batch: Batch, random: torch.Generator) -> Loss:
        views = batch[0] + self.NOISE * torch.randn(2, *batch[0].shape, generator=random)

        def loss() -> Tensor:
            one, other = F.normalize(self.model(views - 0.3), dim=-1)
            return F.cross_entropy(one @ other.T / self.TEMPERATURE, torch.arange(len(one)))

        return loss


class Gan(Task):
    """Two optimizers, and losses that say little about progress."""

    VALIDATION_SAMPLES = 2048

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.validation_noise = torch.randn(self.VALIDATION_SAMPLES, NOISE, generator=self.random)

    def parts(self) -> list[nn.Module]:
        return list(self.model)

    def losses(self, step: int) -> Iterator[Loss]:
        discriminator, generator = self.model
        self.job.event.before_step(step, discriminator, self.learners[0].optimizer)
        real, _ = self.data.sample(self.job.batch_size, self.random)
        noise = torch.randn(self.job.batch_size, NOISE, generator=self.random)
        with torch.no_grad():
            fake = generator(noise)
        yield lambda: (F.softplus(-discriminator(real)) + F.softplus(discriminator(fake))).mean()
        yield lambda: F.softplus(-discriminator(generator(noise))).mean()

    def measure(self, batch: Batch, random: torch.Generator) -> Tensor:
        """The Fréchet distance, in pixel space, from generated digits to held-out ones."""
        fake, real = self.model[1](self.validation_noise).double(), batch[0].double()
        if not fake.isfinite().all():
            return torch.tensor(math.nan)
        fake_cov, real_cov = fake.T.cov(), real.T.cov()
        overlap = torch.linalg.eigvals(fake_cov @ real_cov).real.clamp(min=0).sqrt().sum()
        mean_gap = (fake.mean(0) - real.mean(0)).square().sum()
        return mean_gap + fake_cov.trace() + real_cov.trace() - 2 * overlap
