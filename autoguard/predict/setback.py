"""When a loss has got worse: one rule for the live guard, for a log's verdict and for replay."""

from typing import Any

import numpy as np

from autoguard import thresholds as t


def allowed_rise(noise: Any, recent_gain: Any = 0.0, least: Any = 0.0) -> Any:
    """How far a loss may be above its best level before it counts as worse. Floats or arrays.

    Args:
        noise: The loss's usual change from one step to the next.
        recent_gain: What the second half of the run has won. A run that still learns fast soon
            makes up for a smaller rise.
        least: A floor, for callers who cannot check a rise by an experiment.
    """
    return np.maximum(t.NOISES * noise, np.maximum(recent_gain, least))
