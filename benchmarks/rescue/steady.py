"""Runs that fail at a steady learning rate, and that a gradient clip cures.

The reference of a failing draw is the same job with its family's clip. The rates and the clips were
chosen from unguarded runs alone. A healthy draw has a sixth of the rate, and no clip.
"""

from dataclasses import dataclass, replace

from benchmarks.rescue.kinds import Dice
from benchmarks.rescue.scoring import Case
from benchmarks.rescue.training import Run
from benchmarks.rescue.workloads import data, models
from benchmarks.rescue.workloads import unstable as u
from benchmarks.rescue.workloads.job import Family, Job
from benchmarks.rescue.workloads.schedules import Schedule
from benchmarks.rescue.workloads.tasks import Supervised, cross_entropy, gaussian_nll, squared_error

DRAWS = 3  # failing ones of each family, and one fewer healthy
SLOWER = 6.0
WARM_UP = 30  # steps
LEARNT = 0.4  # share of the untrained loss that a reference must win


@dataclass(frozen=True)
class Recipe:
    family: Family
    optimizer: str
    rates: tuple[float, float]
    clip: float
    width: int = 32
    depth: int = 2
    batch_size: int = 16


def _family(name: str, source: object, model: object, loss: object = cross_entropy) -> Family:
    return Family(name, Supervised, source, model, loss)


TUNE = [
    Recipe(_family("relu_rnn", data.text, models.relu_rnn), "momentum", (0.7, 1.2), 0.25, 16, 1),
    Recipe(_family("tanh_rnn", u.echoes, u.tanh_echo), "momentum", (0.22, 0.45), 0.25),
    Recipe(
        _family("unscaled_rows", u.rare_large_rows, models.regressor, squared_error),
        "momentum",
        (0.006, 0.02),
        1.0,
    ),
    Recipe(
        _family("tiny_variance", u.quiet_curve, models.gaussian_regressor, gaussian_nll),
        "momentum",
        (0.006, 0.012),
        3.0,
        depth=1,
    ),
    Recipe(_family("poisson", u.counts, models.regressor, u.poisson_nll), "sgd", (0.2, 0.5), 1.0),
    Recipe(
        _family("bare_residual", data.noisy_digits, u.bare_residual_net),
        "momentum",
        (0.07, 0.14),
        0.5,
        depth=4,
    ),
]
SET_ASIDE = [
    Recipe(_family("gru", u.echoes, u.gru_echo), "momentum", (1.1, 1.8), 0.25, 24),
    Recipe(_family("gated", data.noisy_digits, u.gated_net), "adam", (0.012, 0.03), 0.5, depth=4),
    Recipe(
        _family("rollout", u.swings, u.Rollout, squared_error),
        "momentum",
        (0.008, 0.02),
        1.0,
        depth=1,
    ),
    Recipe(
        _family("factors", u.ratings, u.Factors, squared_error),
        "sgd",
        (2.0, 4.0),
        1.0,
        6,
        batch_size=64,
    ),
    Recipe(
        _family("importance_weights", u.weighted_digits, models.mlp, u.weighted_cross_entropy),
        "momentum",
        (0.02, 0.06),
        1.0,
    ),
]


def draw_steady(index: int, recipe: Recipe, healthy: bool, seed: str) -> Case:
    dice = Dice(seed)
    steps, sizes = dice.randint(600, 1000), (recipe.width, recipe.depth, recipe.batch_size)
    rate, schedule = dice.between(*recipe.rates), Schedule("late_decay", steps, WARM_UP)
    job = Job(recipe.family, recipe.optimizer, rate, schedule, steps, *sizes)
    job = replace(job, seed=dice.randrange(2**31), lr=rate / SLOWER if healthy else rate)
    reference = job if healthy else replace(job, clip=recipe.clip)
    return Case(index, "slow_and_steady" if healthy else "needs_a_clip", job, reference)


def has_gained(reference: Run) -> bool:
    return reference.initial - reference.final >= LEARNT * abs(reference.initial)


def steady_slots(pool: str, candidates: int) -> list[list[Case]]:
    recipes = SET_ASIDE if "aside" in pool else TUNE
    draws = [(r, n) for r in recipes for n in range(2 * DRAWS - 1)]
    return [
        [
            draw_steady(index, recipe, n % 2 == 1, f"{pool} {recipe.family.name} {n} {attempt}")
            for attempt in range(candidates)
        ]
        for index, (recipe, n) in enumerate(draws)
    ]
