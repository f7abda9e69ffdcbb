"""The chance that a run, left alone, visibly fails soon: a logistic model over its trend.

`python -m benchmarks.foresight --write` fits the weights.
"""

import json
import math
from importlib.resources import files

from scipy.special import expit, ndtr

from autoguard import thresholds as t
from autoguard.predict.trend import Trend

WEIGHTS: dict[str, float] = json.loads(
    files("autoguard.predict").joinpath("risk_weights.json").read_text()
)


def signals(trend: Trend) -> dict[str, float]:
    """Each lies between 0 and 1.

    Much rises as a run learns, so a rise counts by the chance that the loss has stopped falling,
    and only if that loss once fell: a policy's or a critic's may never do so. Beyond a doubling it
    says no more, since the norms of a nearly solved task swing over decades.
    """
    stalled = float(ndtr(t.NOISES * trend.setback)) * min(max(trend.gain / t.LEARNT, 0.0), 1.0)
    rises = {"norm": trend.norm, "variance": trend.noise, "update": trend.update}
    return {name: stalled * min(math.log2(rise), 1.0) for name, rise in rises.items()}


def estimate(trend: Trend | None, caution: float) -> float:
    if trend is None:
        return 0.0
    evidence = sum([WEIGHTS[name] * value for name, value in signals(trend).items()])
    return float(expit(WEIGHTS["bias"] + evidence / caution))
