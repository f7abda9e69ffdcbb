"""Are the weights damaged? A loss may rise for reasons of its own, so each test needs a witness."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING

from autoguard.predict import stats
from autoguard.predict.baseline import FIRST_STEPS, HISTORY, STAKE, WINDOW, Baseline
from autoguard.predict.findings import Finding
from autoguard.predict.heat import HOT, VIOLENT, WARM

if TYPE_CHECKING:
    from autoguard.predict.predictor import Predictor

# A loss this many spans above the best is far worse than an untrained model's: no hard batch is.
WILD_SPANS, FAR_SPANS = 10.0, 2.0
GARBAGE_SPANS = 50.0  # no real data gives such a loss
# A high loss has given back this share of the gain, and lies this far outside the noise.
HIGH_GAIN_SHARE, HIGH_SIGMAS, HIGH_OWN_SHARE = 0.25, 5.0, 0.15
# A drift has given back this share. Smaller ones are not worth a rollback.
DRIFT_GAIN_SHARE = 0.015
WILD_STREAK, HIGH_STREAK = 3, 5  # steps
NORM_RISE = 3.0  # times the norm at the best loss: healthy norms wander by two
# Where a loss is a weaker witness: one that can be negative, or that has no history yet.
STRONG_NORM_RISE = 10.0
RUNAWAY_NORM = 30.0  # with no loss to go by
KICK = 4.0  # times the norm of the step before
RATE_RISE = 1.25  # times the rate at the best loss
SWOLLEN = 3.0  # times the rate at which the updates grew hot
YOUNG = 2 * HISTORY  # steps


def norm_rose(base: Baseline, norm: float | None, strongly: bool = False) -> bool:
    """True where there is no norm to say otherwise."""
    factor = STRONG_NORM_RISE if strongly or base.signed else NORM_RISE
    return not norm or norm > factor * base.best.norm


def has_jumped(run: "Predictor", rate: float) -> bool:
    """The fast test, on a streak of high losses."""
    base, losses = run.baseline, [loss for loss in run.streak if loss is not None]
    if len(losses) < WILD_STREAK:
        return False
    witnessed = norm_rose(base, run.streak_norm) or run.heat.exceeds_weights
    lasting = len(losses) >= WINDOW // 2 and not (run.adversarial or base.signed)
    far = run.line(WILD_SPANS if run.adversarial else FAR_SPANS)
    if (witnessed or lasting) and min(losses[-WILD_STREAK:]) > far:
        return True
    if len(losses) < HIGH_STREAK or run.adversarial or base.count < WINDOW // 2:
        return False
    if not base.norms:
        return _is_minimised(base) and base.gain > HIGH_SIGMAS * base.best.noise
    too_fast = not base.signed and (_rate_is_new(base, rate) or run.heat.size > 2 * HOT)
    return witnessed or too_fast or _is_unlearning(run, min(losses))


def slow_finding(run: "Predictor", rate: float, norm_growth: float) -> Finding:
    """The slow tests, on each new summary."""
    base = run.baseline
    if base.count < WINDOW // 2:
        return Finding.OVERHEATED if _starts_violently(run, rate) else Finding.NORMAL
    if not base.losses:
        return Finding.RUNAWAY if norm_growth > run.factor(RUNAWAY_NORM) else Finding.NORMAL
    if run.adversarial or base.count < WINDOW:
        return Finding.NORMAL
    if _is_stalled(run, rate):
        return Finding.OVERHEATED
    return Finding.DRIFT if _has_drifted(run, rate, norm_growth) else Finding.NORMAL


def _has_drifted(run: "Predictor", rate: float, growth: float) -> bool:
    base = run.baseline
    noise = math.hypot(base.best.noise, base.recent.noise) / math.sqrt(2)
    margin = max(stats.level_margin(WINDOW) * noise, DRIFT_GAIN_SHARE * base.gain)
    if base.rise <= run.caution * margin or base.is_improving():
        return False
    needed = STRONG_NORM_RISE if base.signed else NORM_RISE
    if base.has_stake and growth > run.factor(needed):
        return True
    # A collapse is silent: the loss gives back much of its gain, and the norm falls.
    collapsing = run.heat.since is not None or _rate_is_new(base, rate) or growth < 1 / 2
    large = base.rise > run.caution * HIGH_GAIN_SHARE / 2 * base.gain
    return (collapsing and large and _is_minimised(base)) or _is_unlearning(run, base.recent.loss)


def _is_stalled(run: "Predictor", rate: float) -> bool:
    """The rate has climbed on past hot updates, and the loss no longer falls."""
    base, heat, caution = run.baseline, run.heat, run.caution
    if heat.since is None or rate < caution * heat.safe_rate or not base.has_stake:
        return False
    if base.is_improving():
        return False
    if heat.is_swamping(caution) and base.count <= YOUNG and not base.signed:
        return True
    # Under such a rate the weights swell, which makes the updates look cool again.
    too_fast = heat.size > caution * HOT or rate > caution * SWOLLEN * heat.onset_rate
    # An older run gains less in a window than its noise, so it must be seen to lose ground.
    margin = 0.0 if base.count <= YOUNG else stats.level_margin(WINDOW) * base.best.noise
    return too_fast and _rate_is_new(base, rate) and base.rise > margin


def _is_unlearning(run: "Predictor", loss: float) -> bool:
    """The first updates left the loss worse than it began, as in too fast a fine-tune."""
    base = run.baseline
    young = base.count <= YOUNG and run.heat.size > WARM and not base.signed
    margin = max(HIGH_OWN_SHARE * base.start_loss, 1.5 * base.recent.noise)
    return young and loss > base.start_loss + run.caution * margin


def _starts_violently(run: "Predictor", rate: float) -> bool:
    """Updates that feed on each other: they grow huge, and one of them throws the loss up."""
    base, heat = run.baseline, run.heat
    if not heat.first or heat.size < max(run.caution * VIOLENT, NORM_RISE * heat.first * rate):
        return False
    if base.signed or run.adversarial or len(base.losses) <= FIRST_STEPS:
        return False
    steps = pairwise(zip(base.losses[1:], base.norms[1:], strict=False))
    return any(loss > last and norm > KICK * usual for (last, usual), (loss, norm) in steps)


def _is_minimised(base: Baseline) -> bool:
    """Whether this loss has shown that it falls when training goes well."""
    least = max(stats.level_margin(WINDOW) * base.best.noise, STAKE * base.span)
    return base.gain > least and not base.signed


def _rate_is_new(base: Baseline, rate: float) -> bool:
    return rate >= base.top_rate and rate > RATE_RISE * base.best.rate
