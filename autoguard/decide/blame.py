"""When the weights are damaged: since when, and is the learning rate to blame?"""

import math

from autoguard.decide.state import Channel, PolicyState
from autoguard.predict.baseline import WINDOW
from autoguard.predict.damage import YOUNG
from autoguard.predict.findings import SLOW, Finding
from autoguard.predict.heat import COOL
from autoguard.predict.observation import Observation

RELAPSE_STEPS = 100  # trouble this soon after a rollback is the same trouble
RELAPSE_PROGRESS = 16  # unless the run has come this many steps further than before
RECURRENCE_STEPS = 1000  # and this soon, it is no accident
MILD_CUT = 0.5
RELAPSE_CUT = 0.3
BLIND_CUT = 0.1  # when no rate has ever worked
DEEPEST_CUT = 0.005  # unless the size of the updates asks for more
RATE_JUMP = 3.0  # times the proven rate


def relapses(state: PolicyState, step: int) -> int:
    """How many rollbacks in a row have failed to hold."""
    last = state.relapse
    # A slow failure takes about as long to come back as it took the first time.
    if last is None or step - last.step > max(RELAPSE_STEPS, 2 * (last.step - last.to_step)):
        return 0
    progress = state.budgets.furthest - last.furthest
    return last.count if progress <= RELAPSE_PROGRESS else 0


def onset(state: PolicyState, channel: Channel, finding: Finding, step: int) -> int:
    """The last step before which the weights were sound. Damage comes before the loss shows it."""
    predictor = channel.predictor
    steps = [step - len(predictor.streak) - 1]
    if (
        finding in SLOW
        or _forewarned(channel, step)
        or predictor.baseline.rise > predictor.baseline.best.noise
    ):
        steps.append(predictor.last_good)
    if predictor.heat.since is not None and (_overheated(channel) or relapses(state, step)):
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
    return not (is_blow_up(channel) or predictor.heat.exceeds_weights)


def _overheated(channel: Channel) -> bool:
    """The rate has climbed since the updates grew hot. At a steady rate, a hot start is usual."""
    heat = channel.predictor.heat
    return heat.since is not None and (channel.ceiling.rate > heat.onset_rate or heat.is_swamping())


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
    return (
        still_fast
        and predictor.baseline.rise > predictor.baseline.best.noise
        and not predictor.streak
    )


def cut_overshot(state: PolicyState, channel: Channel) -> bool:
    """A very deep cut is a guess. It is corrected early, while the loss is falling fast."""
    base = channel.predictor.baseline
    if not channel.ceiling.guessed or base.count > YOUNG or state.anchor_depth:
        return False
    # A fine-tune that is only mending what the guess broke is still above its first loss.
    return base.recent.loss < base.start_loss and base.is_improving()


def rate_jumped(channel: Channel) -> bool:
    return 0 < RATE_JUMP * channel.ceiling.proven < channel.ceiling.rate


def implicates_rate(state: PolicyState, channel: Channel, finding: Finding, step: int) -> bool:
    """Sudden trouble at a steady rate may be an accident, and a retry is cheap."""
    recurs = state.relapse is not None and step - state.relapse.step < RECURRENCE_STEPS
    foreseen = finding in SLOW or _forewarned(channel, step) or _overheated(channel)
    return recurs or foreseen or rate_jumped(channel) or channel.predictor.heat.exceeds_weights


def cut_for(state: PolicyState, channel: Channel, finding: Finding, seen: Observation) -> float:
    """The rate to cut to, measured from the last healthy one."""
    predictor, rate, proven = channel.predictor, channel.ceiling.rate, channel.ceiling.proven
    base = predictor.baseline
    never_learnt = base.count <= YOUNG and base.gain < base.best.noise
    if rate_jumped(channel) and proven >= rate * DEEPEST_CUT and not relapses(state, seen.step):
        return proven
    if never_learnt and finding in (Finding.JUMP, Finding.DRIFT):
        to = rate * BLIND_CUT
    elif not proven:
        to = rate * (RELAPSE_CUT if base.count > WINDOW // 2 else BLIND_CUT)
    else:
        to = min(rate, proven) * (RELAPSE_CUT if relapses(state, seen.step) else MILD_CUT)
    return min(max(to, rate * DEEPEST_CUT), _safe_rate(channel, seen))


def _safe_rate(channel: Channel, seen: Observation) -> float:
    """What the size of the updates asks for."""
    predictor = channel.predictor
    if predictor.heat.since is None:
        return math.inf
    safe = predictor.heat.safe_rate
    if seen.proportional and predictor.first_growth > 1 and not channel.ceiling.proven:
        # Gradient descent past its stable rate multiplies the norm by about the excess, each step.
        return max(safe, channel.ceiling.rate / (2 * predictor.first_growth))
    return safe
