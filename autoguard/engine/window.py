"""What the loop has told the guard since the last step."""

from typing import Any

from autoguard.act.comparison import Recompute
from autoguard.measure.meter import Meter


class Window:
    """The micro-batches of the coming step.

    Attributes:
        recomputes: Each evaluates one of them again.
        error: What the forward pass of one of them raised, for numerical reasons.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.clear()

    def clear(self) -> None:
        self._meter.losses.clear()
        self.recomputes: list[Recompute] = []
        self.error: Exception | None = None
        self._old_losses = self._old_recomputes = False

    def gradients_cleared(self) -> None:
        """It is abandoned only if more follows, as many loops clear just before backward."""
        self._old_losses = self._old_recomputes = True

    def add_loss(self, loss: Any, last: bool) -> None:
        if self._old_losses:
            self._meter.losses.clear()
            self._old_losses = False
        self._meter.observe(loss, last)

    def add_recompute(self, recompute: Recompute, only_one: bool = False) -> None:
        """With `only_one` the earlier micro-batches are let go, unless one of them raised."""
        if only_one:
            self.recomputes = self.recomputes if self.error else [recompute]
        elif self._old_recomputes:
            self.recomputes, self.error, self._old_recomputes = [recompute], None, False
        else:
            self.recomputes.append(recompute)
