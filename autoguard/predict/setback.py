"""When a loss has got worse: one rule for the live guard, for a log's verdict and for replay."""

from collections.abc import Callable
from typing import Any

from autoguard import thresholds as t


def allowed_rise(
    noise: Any, recent_gain: Any = 0.0, least: Any = 0.0, maximum: Callable[..., Any] = max
) -> Any:
    """How far a loss may be above its best level before it counts as worse.

    Args:
        noise: The loss's usual change from one step to the next.
        recent_gain: What the second half of the run has won. A run that still learns fast soon
            makes up for a smaller rise.
        least: A floor, for callers who cannot check a rise by an experiment.
        maximum: Of two values. For arrays, NumPy's.
    """
    return maximum(t.NOISES * noise, maximum(recent_gain, least))
