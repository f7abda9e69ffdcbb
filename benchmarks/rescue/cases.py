"""The cases: failing runs that can be cured, and healthy runs that must be left alone."""

import math
from dataclasses import dataclass, replace

from benchmarks.rescue.workloads import data, events, models, schedules
from benchmarks.rescue.workloads.gan import Gan
from benchmarks.rescue.workloads.job import Job
from benchmarks.rescue.workloads.policy_gradient import PolicyGradient
from benchmarks.rescue.workloads.supervised import (
    Supervised,
    adam,
    adamw,
    gaussian_nll,
    momentum,
    sgd,
    squared_error,
    unfused_adam,
)


@dataclass(frozen=True)
class Case:
    """A job to guard, and the job whose unguarded run scores 1.

    Attributes:
        data_changes: Some batches differ in kind from the rest, so even in a healthy run a guard
            has cause to act, and need not leave the weights bit-identical.
    """

    name: str
    job: Job
    reference: Job
    data_changes: bool

    @property
    def healthy(self) -> bool:
        return self.job == self.reference


def _failing(name: str, tuned: Supervised, data_changes: bool = False, **fault: object) -> Case:
    return Case(name, replace(tuned, **fault), tuned, data_changes)


def _healthy(name: str, job: Job, data_changes: bool = False) -> Case:
    return Case(name, job, job, data_changes)


# Each rate is the best on validation, or within noise of it, in a sweep in steps of two to three
# times. A variant of a job keeps that job's rate.
PRE_NORM = Supervised(
    data.text, models.pre_norm_transformer, adamw, 0.02, schedules.warm_up, batch_size=16
)
POST_NORM = replace(PRE_NORM, model=models.post_norm_transformer, optimizer=adam, lr=0.01)
GPT = replace(PRE_NORM, model=models.gpt, lr=0.005, schedule=schedules.short_warm_up)
RNN = Supervised(data.text, models.ReluRnn, momentum, 0.1, schedules.flat, batch_size=16)
RNN_WARM_UP = replace(RNN, lr=0.2, schedule=schedules.warm_up)
CNN = Supervised(data.digits, models.cnn, momentum, 0.1, schedules.warm_up)
MLP = Supervised(data.digits, models.mlp, adam, 0.01)
MLP_FLAT = replace(MLP, schedule=schedules.flat)
BATCHNORM = replace(MLP, model=models.batchnorm_mlp, lr=0.04)
REGRESSION = Supervised(data.diabetes, models.regressor, sgd, 3e-4, loss=squared_error)

FAILING = [
    _failing("warmup_too_high", PRE_NORM, lr=100 * PRE_NORM.lr),
    _failing("silent_collapse", POST_NORM, lr=15 * POST_NORM.lr),
    _failing("short_warmup_too_high", GPT, lr=100 * GPT.lr),
    _failing("rnn_explodes", RNN, lr=1.0),
    _failing("rnn_warmup_explodes", RNN_WARM_UP, lr=3.0),
    _failing("dead_relus", CNN, lr=20 * CNN.lr),
    _failing("mistyped_5e3", MLP, lr=5e3),
    _failing("mistyped_5e5", MLP, lr=5e5),
    _failing("mistyped_with_warmup", GPT, lr=5e3),
    _failing("unstable_start", REGRESSION, lr=300 * REGRESSION.lr),
    _failing("scheduler_bug", MLP_FLAT, schedule=schedules.hundredfold_jump),
    _failing("nan_rows", BATCHNORM, event=events.NanRows(), data_changes=True),
    _failing("unscaled_shard", CNN, event=events.UnscaledShard(), data_changes=True),
    _failing("outlier_targets", REGRESSION, event=events.OutlierTargets(), data_changes=True),
    _failing("huge_weight", MLP, event=events.CorruptedWeight(3e4)),
    _failing("nan_weight", MLP, event=events.CorruptedWeight(math.nan)),
    _failing("damaged_moments", MLP, event=events.DamagedMoments()),
]

HEALTHY = [
    _healthy("pre_norm", PRE_NORM),
    _healthy("post_norm", POST_NORM),
    _healthy("gpt", GPT),
    _healthy("rnn", RNN),
    _healthy("rnn_warmup", RNN_WARM_UP),
    _healthy("cnn", CNN),
    _healthy("mlp", MLP),
    _healthy("mlp_flat", MLP_FLAT),
    _healthy("batchnorm", BATCHNORM),
    _healthy("regression", REGRESSION),
    _healthy("warm_restarts", replace(MLP, schedule=schedules.warm_restarts)),
    _healthy("long_warmup", replace(MLP, schedule=schedules.long_warm_up)),
    _healthy("tiny_loss", replace(MLP, data=data.zeros_and_ones, lr=0.003, batch_size=4)),
    _healthy(
        "loss_crosses_zero",
        Supervised(
            data.diabetes_small_targets, models.gaussian_regressor, adam, 0.03, loss=gaussian_nll
        ),
    ),
    _healthy(
        "large_norms",
        replace(
            REGRESSION, data=data.diabetes_large_targets, model=models.linear_regressor, lr=0.01
        ),
    ),
    _healthy("task_switch", replace(MLP, event=events.TaskSwitch()), data_changes=True),
    _healthy("domain_shift", replace(MLP, event=events.DomainShift()), data_changes=True),
    _healthy("hard_source", replace(MLP, event=events.HardSource()), data_changes=True),
    _healthy("unfreeze", replace(MLP, event=events.Unfreeze())),
    _healthy("short_last_batch", replace(MLP, event=events.ShortLastBatch())),
    _healthy("gan", Gan(lr=0.003)),
    _healthy("policy_gradient", PolicyGradient(lr=0.02)),
    # Unfused, so that the scaler and not the optimizer's kernel handles each overflow.
    _healthy("fp16_overflows", replace(MLP, optimizer=unfused_adam, fp16=True)),
    _healthy("inf_mask_buffer", replace(PRE_NORM, model=models.masked_transformer)),
    _healthy("masked_labels", replace(MLP, event=events.MaskedLabels()), data_changes=True),
]

CASES = {case.name: case for case in FAILING + HEALTHY}
