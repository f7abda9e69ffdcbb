"""Fixed cases of 600 steps. They are the floor that any policy must keep."""

import math
from dataclasses import replace

from benchmarks.rescue.scoring import Case
from benchmarks.rescue.workloads import data, events, models, tasks
from benchmarks.rescue.workloads.job import Family, Job
from benchmarks.rescue.workloads.schedules import Schedule
from benchmarks.rescue.workloads.tasks import Supervised, cross_entropy, squared_error

STEPS = 600
MID_RUN = STEPS // 2
FLAT, COSINE = Schedule("flat", STEPS), Schedule("cosine", STEPS)
SHORT_WARM_UP, WARM_UP, LONG_WARM_UP = (replace(COSINE, warm_up=n) for n in (30, 360, 510))


def _job(family: Family, optimizer: str, lr: float, size: tuple[int, int, int]) -> Job:
    return Job(family, optimizer, lr, COSINE, STEPS, *size)


def _text(name: str, model: object, optimizer: str, lr: float, schedule: Schedule) -> Job:
    family = Family(name, Supervised, data.text, model, cross_entropy)
    return Job(family, optimizer, lr, schedule, STEPS, width=32, depth=2, batch_size=16)


def _digits(name: str, model: object) -> Family:
    return Family(name, Supervised, data.digits, model, cross_entropy)


# Each rate is the best on validation, or within noise of it, in a sweep in steps of two to three
# times. A variant of a job keeps that job's rate.
PRE_NORM = _text("pre_norm", models.pre_norm_transformer, "adamw", 0.02, WARM_UP)
POST_NORM = _text("post_norm", models.post_norm_transformer, "adam", 0.01, WARM_UP)
GPT = _text("gpt", models.gpt, "adamw", 0.005, SHORT_WARM_UP)
MASKED = _text("masked_transformer", models.masked_transformer, "adamw", 0.02, WARM_UP)
RNN = replace(_text("rnn", models.relu_rnn, "momentum", 0.1, FLAT), depth=1)
RNN_WARM_UP = replace(RNN, lr=0.2, schedule=WARM_UP)
CNN = replace(_job(_digits("cnn", models.cnn), "momentum", 0.1, (8, 2, 32)), schedule=WARM_UP)
MLP = _job(_digits("mlp", models.mlp), "adam", 0.01, (64, 2, 32))
MLP_FLAT = replace(MLP, schedule=FLAT)
BATCHNORM = _job(_digits("batchnorm", models.batchnorm_mlp), "adam", 0.04, (64, 1, 32))
TWO_DIGITS = _job(replace(MLP.family, data=data.zeros_and_ones), "adam", 0.003, (64, 2, 4))
DIABETES = Family("regression", Supervised, data.diabetes, models.regressor, squared_error)
REGRESSION = _job(DIABETES, "sgd", 3e-4, (32, 1, 32))
LARGE_NORMS = _job(replace(DIABETES, data=data.diabetes_large_targets), "sgd", 0.01, (32, 0, 32))
SMALL_TARGETS = Family(
    "gaussian",
    Supervised,
    data.diabetes_small_targets,
    models.gaussian_regressor,
    tasks.gaussian_nll,
)
BANDIT = Family("policy_gradient", tasks.PolicyGradient, data.digits, models.mlp)

# The tuned job, and what is changed in it.
FAILING = {
    "warmup_too_high": (PRE_NORM, {"lr": 100 * PRE_NORM.lr}),
    "silent_collapse": (POST_NORM, {"lr": 15 * POST_NORM.lr}),
    "short_warmup_too_high": (GPT, {"lr": 100 * GPT.lr}),
    "rnn_explodes": (RNN, {"lr": 1.0}),
    "rnn_warmup_explodes": (RNN_WARM_UP, {"lr": 3.0}),
    "dead_relus": (CNN, {"lr": 20 * CNN.lr}),
    "mistyped_5e3": (MLP, {"lr": 5e3}),
    "mistyped_5e5": (MLP, {"lr": 5e5}),
    "mistyped_with_warmup": (GPT, {"lr": 5e3}),
    "unstable_start": (REGRESSION, {"lr": 300 * REGRESSION.lr}),
    "scheduler_bug": (MLP_FLAT, {"event": events.RateJump(MID_RUN, size=100)}),
    "nan_rows": (BATCHNORM, {"event": events.BadRows(size=math.nan)}),
    "unscaled_shard": (CNN, {"event": events.UnscaledShard(MID_RUN, 12)}),
    "outlier_targets": (REGRESSION, {"event": events.OutlierTargets()}),
    "huge_weight": (MLP, {"event": events.CorruptedWeight(MID_RUN, size=3e4)}),
    "nan_weight": (MLP, {"event": events.CorruptedWeight(MID_RUN, size=math.nan)}),
    "damaged_moments": (MLP, {"event": events.DamagedMoments(MID_RUN, size=100)}),
}
HEALTHY = {
    "pre_norm": PRE_NORM,
    "post_norm": POST_NORM,
    "gpt": GPT,
    "rnn": RNN,
    "rnn_warmup": RNN_WARM_UP,
    "cnn": CNN,
    "mlp": MLP,
    "mlp_flat": MLP_FLAT,
    "batchnorm": BATCHNORM,
    "regression": REGRESSION,
    "warm_restarts": replace(MLP, schedule=Schedule("restarts", STEPS // 4)),
    "long_warmup": replace(MLP, schedule=LONG_WARM_UP),
    "tiny_loss": TWO_DIGITS,
    "loss_crosses_zero": _job(SMALL_TARGETS, "adam", 0.03, (32, 0, 32)),
    "large_norms": LARGE_NORMS,
    "task_switch": replace(MLP, event=events.TaskSwitch(MID_RUN)),
    "domain_shift": replace(MLP, event=events.DomainShift(MID_RUN)),
    "hard_source": replace(MLP, event=events.HardSource()),
    "unfreeze": replace(MLP, event=events.Unfreeze(MID_RUN)),
    "short_last_batch": replace(MLP, event=events.ShortLastBatch(length=43)),
    "gan": _job(Family("gan", tasks.Gan, data.digits, models.gan), "gan_adam", 0.003, (64, 1, 64)),
    "policy_gradient": _job(BANDIT, "adam", 0.02, (64, 2, 128)),
    # Unfused, so that the scaler and not the optimizer's kernel handles each overflow.
    "fp16_overflows": replace(MLP, optimizer="unfused_adam", fp16=True),
    "inf_mask_buffer": replace(MASKED, depth=1),
    "masked_labels": replace(MLP, event=events.MaskedLabels()),
}
GRADUAL = {"warmup_too_high", "silent_collapse", "rnn_warmup_explodes", "dead_relus"}
DATA_CHANGES = {"nan_rows", "unscaled_shard", "outlier_targets"}
DATA_CHANGES |= {"task_switch", "domain_shift", "hard_source", "masked_labels"}


def classic_cases(seed: int) -> list[Case]:
    recipes = FAILING | {kind: (job, {}) for kind, job in HEALTHY.items()}
    cases = []
    for index, (kind, (tuned, fault)) in enumerate(recipes.items()):
        reference = replace(tuned, seed=seed)
        job = replace(reference, **fault)
        cases.append(Case(index, kind, job, reference, kind in DATA_CHANGES, kind in GRADUAL))
    return cases
