"""Which rank, and which modules, a decision points to."""

import math
from collections.abc import Sequence
from statistics import median_low

from autoguard.record.text import number
from autoguard.record.types import Decision

MODULES_NAMED = 2
STANDS_OUT = 2.0  # times the median of the other ranks


def where_it_grew(decision: Decision, modules: dict[str, float] | None) -> str:
    """A warning may be all that the user reads, so it names the layers itself."""
    if not modules or decision.reason not in ("rising_risk", "gradient_spike"):
        return ""
    named = [f"{name} ({number(modules[name])}x)" for name in list(modules)[:MODULES_NAMED]]
    return f"; the gradient grew most in {' and '.join(named)}"


def outlying_rank(own: Sequence[tuple[float | None, float | None]]) -> int | None:
    """The rank whose loss, or else whose gradient, stands out from the others'."""
    for column in zip(*own, strict=True) if len(own) > 1 else ():
        sizes = [math.inf if value != value else abs(value or 0.0) for value in column]
        *others, worst = sorted(sizes)
        if worst > STANDS_OUT * median_low(others):
            return sizes.index(worst)
    return None
