"""When the weights are damaged: is the rate the cause, how deep to cut, and how far to go back."""

from autoguard import thresholds as t
from autoguard.decide.run_state import LastRollback, OptimizerState, RunState
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.assessment import Assessment, Step
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor

BAD_DATA = ("bad_input", "ids_out_of_range")  # birthplaces that the weights cannot explain


def is_too_fast(own: OptimizerState) -> bool:
    """Whether a lower rate deserves a contest.

    A lost one costs steps, so it takes both a poor loss and a sign that points to the rate.
    """
    now, rate = own.predictor.assessment, own.ceiling.rate
    size = max(now.update_size, rate / own.predictor.rate_for(1.0))
    if now.age < t.WINDOW // 2 or not now.has_loss or size < t.SLOW_UPDATE:
        return False
    if size > t.RUINOUS_UPDATE and not (own.predictor.proportional and now.latest < now.untrained):
        # Unless the loss has come far down, which only shows that the weights were tiny.
        return now.signed or now.latest > t.POOR / 2 * now.untrained
    if now.signed or now.age < t.WINDOW:
        return False
    if now.is_poor and now.age <= t.START and _start_was_violent(own.predictor):
        return True
    if now.is_falling:
        return False
    # A cut is a guess. If it has left the updates far above what it aimed at, it was too mild.
    fast = t.FAST_UPDATE if own.ceiling.cap is None else t.LARGE_UPDATE
    if now.is_poor and (now.update_size if now.has_learnt else size) > fast:
        return True
    if not now.has_learnt:
        faded = now.is_untrained and now.recent.norm < t.DEAD * own.predictor.first_norm
        return faded or _has_collapsed(own.predictor, t.DEAD**2)
    return now.is_poor and now.age >= 2 * t.WINDOW and _climbs_in_vain(now, rate)


def _climbs_in_vain(now: Assessment, rate: float) -> bool:
    """The rate, and the weights with it, have grown far since the loss last improved."""
    swelled = now.recent.growth / now.best.growth
    slight = now.best.noise / 2 < now.rise < t.DAMAGE_AT_NEW_RATE * now.unit  # more is compared
    return slight and t.CUT * rate * swelled > now.top_rate


def _start_was_violent(predictor: Predictor) -> bool:
    """The weights swelled, and with them the loss was thrown up, or the layers fell silent."""
    now, adaptive = predictor.assessment, not predictor.proportional
    swollen, dead = now.recent.growth > t.SWOLLEN, _has_collapsed(predictor, t.DEAD)
    thrown = now.recent.loss - now.untrained > max(now.recent.noise / 2, now.unit / 4)
    if swollen and adaptive and (dead or (thrown and now.age <= 2 * t.WINDOW)):
        return True
    # The rest is no proof while the loss falls. SGD's updates shrink whenever its gradient does.
    faded = dead or now.recent.norm < t.FADED * predictor.first_norm
    suspect = (swollen and faded) or (dead and adaptive) or now.recent.growth > t.WEIGHT_LEAP
    return suspect and not now.is_falling


def _has_collapsed(predictor: Predictor, share: float) -> bool:
    """The updates have died away, and the model is left guessing, as an untrained one does."""
    now = predictor.assessment
    guessing = now.recent.loss < t.GUESSING * now.untrained
    return guessing and now.recent.mobility < share * predictor.first_mobility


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


def loss_says_nothing(run: RunState, now: Assessment) -> bool:
    """It is a GAN's, or a surrogate, or it has never fallen."""
    return bool(run.adversarial) or now.signed or not now.has_learnt


def risk_is_backed(run: RunState, now: Assessment) -> bool:
    """A cut takes more than a risk, since a healthy rate may climb on purpose."""
    if now.update_size and loss_says_nothing(run, now):
        return now.past_steady > t.RATE_JUMP and now.update_size > t.SOUND_UPDATE
    if now.is_falling or 0 < now.past_steady <= 2:
        return False
    large = now.update_size > t.LARGE_UPDATE and now.risk >= t.CUT_RISK
    return large or now.is_high or not now.climb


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


def rate_to_cut_to(own: OptimizerState) -> float:
    now, rate = own.predictor.assessment, own.ceiling.rate
    by_updates = own.predictor.rate_for(t.SOUND_UPDATE)
    if rate_jumped(own) and now.age >= t.WINDOW:
        return min(now.top_rate or rate, t.CUT * rate)
    if 0 < 2 * now.steady_rate < rate:
        return min(max(t.BELOW_STEADY * now.steady_rate, t.CUT * now.top_rate), rate / 2)
    if not now.has_learnt or (now.age <= t.START and not now.climb):  # no rate has worked
        return min(by_updates, (t.CUT if own.ceiling.scales else t.CONTEST_CUT) * rate)
    # Where the rate has climbed, the loss was last at its best under one that was already high.
    worked = t.CUT * now.top_rate if now.age >= 2 * t.WINDOW else rate
    to = min(t.CUT * rate, worked or rate, by_updates)
    return max(to, t.CUT * t.CUT * worked) if now.age >= 2 * t.WINDOW else to


def rates_of_all(run: RunState, own: OptimizerState, to: float) -> list[float]:
    """Optimizers under one guard are cut together, to keep the balance between them.

    A deep cut reaches the others only as far as their own updates are too large.
    """
    factor = to / own.ceiling.rate if own.ceiling.rate else 1.0

    def of_other(other: OptimizerState) -> float:
        mild = min(t.CUT * other.ceiling.rate, other.predictor.rate_for(t.SOUND_UPDATE))
        return max(factor * other.ceiling.rate, mild)

    return [to if each is own else of_other(each) for each in run.optimizers]


def last_sound(run: RunState, optimizer: int, onset: int, rate: float | None) -> Snapshot | None:
    """The newest snapshot from before the trouble, or the oldest if none is.

    Damage comes before the loss shows it. So where the rate is cut to `rate`, weights that were
    trained far above that are passed over, unless they had long done well there.
    """
    usable = run.history.usable()
    for snapshot in reversed(usable):
        known = rate is not None and optimizer < len(snapshot.predictors)
        if snapshot.step <= onset and not (
            known and _is_sick(snapshot.predictors[optimizer], rate or 0.0)
        ):
            return snapshot
    return usable[0] if usable else None


def _is_sick(then: Predictor, new_rate: float) -> bool:
    climbing = bool(then.rates) and then.rate > then.rates[0]
    unproven = climbing or then.age <= t.START or then.assessment.update_size > t.FAST_UPDATE / 2
    safe = max(new_rate, then.assessment.steady_rate) if climbing else new_rate
    return unproven and then.rate > 2 * safe
