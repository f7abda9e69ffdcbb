"""Checks the ids given to embedding tables in the first steps.

Out of range, they give a bare IndexError on a CPU, and on CUDA an assert that ends the process.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.hooks import Hook, hookable
from autoguard.measure.shards import is_dtensor

STEPS = 8  # each check is a host read, and a table that is too small shows early
SITUATION = "an embedding was given an id outside its table"


class IdCheck:
    """Attributes:
    fault: One that this rank has found, and that the others have yet to hear of.
    """

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self._handles: list[RemovableHandle] = []
        self._ran = False

    def watch(self, model: nn.Module, on_fault: Callable[[Fault], bool]) -> None:
        """`on_fault` may raise. If it returns True the ids are clamped, to reach the next step."""
        self._on_fault = weakref.WeakMethod(on_fault)
        for name, module in hookable([model]):
            # A subclass with a forward of its own may map the ids first.
            if type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward):
                hook = Hook(self._check, name)
                self._handles.append(hook.add(module.register_forward_pre_hook, with_kwargs=True))

    def retire(self) -> None:
        """Hooks that never ran were compiled away, and removing those would cause a recompile."""
        if self._ran:
            self.remove()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _check(self, name: str, table: nn.Embedding, args: tuple[Any, ...], kwargs: Any) -> Any:
        self._ran = True
        ids = args[0] if args else kwargs.get("input")
        if type(ids) is not Tensor or is_dtensor(ids) or ids.is_nested or not ids.numel():
            return None
        try:
            low, high = torch.stack(ids.aminmax()).tolist()
        except RuntimeError:  # on the meta device or under vmap, values cannot be read
            return None
        rows = max(table.num_embeddings, table.weight.shape[0] if table.weight.ndim == 2 else 0)
        if low >= 0 and high < rows:
            return None
        details = {"largest_id": high, "smallest_id": low, "rows": rows}
        on_fault = self._on_fault()
        if on_fault and on_fault(Fault("ids_out_of_range", name, details)) and table.training:
            ids = ids.clamp(0, rows - 1)
            return ((ids, *args[1:]), kwargs) if args else (args, {**kwargs, "input": ids})
        return None
