"""When a rate that has done no proven damage is to be lowered, or must meet a lower one."""

from autoguard import thresholds as t
from autoguard.decide.run_state import OptimizerState, RunState
from autoguard.predict.assessment import Assessment
from autoguard.predict.predictor import Predictor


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
