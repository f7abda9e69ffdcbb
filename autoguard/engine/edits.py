"""Notices what the user does to the weights between steps, as far as torch lets it be seen."""

from typing import Any

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.act.state import TrainingState
from autoguard.measure.gradients import parameters_of


class Edits:
    """Compares with the last `mark`. A write through `.data`, as the guard's own, is not seen."""

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        # Not `scan`: a copy of the guard is made before the model that holds it is whole.
        self._weights: list[Tensor] = []
        self._modules: list[nn.Module] = []
        self._tables: list[dict[str, Tensor | None]] = []
        self._masks = self._find_masks()
        self._buffer_count = self._version = 0

    def scan(self) -> None:
        """Takes in the parameters that train by now, and the pruning masks."""
        params = (p for optimizer in self._state.optimizers for p in parameters_of(optimizer))
        self._weights = [p for p in params if p.requires_grad and not nn.parameter.is_lazy(p)]
        self._modules = [module for model in self._state.models for module in model.modules()]
        self._modules = [m for m in self._modules if not isinstance(m, torch.jit.ScriptModule)]
        self._tables = [upstream.own_buffers(module) for module in self._modules]
        self._buffer_count = sum(map(len, self._tables))
        self._masks = self._find_masks()
        self.mark()

    def mark(self) -> None:
        self._version = upstream.total_version(self._weights)

    def look(self) -> tuple[bool, ...]:
        return self.written(), self.pruned()

    def written(self) -> bool:
        return upstream.total_version(self._weights) != self._version

    def pruned(self) -> bool:
        """`torch.nn.utils.prune` leaves the weights alone, and registers a new mask each time."""
        if (count := sum(map(len, self._tables))) != self._buffer_count:
            if len(self._find_masks()) > len(self._masks):
                return True
            self._buffer_count = count
        return bool(self._masks) and any(
            table.get(name, mask) is not mask for table, name, mask in self._masks
        )

    def _find_masks(self) -> list[tuple[Any, str, Tensor | None]]:
        return [
            (table, name, mask)
            for module, table in zip(self._modules, self._tables, strict=True)
            for name, mask in table.items()
            if name.endswith("_mask") and hasattr(module, name.removesuffix("_mask") + "_orig")
        ]
