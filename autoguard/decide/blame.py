"""When the weights are damaged: since when, and is the learning rate to blame?"""

from autoguard.decide.state import Channel, PolicyState
from autoguard.predict.baseline import HISTORY, WINDOW
from autoguard.predict.heat import COOL
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import SLOW, Finding

RELAPSE_STEPS = 100  # trouble this soon after a rollback is the same trouble
RECURRENCE_STEPS = 1000  # and this soon, it is no accident
MILD_CUT = 0.5
RELAPSE_CUT = 0.3
BLIND_CUT = 0.1  # when no rate has ever worked
DEEPEST_CUT = 0.01  # unless the size of the updates asks for more
RATE_JUMP = 3.0  # times the proven rate


def relapses(state: PolicyState, step: int) -> int:
    """How many rollbacks in a row have failed to hold."""
    last = state.relapse
    # A slow failure takes about as long to come back as it took the first time.
    if last is None or step - last.step > max(RELAPSE_STEPS, 2 * (last.step - last.to_step)):
        return 0
    return last.count


def onset(state: PolicyState, channel: Channel, finding: Finding, step: int) -> int:
    """The last step before which the weights were sound. Damage comes before the loss shows it."""
    predictor = channel.predictor
    steps = [step - len(predictor.streak) - 1]
    if (
        finding in SLOW
        or _forewarned(channel, step)
        or predictor.rise > predictor.baseline.best.noise
    ):
        steps.append(predictor.last_good)
    if predictor.heat.since is not None:
        steps.append(predictor.heat.since)
    if state.relapse is not None and relapses(state, step) > 1:
        steps.append(state.relapse.to_step - 1)
    return min(steps)


def is_sudden_fault(channel: Channel, finding: Finding, seen: Observation) -> bool:
    """A non-finite value with a known birthplace, out of a calm run: a bug, which no cut cures."""
    predictor = channel.predictor
    if finding not in (Finding.NON_FINITE, Finding.CORRUPT) or seen.origin is None:
        return False
    if seen.origin in ("bad_input", "ids_out_of_range", "loss_function", "backward"):
        return not is_blow_up(channel)
    return not (is_blow_up(channel) or predictor.heat.size > 1)


def _forewarned(channel: Channel, step: int) -> bool:
    """The risk was up before this run of bad steps began."""
    return bool(channel.alert) and channel.alert_since < step - len(channel.predictor.streak)


def is_blow_up(channel: Channel) -> bool:
    """The loss was already far too high when it went non-finite, or the rate had jumped."""
    predictor = channel.predictor
    far = any(loss is not None and loss > predictor.line(1) for loss in predictor.streak)
    return far or rate_jumped(channel)


def cut_fell_short(channel: Channel) -> bool:
    """A rate that has already been cut gets less benefit of the doubt."""
    predictor = channel.predictor
    still_fast = channel.ceiling.is_cut and predictor.heat.size > COOL / 2
    return still_fast and predictor.rise > predictor.baseline.best.noise and not predictor.streak


def rate_jumped(channel: Channel) -> bool:
    return 0 < RATE_JUMP * channel.ceiling.proven < channel.ceiling.rate


def cut_for(state: PolicyState, channel: Channel, finding: Finding, step: int) -> float | None:
    """The rate to cut to, measured from the last healthy rate; None if the rate is innocent."""
    predictor, rate, proven = channel.predictor, channel.ceiling.rate, channel.ceiling.proven
    base, hot = predictor.baseline, predictor.heat.since is not None
    relapsed = relapses(state, step)
    recurs = state.relapse is not None and step - state.relapse.step < RECURRENCE_STEPS
    if (
        finding in (Finding.JUMP, Finding.DRIFT)
        and base.count <= 2 * HISTORY
        and base.gain < base.best.noise
    ):
        to = rate * BLIND_CUT
    elif not proven:
        to = rate * (RELAPSE_CUT if base.count > WINDOW // 2 else BLIND_CUT)
    elif relapsed:
        to = min(rate, proven) * RELAPSE_CUT
    elif rate_jumped(channel):
        to = proven
    elif finding in SLOW or _forewarned(channel, step) or hot or recurs:
        to = min(rate, proven) * MILD_CUT
    else:
        return None
    to = max(to, rate * DEEPEST_CUT)
    return min(to, predictor.heat.safe_rate) if hot else to
