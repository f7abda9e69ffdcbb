"""Values that run away: a loss that falls without bound, or a fault that keeps growing. No torch.

Whatever grows for long enough overflows somewhere, and that place is not the cause.
"""

import math
from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from statistics import median

from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import names_a_bug
from autoguard.record.types import Decision, Metrics

RECENT_STEPS = 400
FEWEST = 6  # values, two for each third
GROWTH = 10.0  # from each third of the values to the next; bad batches on one scale stay level
SYMPTOMS = ("forward", "loss_function", "backward", "outlying_batches", "unknown")

# A fall is measured in units of the first loss's size, or of 1 if that is larger.
SUSPECT_DEPTH = 4.0  # worth one look at the loss function, which changes nothing
STEEP_DEPTH = 1e3  # a likelihood or a value gets there only ever more slowly, if at all
BOTTOMLESS_DEPTH = 1e7  # beyond any choice of units
SPEED_UP = 2.5  # with each doubling of the steps; a steady fall gives 2
LEVEL_STEPS = 8  # losses for a level, which one wild batch must not set
FIRST_MARK = 32  # steps below zero; the level is noted there and at each doubling
MARKS = 4


class LossFall:
    """Follows one optimizer's loss while it is below zero.

    Attributes:
        fault: Set while the loss is seen to fall without bound.
        is_suspect: Whether the last loss was far below zero, as a healthy one may be too.
    """

    def __init__(self) -> None:
        self.is_suspect = False
        self.fault: Fault | None = None
        self._first: float | None = None
        self._steps = 0  # below zero, in a row
        self._recent: deque[tuple[float, float]] = deque(maxlen=LEVEL_STEPS)
        self._marks: deque[tuple[float, float]] = deque(maxlen=MARKS)

    def note(self, loss: float, norm: float) -> None:
        """Takes a finite step."""
        if self._first is None:
            self._first = loss
        unit = max(abs(self._first), 1.0)
        self.is_suspect = -loss > SUSPECT_DEPTH * unit
        if loss >= 0:
            if self._steps:
                self._steps, self.fault = 0, None
                self._recent.clear()
                self._marks.clear()
            return
        self._steps += 1
        self._recent.append((-loss / unit, norm))
        bottomless = -loss > BOTTOMLESS_DEPTH * unit and self._has_passed(BOTTOMLESS_DEPTH)
        if self._steps >= FIRST_MARK and self._steps.bit_count() == 1:
            depths, norms = zip(*self._recent, strict=True)
            self._marks.append((median(depths), median(norms)))
            self.fault = self._falling(loss) if self._speeds_up() else None
        if bottomless:
            self.fault = self._falling(loss)

    def _has_passed(self, depth: float) -> bool:
        return len(self._recent) == LEVEL_STEPS and median(d for d, _ in self._recent) > depth

    def _speeds_up(self) -> bool:
        """Near a floor the fall slows down, and the gradient stops growing."""
        steep = (b[0] > SPEED_UP * a[0] and b[1] > a[1] for a, b in pairwise(self._marks))
        return len(self._marks) == MARKS and self._has_passed(STEEP_DEPTH) and all(steep)

    def _falling(self, loss: float) -> Fault:
        return Fault("unbounded_loss", details={"from": self._first, "to": loss})


def reconsider(
    fault: Fault, decisions: Iterable[Decision], step: int, clipped: Iterable[Metrics] = ()
) -> Fault:
    """Another cause, if the fault is only the end of a steady growth; otherwise the fault.

    A clip that is in force logs no more decisions, so the `clipped` steps count too.
    """
    if fault.cause not in SYMPTOMS or names_a_bug(fault):
        return fault
    seen = {row.step: {"grad_norm": row.grad_norm} for row in clipped}
    seen |= {decision.step: decision.evidence for decision in decisions}
    recent = [seen[at] for at in sorted(seen) if step - at <= RECENT_STEPS]
    for key in ("loss", "grad_norm"):
        values = (evidence.get(key) for evidence in recent)
        finite = [v for v in values if isinstance(v, float) and math.isfinite(v)]
        if _keeps_growing(sizes := list(map(abs, finite))):
            if max(finite) < 0:
                return Fault("unbounded_loss", details={"from": finite[0], "to": min(finite)})
            return Fault("unknown", details={"grew": key, "from": sizes[0], "to": max(sizes)})
    return fault


def _keeps_growing(sizes: list[float]) -> bool:
    if len(sizes) < FEWEST:
        return False
    third = len(sizes) // 3
    early, middle, late = map(median, (sizes[:third], sizes[third:-third], sizes[-third:]))
    return middle > GROWTH * early and late > GROWTH * middle
