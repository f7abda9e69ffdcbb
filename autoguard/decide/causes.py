"""When the weights are damaged: is the rate the cause, how deep to cut, and how far to go back."""

from autoguard import thresholds as t
from autoguard.decide.run_state import LastRollback, OptimizerState, RunState
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.assessment import Assessment, Step
from autoguard.predict.observation import Observation

# Birthplaces of a non-finite value that an oversized update cannot explain.
NOT_THE_UPDATE = ("bad_input", "ids_out_of_range", "loss_function", "backward")


def is_too_fast(now: Assessment) -> bool:
    """Whether a lower rate deserves a contest."""
    if now.update_size is None or now.age < t.WINDOW or now.signed:
        return False
    if now.update_size > t.FAST_UPDATE:
        return not now.is_falling or now.update_size > t.RATE_JUMP * t.FAST_UPDATE
    collapsed = now.recent.norm < t.CONTEST_CUT * now.peak_norm
    stuck = now.is_untrained and not now.is_falling and now.age >= 2 * t.WINDOW
    return stuck and collapsed and now.update_size > t.SLOW_UPDATE


def is_bug(kind: Step, seen: Observation, own: OptimizerState) -> bool:
    """A non-finite value with a known birthplace, out of a calm run. No cut cures that."""
    if kind not in (Step.NON_FINITE, Step.CORRUPT) or seen.origin is None or is_blow_up(own):
        return False
    return seen.origin in NOT_THE_UPDATE or own.ceiling.rate < own.predictor.rate_for(1.0)


def is_blow_up(own: OptimizerState) -> bool:
    return own.streak.blown_up or rate_jumped(own)


def rate_jumped(own: OptimizerState) -> bool:
    top = own.predictor.assessment.top_rate
    return own.ceiling.jumped and own.ceiling.rate > t.RATE_RISE * top


def rate_is_suspect(own: OptimizerState) -> bool:
    """It is higher than any that has worked, or its updates are too large for the weights."""
    now, rate = own.predictor.assessment, own.ceiling.rate
    return rate > t.RATE_RISE * now.top_rate or rate > own.predictor.rate_for(t.FAST_UPDATE)


def has_second_sign(run: RunState, own: OptimizerState) -> bool:
    """Something other than the loss says that the run is in trouble."""
    forewarned = run.incident is not None and run.incident.peak_risk >= t.WARN_RISK
    return forewarned or rate_is_suspect(own)


def loss_measures_quality(run: RunState, own: OptimizerState) -> bool:
    """A surrogate, or a loss against a moving target, is lower on old weights in a healthy run."""
    now, best = own.predictor.assessment, run.history.best()
    sudden = run.incident is not None and run.incident.sudden
    proven = best is not None and (sudden or best.updates >= t.YOUNG) and now.has_learnt
    return (proven and not now.signed) or rate_is_suspect(own)


def recent_rollback(run: RunState, step: int) -> LastRollback | None:
    """The last one, if this may be the same trouble."""
    last = run.last_rollback
    if last is None or step - last.step > max(t.FORGIVE_STEPS, 2 * last.discarded):
        return None
    return last


def repeats(run: RunState, step: int) -> int:
    """How many rollbacks in a row have led to no progress."""
    last = recent_rollback(run, step)
    stuck = last is not None and run.budgets.furthest - last.furthest <= 2 * t.PROBATION
    return last.repeats if last is not None and stuck else 0


def cut_was_futile(run: RunState, own: OptimizerState, step: int) -> bool:
    """The trouble came back as fast under small updates, so the rate was not its cause."""
    last = recent_rollback(run, step)
    if last is None or last.uncut is None:
        return False
    small = own.ceiling.rate < own.predictor.rate_for(t.CUT * t.SOUND_UPDATE) < float("inf")
    return small and step - last.step <= t.RATE_RISE * last.discarded and bool(last.discarded)


def rate_to_cut_to(own: OptimizerState, share: float) -> float:
    now, rate = own.predictor.assessment, own.ceiling.rate
    if rate_jumped(own) and now.age >= t.WINDOW:
        return min(now.top_rate, share * rate) or share * rate
    return min(share * rate, own.predictor.rate_for(t.SOUND_UPDATE))


def last_sound(run: RunState, optimizer: int, onset: int, rate: float | None) -> Snapshot | None:
    """The newest snapshot from before the trouble, or the oldest if none is.

    Damage comes before the loss shows it, so weights that were trained far above the new `rate`
    count as sick.
    """
    usable = run.history.usable()
    for snapshot in reversed(usable):
        known = optimizer < len(snapshot.predictors)
        trained_at = snapshot.predictors[optimizer].rate if known else 0.0
        if snapshot.step <= onset and (rate is None or trained_at <= t.RATE_JUMP * rate):
            return snapshot
    return usable[0] if usable else None
