"""The smallest and largest value of a tensor: enough to see a NaN, an overflow and a size."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoguard.measure.gradients import stack, values_of


class Range(NamedTuple):
    """`low` and `high` stay on the device until `read`."""

    low: Any
    high: Any
    dtype: torch.dtype
    scalar: bool
    trained: bool  # it depends on weights that train, so it is not plain data
    tensor: Callable[[], Tensor | None]  # a weak reference, so that watching holds no memory

    @property
    def bad(self) -> bool:
        """Minus infinity alone is not: masks hold it on purpose."""
        return math.isnan(self.high) or self.high == math.inf

    @property
    def minus_infinity(self) -> bool:
        return self.low == -math.inf

    @property
    def finite(self) -> bool:
        return not (self.bad or self.minus_infinity)


def fields_of(value: Any) -> Any:
    """A dataclass as a dict of its fields; anything else as it is."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Mapping):
        return value
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def tensors_in(value: Any) -> Iterator[Tensor]:
    value = fields_of(value)
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def ranges_of(value: Any) -> list[Range]:
    """One for each numeric tensor in `value`. No host read."""
    found = []
    for tensor in tensors_in(value):
        if tensor.dtype is torch.bool:
            continue
        # A diagnosis must not end a run: a tensor that has no range (empty, say) is left out.
        with suppress(RuntimeError, IndexError, TypeError, ValueError):
            wide = torch.promote_types(tensor.dtype, torch.float32)
            low, high = (end.to(wide) for end in values_of(tensor).aminmax())
            kind = tensor.dtype, not tensor.ndim, tensor.requires_grad
            found.append(Range(low, high, *kind, weakref.ref(tensor)))
    return found


def read(groups: list[list[Range]]) -> bool:
    """Turns the ends into floats, in place and with one host read. False if they are unreadable."""
    ends = [end for group in groups for r in group for end in (r.low, r.high)]
    try:
        values = iter(stack(ends).tolist() if ends else ())
    except RuntimeError:  # values that were made under vmap cannot leave it
        return False
    for group in groups:
        group[:] = [r._replace(low=next(values), high=next(values)) for r in group]
    return True


def largest(ranges: Iterable[Range]) -> float | None:
    """The greatest finite size among floating-point values."""
    ends = (end for r in ranges if r.dtype.is_floating_point for end in (r.low, r.high))
    return max((abs(end) for end in ends if math.isfinite(end)), default=None)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
