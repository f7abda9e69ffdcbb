"""The families that draws are made from, and their tuned rates.

`python -m benchmarks.rescue.families [FAMILY ...]` sweeps the rates again, into `rates.json`.
"""

import json
import math
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from benchmarks.rescue.contenders.guard import Guard
from benchmarks.rescue.training import train
from benchmarks.rescue.workloads import data, models, tasks
from benchmarks.rescue.workloads.job import Family, Job
from benchmarks.rescue.workloads.schedules import Schedule
from benchmarks.rescue.workloads.tasks import Supervised, cross_entropy, squared_error

RATES = Path(__file__).with_name("rates.json")
SWEEP_STEPS = 300
SWEEP_FACTOR = 2.5  # between neighbouring rates
SWEEP_MARGIN = 0.005  # share of the gain by which a higher rate must win
FIRST_GUESS = {"sgd": 0.25, "momentum": 0.04, "rmsprop": 0.004, "lion": 0.0016, "gan_adam": 0.004}
ADAM_GUESS = 0.01
LEARNT = 0.75  # share of the way from untrained to the sweep's best that a sound run must go

ADAPTIVE = ("adam", "adamw", "rmsprop", "lion")
EVERY = ("sgd", "momentum", *ADAPTIVE)


@dataclass(frozen=True)
class Choices:
    """What a draw picks from. The sweep uses the first of each size.

    Attributes:
        cheap: A step takes under a millisecond, so the family may have long runs.
    """

    family: Family
    optimizers: tuple[str, ...]
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    cheap: bool = False


def _classifier(name: str, source: object, model: object) -> Family:
    return Family(name, Supervised, source, model, cross_entropy)


def _dense(family: Family, optimizers: tuple[str, ...], depths: tuple[int, ...]) -> Choices:
    return Choices(family, optimizers, (32, 24, 48), depths, (32, 16, 64), cheap=True)


def _transformer(name: str, model: object, optimizers: tuple[str, ...]) -> Choices:
    return Choices(_classifier(name, data.text, model), optimizers, (24, 16), (1, 1, 2), (8, 12))


def _recurrent(name: str, model: object, optimizers: tuple[str, ...]) -> Choices:
    return Choices(_classifier(name, data.short_text, model), optimizers, (16, 12), (1,), (16, 24))


_ALL = [
    _dense(_classifier("mlp", data.noisy_digits, models.mlp), EVERY, (2, 1, 3)),
    _dense(
        _classifier("batchnorm", data.noisy_digits, models.batchnorm_mlp),
        ("sgd", "momentum", "adam", "adamw"),
        (1, 2),
    ),
    Choices(
        _classifier("cnn", data.noisy_digits, models.cnn),
        ("sgd", "momentum", "adam", "rmsprop"),
        (6, 4, 8),
        (2, 3),
        (16, 24),
    ),
    _transformer("pre_norm", models.pre_norm_transformer, ("adam", "adamw", "lion", "momentum")),
    _transformer("post_norm", models.post_norm_transformer, ("adam", "adamw")),
    _transformer("gpt", models.gpt, ("adam", "adamw", "lion")),
    _recurrent("rnn", models.relu_rnn, ("sgd", "momentum", "adam")),
    _recurrent("lstm", models.lstm, ("adam", "adamw", "rmsprop")),
    _dense(
        Family("regression", Supervised, data.friedman, models.regressor, squared_error),
        EVERY,
        (2, 1),
    ),
    _dense(
        Family(
            "gaussian", Supervised, data.friedman, models.gaussian_regressor, tasks.gaussian_nll
        ),
        ("adam", "adamw", "rmsprop"),
        (1, 2),
    ),
    Choices(
        Family("vae", tasks.Vae, data.digits, models.vae),
        ("adam", "adamw", "rmsprop"),
        (32, 48),
        (1,),
        (32, 16),
    ),
    Choices(
        Family("diffusion", tasks.Diffusion, data.digits, models.denoiser),
        ("adam", "adamw", "lion"),
        (64, 48),
        (1, 2),
        (32, 48),
        cheap=True,
    ),
    _dense(
        Family("td", tasks.TemporalDifference, data.digits, models.value_net),
        ("sgd", "adam", "rmsprop"),
        (1, 2),
    ),
    Choices(
        Family("policy_gradient", tasks.PolicyGradient, data.digits, models.mlp),
        ("adam", "rmsprop"),
        (32, 48),
        (1, 2),
        (64, 96),
    ),
    Choices(
        Family("gan", tasks.Gan, data.digits, models.gan),
        ("gan_adam", "rmsprop"),
        (32, 48),
        (1,),
        (32, 48),
    ),
    Choices(
        Family("grpo", tasks.Grpo, data.digits, models.with_frozen_copy),
        ("adam", "adamw"),
        (32, 48),
        (1, 2),
        (16, 24),
    ),
    Choices(
        Family("ppo", tasks.Ppo, data.digits, models.actor_critic),
        ("adam",),
        (32, 48),
        (1, 2),
        (128, 96),
    ),
    # Set aside: they are run only to report.
    Choices(
        _classifier("experts", data.noisy_digits, models.Experts),
        ("adam", "adamw", "momentum"),
        (24, 32),
        (1,),
        (32, 16),
    ),
    Choices(
        _classifier("residual", data.noisy_digits, models.residual_net),
        EVERY,
        (32, 24),
        (2, 1),
        (32, 16, 64),
    ),
    _dense(
        _classifier("quantised", data.noisy_digits, models.quantised_mlp),
        ("momentum", "adam"),
        (1, 2),
    ),
    _recurrent("gru", models.gru, ("adam", "adamw", "lion")),
    _dense(
        Family("quantiles", Supervised, data.friedman, models.forecaster, tasks.pinball),
        EVERY,
        (2, 1),
    ),
    _dense(
        Family("contrastive", tasks.Contrastive, data.digits, models.projector),
        ("momentum", "adam", "adamw"),
        (1, 2),
    ),
    Choices(
        Family("q_learning", tasks.QLearning, data.digits, models.with_frozen_copy),
        ("adam", "rmsprop"),
        (48, 32),
        (1, 2),
        (64, 96),
    ),
    # Each of the rest serves a kind or two.
    Choices(
        _classifier("finetune", data.noisy_digits, models.pretrained_encoder),
        ("adam", "adamw"),
        (24,),
        (2,),
        (16, 8),
    ),
    _transformer("masked_transformer", models.masked_transformer, ("adamw",)),
    Choices(
        _classifier("two_digits", data.zeros_and_ones, models.mlp), ("adam",), (32,), (2,), (4, 8)
    ),
    _dense(
        Family("unscaled", Supervised, data.friedman_unscaled, models.regressor, squared_error),
        ("sgd",),
        (1,),
    ),
]
FAMILIES = {choices.family.name: choices for choices in _ALL}
SET_ASIDE = ("experts", "residual", "quantised", "gru", "quantiles", "contrastive", "q_learning")


