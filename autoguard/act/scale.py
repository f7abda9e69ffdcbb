"""Works with a GradScaler: takes a step over from it, and keeps its loss scale usable."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.measure import gradients

# Gradients that overflow even at this scale are not too large: they are wrong.
LOWEST_USEFUL = 2.0**-8
# Below this, fp16 gradients are all zero, and unscaling them soon gives NaN.
COLLAPSED = 2.0**-40
# How far faults that no scale can cure may push the scale below the one that last worked.
SLACK = 16.0


@dataclass(frozen=True, slots=True)
class Scaling:
    """What a GradScaler hands over with one step.

    Attributes:
        active: A scaler is at work, so an overflow is routine and is never applied.
        scale: The loss scale, where it is known.
        grad_scale: The scale, if the gradients still carry it.
        found_inf: The scaler's own finding, if it leaves the skip to the optimizer.
    """

    active: bool = False
    scale: Tensor | None = None
    grad_scale: Tensor | None = None
    found_inf: Tensor | None = None

    def pass_on(self, inner: Any, step: Callable[[], Any]) -> Any:
        """Does for a wrapped optimizer what the scaler would have done, to the same bits."""
        if self.found_inf is None or not upstream.unscales_itself(inner):
            if self.grad_scale is not None:
                gradients.unscale(gradients.parameters_of(inner), self.grad_scale)
            return step()
        inner.grad_scale, inner.found_inf = self.grad_scale, self.found_inf
        try:
            return step()
        finally:
            del inner.grad_scale, inner.found_inf


UNSCALED = Scaling()


class ScaleKeeper:
    """Attributes:
    usable: The scale that last worked.
    pushed_down: Faults that no scale can cure have lowered it.
    changes: The reason, the message and the evidence of each that is not logged yet.
    wrappers: The id by which the scaler knows a wrapped optimizer, by that of the inner one.
    """

    def __init__(self) -> None:
        self.scaler: Any = None
        self.usable: float | None = None
        self.pushed_down = False
        self.changes: list[tuple[str, str, dict[str, float]]] = []
        self.wrappers: dict[int, int] = {}
        self._overflowed = False

    def hand_over(self, optimizer: Optimizer, through_scaler: bool = False) -> Scaling:
        """Call it inside `scaler.step`, which marks a fused or wrapping optimizer for one step."""
        marks = vars(optimizer)
        grad_scale, found_inf = marks.get("grad_scale"), marks.get("found_inf")
        if found_inf is None and not through_scaler:
            return UNSCALED
        scale = upstream.loss_scale(self.scaler) if grad_scale is None else grad_scale
        return Scaling(found_inf is not None or scale is not None, scale, grad_scale, found_inf)

    def carried_by(self, optimizer: Optimizer) -> Tensor | None:
        """The scale that this optimizer's gradients carry now, between backward and the step."""
        known_as = self.wrappers.get(id(optimizer), id(optimizer))
        scaled = upstream.gradients_are_scaled(self.scaler, known_as)
        return upstream.loss_scale(self.scaler) if scaled else None

    def note_good(self, scale: float | None) -> None:
        """A real overflow lowers the mark; a NaN loss, which also halves the scale, does not."""
        if scale is not None:
            self.usable = scale if self._overflowed else max(scale, self.usable or 0.0)
        self._overflowed = False

    def note_overflow(self, scale: float | None) -> None:
        self.usable = self.usable or scale
        self._overflowed = True

    def note_fault(self, scale: float | None) -> None:
        if scale is None:
            return
        self.usable = self.usable or scale
        self.pushed_down = self.pushed_down or scale < self.usable
        why = "steps that no scale can cure keep halving it"
        if scale <= self.usable / SLACK and not self._overflowed:
            self._set(2 * self.usable / SLACK, "scale_floor", why)  # it is about to be halved
        elif scale <= LOWEST_USEFUL:
            self._set(2 * LOWEST_USEFUL, "scale_floor", why)

    def restore(self) -> None:
        if self.usable is not None:
            self._set(self.usable, "scale_restored", "that is the last one that worked")

    def _set(self, scale: float, reason: str, why: str) -> None:
        if self.scaler is None or not self.scaler.is_enabled():
            return
        # `update(new_scale)` would also end the scaler's step, which is the caller's to do.
        stored = self.scaler.state_dict()
        if (before := stored["scale"]) != scale:
            self.scaler.load_state_dict({**stored, "scale": scale})
            message = f"set the loss scale from {before:g} to {scale:g}: {why}"
            self.changes.append((reason, message, {"scale_before": before, "scale_after": scale}))
