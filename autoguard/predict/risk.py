"""The divergence risk: early signals, each in powers of ten above what a healthy run shows."""

import math
from collections.abc import Collection

from autoguard.predict import stats
from autoguard.predict.baseline import STAKE, WINDOW, Baseline
from autoguard.predict.heat import COOL

NORM_WANDER = 1.5  # a factor by which the median norm moves for no reason
ROUTINE_OVERFLOWS = 0.05  # share of steps; a scaler in balance overflows once in 2,000
MINOR = 0.6  # the most that a lesser signal adds: alone, it stays short of a warning
LEARNING_STAKE = 0.3  # norms and noise swell when a loss leaves a plateau
ADVERSARIAL_STAKE = 0.4  # each side of a game keeps changing the other's loss and norm


def signals(
    base: Baseline, update_size: float, overflows: float, adversarial: bool, used: Collection[str]
) -> dict[str, float]:
    if base.count < WINDOW // 2:
        return {}
    recent, best, chance = base.recent, base.best, stats.spread_margin(WINDOW)
    found = {"overflows": min(stats.decades(overflows, ROUTINE_OVERFLOWS), MINOR)}
    if "norm_trend" in used:
        # The upper quantile moves first when norms turn erratic.
        erratic = stats.decades(recent.high_norm, chance * best.high_norm)
        found["norm_trend"] = max(erratic, stats.decades(recent.norm, NORM_WANDER * best.norm))
    if "loss_variance" in used:
        found["loss_variance"] = stats.decades(recent.noise, chance * best.noise)
    if base.count > WINDOW:  # the first updates of any run are large
        found["update_size"] = min(stats.decades(update_size, COOL), MINOR)
    if not (adversarial or base.signed):
        found["loss_rise"] = min(stats.decades(base.rise, best.noise / 2), MINOR)
    return found


def combine(found: dict[str, float], base: Baseline, adversarial: bool, caution: float) -> float:
    if not (evidence := sum(found.values())):
        return 0.0
    stake = ADVERSARIAL_STAKE if adversarial else 1.0
    if base.losses and not base.has_stake:
        stake *= base.recent.loss / (STAKE * base.span or 1.0)
    if base.losses:
        newest = stats.median(base.losses[-WINDOW // 2 :])
        stake *= LEARNING_STAKE if newest + base.recent.noise < base.best.loss else 1.0
    return 1 - math.exp(-stake * evidence / caution)
