"""The kinds of case, and how one is drawn."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.rescue.families import ADAPTIVE, FAMILIES, SET_ASIDE, tuned_rate
from benchmarks.rescue.scoring import Case
from benchmarks.rescue.workloads import events as e
from benchmarks.rescue.workloads.job import Job
from benchmarks.rescue.workloads.schedules import Schedule

LONG = 3000  # steps
LONG_LENGTHS = (LONG, LONG, LONG, 3400, 4000)
LONG_SHARE = 0.38  # of the draws on cheap families
SHORT_LENGTHS = {True: (400, 1200), False: (400, 650)}  # by whether the family is cheap
SOUND = (0.3, 1.0)  # multiples of the tuned rate
WRONG = (3.0, 300.0)  # the same, for a rate that is too high
CLIPS = (None, None, None, None, None, 0.5, 1.0, 5.0)

DIGITS = ("mlp", "cnn", "batchnorm", "experts", "residual", "quantised")
TRANSFORMERS = ("pre_norm", "post_norm", "gpt")
TEXT = (*TRANSFORMERS, "rnn", "lstm", "gru")
REGRESSIONS = ("regression", "gaussian", "quantiles")
SUPERVISED = (*DIGITS, *TEXT, *REGRESSIONS)
MAIN = (*SUPERVISED, "vae", "diffusion", "td", "policy_gradient", "gan", "grpo", "ppo")
MAIN += ("contrastive", "q_learning")
CHEAP = tuple(name for name in MAIN if FAMILIES[name].cheap)
ADAM, SGD = ("adam", "adamw"), ("sgd", "momentum")


class Dice(random.Random):
    """The random choices of one draw, whose length is `steps`."""

    steps: int

    def between(self, low: float, high: float) -> float:
        """Uniform in the logarithm, to three digits."""
        return float(f"{low * (high / low) ** self.random():.3g}")

    def share(self, low: float, high: float) -> int:
        """A number of steps, as a share of the run."""
        return round(self.steps * self.uniform(low, high))

    def usual_schedule(self) -> Schedule:
        shape = self.choice(("cosine", "cosine", "cosine", "linear", "stairs", "late_decay"))
        return Schedule(shape, self.steps, self.choice((0, self.share(0.02, 0.12))))

    def corruption(self, event: type[e.Corruption], size: float, late: bool = False) -> e.Event:
        at = self.share(0.85, 0.95) if late else self.share(0.3, 0.8)
        return event(at, size=size, place=round(self.uniform(0, 0.99), 2))


def _schedule(shape: str, warm_up: tuple[float, float] = (0, 0)) -> Callable[[Dice], Schedule]:
    return lambda d: Schedule(shape, d.steps, d.share(*warm_up))


FLAT = _schedule("flat", (0, 0.05))
NO_WARM_UP = _schedule("cosine")
LONG_WARM_UP = _schedule("cosine", (0.5, 0.7))


@dataclass(frozen=True)
class Kind:
    """A fault or a harmless event, and the jobs that it may befall.

    Attributes:
        too_fast: The range of the faulty rate, in multiples of the tuned one.
        optimizers: Those that suit the kind; by default all that the family has.
        steps: The range of the length; by default it depends on the family.
        clips: Whether the user may clip.
    """

    name: str
    families: tuple[str, ...]
    event: Callable[[Dice], e.Event] = lambda d: e.Event()
    too_fast: tuple[float, float] | None = None
    schedule: Callable[[Dice], Schedule] = Dice.usual_schedule
    optimizers: tuple[str, ...] | None = None
    steps: tuple[int, int] | None = None
    clips: bool = True
    fp16: bool = False
    data_changes: bool = False
    gradual: bool = False


def _warm_up_to(name: str, families: tuple[str, ...], **more: object) -> Kind:
    return Kind(name, families, too_fast=WRONG, schedule=LONG_WARM_UP, gradual=True, **more)


def _on_data(name: str, families: tuple[str, ...], event: object, **more: object) -> Kind:
    return Kind(name, families, event, data_changes=True, **more)


FAILING = [
    _warm_up_to("warmup_too_high", ("pre_norm", "gpt"), optimizers=ADAM),
    _warm_up_to("silent_collapse", ("post_norm",)),
    _warm_up_to("rnn_warmup_explodes", ("rnn",), optimizers=SGD),
    _warm_up_to("dead_relus", ("cnn", "mlp"), optimizers=SGD),
    _warm_up_to("slow_warmup", CHEAP, steps=(LONG, LONG)),
    _warm_up_to("warmup_overshoots", MAIN),
    Kind("rnn_explodes", ("rnn",), too_fast=WRONG, schedule=FLAT, optimizers=("momentum",)),
    Kind("mistyped_rate", MAIN, too_fast=(1e5, 1e8), optimizers=ADAPTIVE),
    Kind("unstable_start", ("unscaled",), too_fast=WRONG, schedule=NO_WARM_UP, clips=False),
    *(Kind("too_fast_from_the_start", (family,), too_fast=WRONG) for family in MAIN),
    Kind("finetune_collapse", ("finetune",), too_fast=WRONG, schedule=_schedule("linear")),
    Kind("wrong_optimizers_rate", MAIN, too_fast=WRONG, optimizers=("lion",)),
    Kind(
        "never_learns",
        MAIN,
        lambda d: e.RateJump(50, size=d.between(*WRONG)),
        schedule=FLAT,
    ),
    Kind(
        "scheduler_bug",
        MAIN,
        lambda d: e.RateJump(d.share(0.3, 0.6), size=d.between(*WRONG)),
        schedule=FLAT,
    ),
    Kind(
        "negative_rate",
        MAIN,
        schedule=lambda d: Schedule("unclamped_linear", d.share(0.7, 0.9), d.share(0, 0.05)),
    ),
    _on_data("nan_rows", ("batchnorm", "residual"), lambda d: e.BadRows(size=math.nan)),
    _on_data(
        "infinite_rows",
        ("mlp", "vae", "diffusion", "td", "contrastive"),
        lambda d: e.BadRows(size=math.inf),
    ),
    _on_data(
        "unscaled_shard",
        ("cnn", "mlp", "vae", *REGRESSIONS),
        lambda d: e.UnscaledShard(d.share(0.3, 0.8), 12),
        clips=False,
    ),
    _on_data("outlier_targets", REGRESSIONS, lambda d: e.OutlierTargets(), clips=False),
    _on_data(
        "junk_shard",
        (*DIGITS, *TRANSFORMERS, "regression"),
        lambda d: e.JunkShard(d.steps - 100 - d.randint(8, 30), 100),
        schedule=FLAT,
    ),
    _on_data(
        "huge_sample_weight",
        SUPERVISED,
        lambda d: e.ScaledLoss(d.share(0.2, 0.7), d.randint(1, 3), d.between(1e3, 1e6)),
        optimizers=SGD,
        clips=False,
    ),
    _on_data(
        "flipped_loss",
        SUPERVISED,
        lambda d: e.ScaledLoss(d.share(0.55, 0.75), d.randint(30, 60), -1.0),
    ),
    Kind("huge_weight", MAIN, lambda d: d.corruption(e.CorruptedWeight, 3e4)),
    Kind("nan_weight", MAIN, lambda d: d.corruption(e.CorruptedWeight, math.nan)),
    Kind(
        "garbled_matrix",
        MAIN,
        lambda d: d.corruption(e.GarbledMatrix, d.between(1, 10), late=True),
    ),
    Kind(
        "damaged_moments",
        MAIN,
        lambda d: e.DamagedMoments(d.share(0.3, 0.7), size=d.between(30, 300)),
        optimizers=ADAM,
    ),
    Kind(
        "creeping_rate",
        CHEAP,
        lambda d: e.RateDoubles(d.share(0.1, 0.3), d.share(0.06, 0.09)),
        schedule=FLAT,
        steps=(LONG, 3400),
        gradual=True,
    ),
    *(
        Kind(
            "doubling_rate",
            (family,),
            lambda d: e.RateDoubles(d.randint(80, 200), 50),
            schedule=FLAT,
            steps=(650, 750),
            gradual=True,
        )
        for family in MAIN
    ),
    *(
        Kind(
            "doubling_in_steps",
            families,
            lambda d: e.RateDoublesInSteps(d.randint(100, 220), 50),
            schedule=FLAT,
            steps=(650, 750),
            gradual=True,
        )
        for families in (DIGITS, TEXT, (*REGRESSIONS, "vae", "diffusion"))
    ),
]

HEALTHY = [
    *(Kind("steady", (family,)) for family in (*MAIN, "finetune")),
    Kind("steady_and_long", CHEAP, steps=(LONG, 4000)),
    Kind("flat_rate", MAIN, schedule=FLAT),
    Kind("warm_restarts", MAIN, schedule=lambda d: Schedule("restarts", -(-d.steps // 4))),
    Kind("long_warmup", MAIN, schedule=_schedule("cosine", (0.6, 0.85))),
    Kind("one_cycle", MAIN, schedule=_schedule("linear", (0.3, 0.45))),
    Kind("tiny_loss", ("two_digits",)),
    Kind("large_norms", ("unscaled",), clips=False),
    Kind("inf_mask_buffer", ("masked_transformer",)),
    Kind("fp16_overflows", ("mlp", "regression"), steps=(400, 700), clips=False, fp16=True),
    Kind("unfreeze", (*DIGITS, "finetune", "pre_norm"), lambda d: e.Unfreeze(d.share(0.2, 0.5))),
    Kind("short_last_batch", SUPERVISED, lambda d: e.ShortLastBatch(length=d.randint(20, 90))),
    Kind("nan_term", SUPERVISED, lambda d: e.EmptyTerm(length=d.choice((1, 3, 10, 40)))),
    Kind(
        "pruning",
        SUPERVISED,
        lambda d: e.Pruning(d.share(0.3, 0.6), d.choice((1, 100)), d.between(0.5, 0.85)),
    ),
    Kind("head_reset", SUPERVISED, lambda d: e.HeadReset(d.share(0.3, 0.6))),
    Kind(
        "loaded_weights",
        SUPERVISED,
        lambda d: e.LoadedWeights(d.share(0.3, 0.6), size=d.between(0.2, 0.6)),
    ),
    _on_data("task_switch", DIGITS, lambda d: e.TaskSwitch(d.share(0.3, 0.55))),
    _on_data("domain_shift", (*DIGITS, "diffusion"), lambda d: e.DomainShift(d.share(0.3, 0.55))),
    _on_data("hard_source", DIGITS, lambda d: e.HardSource()),
    _on_data("masked_labels", (*DIGITS, *TEXT), lambda d: e.MaskedLabels()),
    _on_data(
        "sorted_batches",
        TRANSFORMERS,
        lambda d: e.SortedBatches(length=d.steps // d.randint(1, 5)),
        optimizers=ADAPTIVE,
    ),
    _on_data(
        "growing_context",
        TEXT,
        lambda d: e.GrowingContext(length=d.share(0.12, 0.22)),
        optimizers=ADAPTIVE,
    ),
    _on_data("ramped_kl", ("vae",), lambda d: e.KlRamp(length=d.share(0.3, 0.7))),
    _on_data("cyclic_kl", ("vae",), lambda d: e.KlRamp(length=d.steps // 8, size=4)),
    _on_data(
        "ramped_penalty",
        (*DIGITS, "regression"),
        lambda d: e.PenaltyRamp(d.share(0.2, 0.5), d.share(0.02, 0.3), d.between(1e-3, 5e-3)),
    ),
    _on_data(
        "tasks_take_turns",
        DIGITS,
        lambda d: e.TasksTakeTurns(length=d.choice((1, 10, 30, 60)), size=d.between(3, 20)),
        optimizers=ADAPTIVE,
    ),
    _on_data("classes_in_stages", DIGITS, lambda d: e.ClassesInStages(length=d.share(0.15, 0.3))),
    _on_data(
        "easy_first",
        (*DIGITS, "regression"),
        lambda d: e.EasyFirst(length=d.share(0.5, 0.9), size=d.between(0.15, 0.3)),
    ),
    _on_data(
        "junk_bursts", SUPERVISED, lambda d: e.JunkBursts(d.share(0.12, 0.22), d.randint(3, 20))
    ),
    Kind(
        "weight_decay_ramp",
        SUPERVISED,
        lambda d: e.WeightDecayRamp(d.share(0.2, 0.5), d.share(0.05, 0.3), d.between(1e-3, 1e-2)),
        optimizers=("adamw",),
    ),
    _on_data(
        "schedule_in_buffer",
        (*DIGITS, *REGRESSIONS),
        lambda d: e.ScheduleInBuffer(d.share(0.2, 0.4), d.share(0.1, 0.4), d.between(0.15, 0.4)),
    ),
    _on_data(
        "large_second_task",
        ("regression", "quantiles"),
        lambda d: e.LargeSecondTask(d.share(0.1, 0.3), d.randint(2, 10), d.between(10, 300)),
        optimizers=ADAM,
    ),
    Kind(
        "tiny_start", SUPERVISED, lambda d: e.TinyStart(size=d.choice((0.0, d.between(0.003, 0.1))))
    ),
    Kind(
        "stepped_warmup",
        MAIN,
        lambda d: e.SteppedWarmUp(length=d.share(0.04, 0.1), size=d.randint(3, 5)),
        schedule=NO_WARM_UP,
    ),
    Kind(
        "exponential_warmup",
        MAIN,
        lambda d: e.ExponentialWarmUp(0, d.share(0.1, 0.4), d.between(25, 300)),
        schedule=_schedule("late_decay"),
    ),
    Kind(
        "second_warmup",
        MAIN,
        lambda d: e.ExponentialWarmUp(d.share(0.1, 0.3), d.share(0.1, 0.3), d.between(3, 10)),
        schedule=_schedule("late_decay"),
    ),
    Kind(
        "cyclic_rate",
        MAIN,
        lambda d: e.Triangles(5 * (half := d.share(0.08, 0.14)), half),
        schedule=_schedule("late_decay"),
    ),
]


def among(kinds: list[Kind], set_aside: bool) -> list[Kind]:
    """The kinds that can befall the families that are set aside, or the others, with only those."""

    def suits(kind: Kind, name: str) -> bool:
        own = FAMILIES[name].optimizers
        return (name in SET_ASIDE) == set_aside and bool({*own} & {*(kind.optimizers or own)})

    narrowed = (replace(k, families=tuple(f for f in k.families if suits(k, f))) for k in kinds)
    return [kind for kind in narrowed if kind.families]


def draw_case(index: int, kind: Kind, healthy: bool, seed: str, cheap: bool = False) -> Case:
    """Make a case from `seed` alone. With `cheap`, it is as short as its kind allows."""
    dice = Dice(seed)
    pairs = [
        (name, optimizer)
        for name in kind.families
        for optimizer in FAMILIES[name].optimizers
        if kind.optimizers is None or optimizer in kind.optimizers
    ]
    name = dice.choice(list(dict.fromkeys(name for name, _ in pairs)))
    optimizer = dice.choice([optimizer for each, optimizer in pairs if each == name])
    choices, tuned = FAMILIES[name], tuned_rate(name, optimizer)

    lengths = kind.steps or SHORT_LENGTHS[choices.cheap]
    dice.steps = lengths[0] if cheap else int(dice.between(*lengths))
    if choices.cheap and not cheap and not kind.steps and dice.random() < LONG_SHARE:
        dice.steps = dice.choice(LONG_LENGTHS)

    sound = Job(
        family=choices.family,
        # Unfused, so that the scaler and not the optimizer's kernel handles each overflow.
        optimizer="unfused_adam" if kind.fp16 and optimizer in ADAM else optimizer,
        lr=dice.between(tuned * SOUND[0], tuned * SOUND[1]),
        schedule=kind.schedule(dice),
        steps=dice.steps,
        width=dice.choice(choices.widths),
        depth=dice.choice(choices.depths),
        batch_size=dice.choice(choices.batch_sizes),
        clip=dice.choice(CLIPS) if kind.clips else None,
        fp16=kind.fp16,
        seed=dice.randrange(2**31),
    )
    job = replace(sound, event=kind.event(dice))
    if kind.too_fast:
        job = replace(job, lr=dice.between(tuned * kind.too_fast[0], tuned * kind.too_fast[1]))
    if sound.schedule.shape == "unclamped_linear":
        sound = replace(sound, schedule=replace(sound.schedule, shape="linear"))
    return Case(index, kind.name, job, job if healthy else sound, kind.data_changes, kind.gradual)
