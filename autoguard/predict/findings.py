"""What the predictor can find. The values are the reasons that decisions give."""

from enum import Enum


class Finding(Enum):
    NORMAL = "normal"
    # In this one step.
    OVERFLOW = "overflow"
    EMPTY = "no_targets"
    NON_FINITE = "non_finite"
    WILD = "outlier_batch"
    SPIKE = "gradient_spike"
    # In the weights.
    CORRUPT = "non_finite_state"
    LEAP = "weights_leapt"
    FREAK = "first_gradient_spike"
    JUMP = "loss_jump"
    DRIFT = "loss_drift"
    OVERHEATED = "oversized_updates"
    RUNAWAY = "runaway_norm"


SLOW = (Finding.DRIFT, Finding.OVERHEATED, Finding.RUNAWAY)
