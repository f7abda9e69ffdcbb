"""The offending batch: which one it is, and a copy of it that is safe to open."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autoguard.act.tree import size_of
from autoguard.diagnose.hooks import fields_of, tensors_in
from autoguard.measure import gradients


def holds_nan(batch: Any) -> bool:
    """Or plus infinity. Minus infinity is most often a mask."""
    floats = (gradients.values_of(t) for t in tensors_in(batch) if t.is_floating_point())
    return any(bool((t.isnan() | t.isposinf()).any()) for t in floats)


def copy_offender(batches: list[Any], max_bytes: float) -> Any:
    """The micro-batch that holds NaN, or else all of the step's. None if that is too large."""
    batches = [batch for batch in batches if holds_nan(batch)][:1] or batches
    if not 0 < sum(map(size_of, tensors_in(batches))) <= max_bytes:
        return None
    return _to_host(batches[0] if len(batches) == 1 else batches)


def _to_host(value: Any) -> Any:
    """Tensors and plain values only, so that the file opens under `weights_only=True`."""
    value = fields_of(value)
    if isinstance(value, Tensor):
        return gradients.local(value).to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {str(key): _to_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_host(item) for item in value]
    return value if type(value) in (int, float, bool, str, type(None)) else repr(value)
