"""The chance that a run, left alone, visibly fails soon: a logistic model over slow and
fast signals.

`python -m benchmarks.foresight --write` fits the weights.
"""

import json
import math
from collections.abc import Sequence
from importlib.resources import files
from operator import mul

from scipy.special import ndtr

from autoguard import thresholds as t
from autoguard.predict import spike
from autoguard.predict.trend import Trend

WEIGHTS: dict[str, float] = json.loads(
    files("autoguard.predict").joinpath("risk_weights.json").read_text()
)
SPIKE_WEIGHTS = [WEIGHTS[name] for name in spike.SIGNALS]


def signals(trend: Trend) -> dict[str, float]:
    """Each lies between 0 and 1.

    Much rises as a run learns, so a rise counts by the chance that the loss has stopped falling,
    and only if that loss once fell: a policy's or a critic's may never do so. Beyond a doubling,
    or two for the norm, it says no more: the norms of a nearly solved task swing over decades.
    """
    stalled = float(ndtr(t.NOISES * trend.setback)) * min(max(trend.gain / t.LEARNT, 0.0), 1.0)
    rises = {"norm": math.sqrt(trend.norm), "variance": trend.noise, "update": trend.update}
    return {name: stalled * min(math.log2(rise), 1.0) for name, rise in rises.items()}


def trend_evidence(trend: Trend | None) -> float:
    """What the slow signals add to the log of the odds."""
    return sum([WEIGHTS[name] * value for name, value in signals(trend).items()]) if trend else 0.0


def spike_evidence(spike_signals: Sequence[float]) -> float:
    """The same for the fast ones."""
    return sum(map(mul, SPIKE_WEIGHTS, spike_signals))


def estimate(evidence: float, caution: float) -> float:
    return 1 / (1 + math.exp(-WEIGHTS["bias"] - evidence / caution))
