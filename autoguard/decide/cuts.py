"""How deep to cut the rate, and how far back to go for weights that it has not spoilt."""

from autoguard import thresholds as t
from autoguard.decide.causes import rate_jumped
from autoguard.decide.run_state import OptimizerState, RunState
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.predictor import Predictor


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
        if not other.predictor.age:  # it has only ever shared the steps of another
            return factor * other.ceiling.rate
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
    # A steady rate vouches for itself only once the trouble has come from leaving it.
    left_steady = then.assessment.past_steady > 1
    safe = max(new_rate, then.assessment.steady_rate) if left_steady else new_rate
    return unproven and then.rate > 2 * safe