@cache
def _table() -> dict[str, dict]:
    return json.loads(RATES.read_text())


def tuned_rate(family: str, optimizer: str) -> float:
    return _table()[family]["rates"][optimizer]


def has_learnt(family: str, final: float) -> bool:
    """Whether a validation loss is near enough to the best that the sweep reached."""
    row = _table()[family]
    return row["untrained"] - final >= LEARNT * (row["untrained"] - row["best"])


def _sweep(choices: Choices, optimizer: str) -> tuple[float, float, float]:
    """Climb to the best rate. Returns it, and the validation loss before and after training."""
    schedule = Schedule("cosine", SWEEP_STEPS, SWEEP_STEPS // 20)
    sizes = choices.widths[0], choices.depths[0], choices.batch_sizes[0]

    def rate(rung: int) -> float:
        return float(f"{FIRST_GUESS.get(optimizer, ADAM_GUESS) * SWEEP_FACTOR**rung:.2g}")

    @cache
    def losses(rung: int) -> tuple[float, float]:
        run = train(
            Job(choices.family, optimizer, rate(rung), schedule, SWEEP_STEPS, *sizes), Guard
        )
        return run.initial, run.final if math.isfinite(run.final) else math.inf

    def beats_the_next_lower(rung: int) -> bool:
        initial, final = losses(rung)
        gain = initial - final
        return gain > 0.1 * initial and final + SWEEP_MARGIN * gain < losses(rung - 1)[1]

    rung = 0
    while not beats_the_next_lower(rung) and rung > -15:
        rung -= 1
    while beats_the_next_lower(rung + 1):
        rung += 1
    return rate(rung), *losses(rung)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(FAMILIES):
        sys.exit(f"no family {', '.join(unknown)}: choose from {', '.join(FAMILIES)}")
    table = _table() if names else {}
    for name in names or FAMILIES:
        found = {each: _sweep(FAMILIES[name], each) for each in FAMILIES[name].optimizers}
        _, untrained, best = min(found.values(), key=lambda row: row[2])
        rates = {optimizer: row[0] for optimizer, row in found.items()}
        table[name] = {"untrained": round(untrained, 4), "best": round(best, 4), "rates": rates}
        print(name, {each: (row[0], round(row[2], 3)) for each, row in found.items()}, flush=True)
        rows = (f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
        RATES.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main(sys.argv[1:])
