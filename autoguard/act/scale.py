"""Keeps a GradScaler's loss scale usable."""

from typing import Any

# Gradients that overflow even at this scale are not too large: they are wrong.
LOWEST_USEFUL = 2.0**-8
# Below this, fp16 gradients are all zero, and unscaling them soon gives NaN.
COLLAPSED = 2.0**-40
# How far faults that no scale can cure may push the scale below the one that last worked.
SLACK = 16.0


class ScaleKeeper:
    def __init__(self) -> None:
        self.scaler: Any = None
        self.usable: float | None = None
        self.pushed_down = False
        self._overflowed = False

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
        if scale <= self.usable / SLACK and not self._overflowed:
            self._set(2 * self.usable / SLACK)  # the scaler is about to halve it
        elif scale <= LOWEST_USEFUL:
            self._set(2 * LOWEST_USEFUL)

    def restore(self) -> None:
        if self.usable is not None:
            self._set(self.usable)

    def _set(self, scale: float) -> None:
        # `update(new_scale)` would also end the scaler's step, which is the caller's to do.
        if self.scaler is not None and self.scaler.is_enabled():
            self.scaler.load_state_dict({**self.scaler.state_dict(), "scale": scale})
