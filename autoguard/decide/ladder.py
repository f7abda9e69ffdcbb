"""The whole policy: in which state which finding gets which remedy. The manual shows this table."""

from enum import Enum
from typing import NamedTuple


class State(Enum):
    TRAINING = "training"
    WATCHING = "watching"  # the loss is high, and is being given time to heal
    HOLDING = "holding"  # old weights meet fresh batches, with no updates
    TESTING = "testing"  # a remedy is on trial, and what it replaced is set aside
    STOOD_DOWN = "stood down"  # no remedy helped, so only absurd and non-finite steps are answered


class Finding(Enum):
    """The values are the reasons that decisions give."""

    # In one step.
    OVERFLOW = "overflow"
    NAN_LOSS = "non_finite_loss"
    SPIKE = "gradient_spike"
    BAD_BATCH = "bad_batch"
    BAD_STREAK = "bad_streak"
    CORRUPT = "non_finite_state"
    EDITED = "weights_edited"
    # In the statistics.
    HIGH_LOSS = "high_loss"
    HEALED = "healed"
    CHECK_DUE = "check_due"
    RISK_RISING = "rising_risk"
    RISK_HIGH = "high_risk"
    RISK_LASTING = "lasting_risk"
    RISK_PASSED = "risk_passed"
    TOO_FAST = "contest"
    NOT_LEARNING = "not_learning"
    CALM = "calm"
    # By experiment.
    HELD_ENOUGH = "held_enough"
    DAMAGED = "damaged"
    DATA_CHANGED = "data_changed"
    REMEDY_WON = "remedy_won"
    REMEDY_LOST = "remedy_lost"
    # By the budgets.
    NO_CURE = "no_cure"
    FAULT_PERSISTS = "fault_persists"


class Remedy(Enum):
    """The values are methods of `Remedies`."""

    LEAVE_TO_SCALER = "leave_to_scaler"
    WARN = "warn"
    CLIP = "clip"
    SKIP = "skip"
    WATCH = "watch"
    STOP_WATCHING = "stop_watching"
    COMPARE = "compare"
    END_HOLD = "end_hold"
    REBASELINE = "rebaseline"
    ACCEPT_EDIT = "accept_edit"
    TIGHTEN_CLIP = "tighten_clip"
    LIFT_CLIP = "lift_clip"
    LOWER_RATE = "lower_rate"
    RAISE_RATE = "raise_rate"
    ROLL_BACK = "roll_back"
    CONTEST = "contest"
    KEEP = "keep"
    TAKE_BACK = "take_back"
    STAND_DOWN = "stand_down"
    STOP = "stop"


class Rung(NamedTuple):
    states: tuple[State, ...]
    finding: Finding
    remedy: Remedy


TRAINING, WATCHING, HOLDING, TESTING, STOOD_DOWN = State
ANY = tuple(State)
STEPPING = (TRAINING, WATCHING, TESTING, STOOD_DOWN)
ALERT = (TRAINING, WATCHING)

# A finding with no rung for the state is let pass.
LADDER = (
    Rung(ANY, Finding.OVERFLOW, Remedy.LEAVE_TO_SCALER),
    Rung(STEPPING, Finding.NAN_LOSS, Remedy.WARN),
    Rung(STEPPING, Finding.SPIKE, Remedy.CLIP),
    Rung(STEPPING, Finding.BAD_BATCH, Remedy.SKIP),
    Rung(STEPPING, Finding.BAD_STREAK, Remedy.COMPARE),
    Rung(ANY, Finding.CORRUPT, Remedy.ROLL_BACK),
    Rung(ANY, Finding.EDITED, Remedy.ACCEPT_EDIT),
    Rung((TRAINING, STOOD_DOWN), Finding.HIGH_LOSS, Remedy.WATCH),
    Rung((WATCHING, STOOD_DOWN), Finding.HEALED, Remedy.STOP_WATCHING),
    Rung((WATCHING, TESTING, STOOD_DOWN), Finding.CHECK_DUE, Remedy.COMPARE),
    Rung((HOLDING,), Finding.HELD_ENOUGH, Remedy.END_HOLD),
    Rung(STEPPING, Finding.DAMAGED, Remedy.ROLL_BACK),
    Rung(STEPPING, Finding.DATA_CHANGED, Remedy.REBASELINE),
    Rung(ALERT, Finding.RISK_RISING, Remedy.WARN),
    Rung(ALERT, Finding.RISK_HIGH, Remedy.TIGHTEN_CLIP),
    Rung(ALERT, Finding.RISK_LASTING, Remedy.LOWER_RATE),
    Rung(STEPPING, Finding.RISK_PASSED, Remedy.LIFT_CLIP),
    Rung((*ALERT, TESTING), Finding.TOO_FAST, Remedy.CONTEST),
    Rung((TESTING,), Finding.REMEDY_WON, Remedy.KEEP),
    Rung((TESTING,), Finding.REMEDY_LOST, Remedy.TAKE_BACK),
    Rung(STEPPING, Finding.NOT_LEARNING, Remedy.WARN),
    Rung((TRAINING, STOOD_DOWN), Finding.CALM, Remedy.RAISE_RATE),
    Rung(STEPPING, Finding.NO_CURE, Remedy.STAND_DOWN),
    Rung(ANY, Finding.FAULT_PERSISTS, Remedy.STOP),
)
REMEDIES = {(state, rung.finding): rung.remedy for rung in LADDER for state in rung.states}

# `mode="stop"` never repairs. `mode="observe"` keeps the table, and its plans are not carried out.
IN_STOP_MODE = {
    Remedy.SKIP: Remedy.STOP,
    Remedy.ROLL_BACK: Remedy.STOP,
    Remedy.CLIP: Remedy.WARN,
    Remedy.TIGHTEN_CLIP: None,
    Remedy.LOWER_RATE: None,
    Remedy.CONTEST: None,
}
