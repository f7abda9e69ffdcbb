"""Tells a fault that grew from one that struck. No torch.

Whatever grows for long enough overflows somewhere, and that place is not the cause.
"""

import math
from collections.abc import Iterable
from statistics import median

from autoguard.diagnose.diagnosis import Fault
from autoguard.record.types import Decision

RECENT_STEPS = 200
FEWEST = 9  # values, for three medians
GROWTH = 10.0  # from each third of the values to the next; bad batches on one scale stay level
SYMPTOMS = ("forward", "loss_function", "backward", "outlying_batches", "unknown")


def reconsider(fault: Fault, decisions: Iterable[Decision], step: int) -> Fault:
    """An unknown cause, if the fault is only the end of a steady growth; otherwise the fault."""
    if fault.cause not in SYMPTOMS or "operation" in fault.details:
        return fault
    recent = {d.step: d.evidence for d in decisions if step - d.step <= RECENT_STEPS}.values()
    for key in ("loss", "grad_norm"):
        values = (evidence.get(key) for evidence in recent)
        sizes = [abs(v) for v in values if isinstance(v, float) and math.isfinite(v)]
        if _keeps_growing(sizes):
            return Fault("unknown", details={"grew": key, "from": sizes[0], "to": max(sizes)})
    return fault


def _keeps_growing(sizes: list[float]) -> bool:
    if len(sizes) < FEWEST:
        return False
    third = len(sizes) // 3
    early, middle, late = map(median, (sizes[:third], sizes[third:-third], sizes[-third:]))
    return middle > GROWTH * early and late > GROWTH * middle
