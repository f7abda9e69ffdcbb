"""What lies behind a bad step or a high loss: a bug, the rate, or the data."""

from autoguard import thresholds as t
from autoguard.decide.run_state import LastRollback, OptimizerState, RunState
from autoguard.predict.assessment import Step
from autoguard.predict.observation import Observation

BAD_DATA = ("bad_input", "ids_out_of_range")  # birthplaces that the weights cannot explain


def is_bug(kind: Step, seen: Observation, own: OptimizerState) -> bool:
    """A non-finite value with a known birthplace, out of a calm run. No cut cures that."""
    if kind not in (Step.NON_FINITE, Step.CORRUPT) or seen.origin is None or is_blow_up(own):
        return False
    return seen.origin in BAD_DATA or own.ceiling.rate < own.predictor.rate_for(1.0)


def is_blow_up(own: OptimizerState) -> bool:
    return own.streak.blown_up or rate_jumped(own)


def rate_jumped(own: OptimizerState) -> bool:
    top = own.predictor.assessment.top_rate
    return own.ceiling.jumped and own.ceiling.rate > t.RATE_RISE * top


def rate_is_suspect(own: OptimizerState) -> bool:
    """It is higher than any that has worked, or its updates are too large for the weights."""
    now, rate = own.predictor.assessment, own.ceiling.rate
    untried = rate > t.RATE_RISE * max(now.top_rate, now.best.rate)
    return untried or rate_jumped(own) or rate > own.predictor.rate_for(t.FAST_UPDATE)


def has_second_sign(run: RunState, own: OptimizerState) -> bool:
    """Something other than the loss says that the run is in trouble."""
    forewarned = run.incident is not None and run.incident.peak_risk >= t.WARN_RISK
    return forewarned or rate_is_suspect(own)


def data_may_explain(run: RunState, own: OptimizerState, can_test: bool) -> bool:
    """The last comparison blames the data, or the loss has jumped and its test is yet to come."""
    if (incident := run.incident) is None:
        return False
    if incident.damage:
        return incident.blames_data(incident.damage[-1], own.predictor.assessment)
    return can_test and incident.sudden and not rate_jumped(own)


def loss_measures_quality(run: RunState, own: OptimizerState) -> bool:
    """A surrogate, or a loss against a moving target, is lower on old weights in a healthy run.

    Such a loss creeps up from early on. So one that has fallen is believed if it fell for long, or
    jumped, or the rate is suspect. One that never fell is believed only if it leapt.
    """
    now, best, incident = own.predictor.assessment, run.history.best(), run.incident
    if incident is None or rate_jumped(own):
        return incident is not None
    if now.signed:
        return incident.peak_risk >= t.CUT_RISK
    if not now.has_learnt:
        far = now.recent.loss > t.NORM_RUNAWAY * now.untrained
        return incident.sudden and (far or incident.peak_norm > t.NORM_RUNAWAY * now.best.norm)
    return incident.sudden or rate_is_suspect(own) or bool(best and best.updates >= t.YOUNG)


def recent_rollback(run: RunState, step: int) -> LastRollback | None:
    """The last one, if this may be the same trouble."""
    last = run.last_rollback
    if last is None or step - last.step > max(t.FORGIVE_STEPS, 2 * last.took):
        return None
    return last


def repeats(run: RunState, step: int) -> int:
    """How many rollbacks in a row have led to no progress."""
    last = recent_rollback(run, step)
    stuck = last is not None and run.budgets.furthest - last.furthest <= 2 * t.PROBATION
    return last.repeats if last is not None and stuck else 0


def cut_was_futile(run: RunState, own: OptimizerState, step: int) -> bool:
    """The trouble came back as fast under a deep cut and small updates, so it has another cause."""
    last = recent_rollback(run, step)
    if last is None or last.uncut is None:
        return False
    if own.ceiling.rate > t.RATE_RISE * t.CONTEST_CUT * own.ceiling.scheduled:
        return False
    small = own.ceiling.rate < own.predictor.rate_for(t.CUT * t.SOUND_UPDATE) < float("inf")
    return small and step - last.step <= t.RATE_RISE * last.took and bool(last.took)
