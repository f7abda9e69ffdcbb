"""The buffers as they stood after the last good step, since a forward pass alone can spoil them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.measure.gradients import by_kind
from autoguard.measure.shards import floats_in, is_plain, local

# Elements. A larger buffer is most often a constant (a mask, a table, quantised weights), and is
# copied only once it has been seen to change.
ALWAYS_COPIED = 2**14
# Saves in which large buffers are also compared by value, as a write to `.data` leaves no trace.
SAVES_BY_VALUE = 3


class Buffers:
    def __init__(self) -> None:
        self.copies: dict[int, Tensor] = {}
        self._slots: list[tuple[dict[str, Tensor | None], str, str]] = []
        self._constants: dict[int, tuple[Any, ...]] = {}
        self._saves = 0

    def scan(self, model: nn.Module) -> None:
        known = {(id(table), key) for table, key, _ in self._slots}
        for prefix, module in model.named_modules():
            table = upstream.own_buffers(module)
            self._slots += [
                (table, key, f"{prefix}.{key}".lstrip("."))
                for key in table
                if (id(table), key) not in known
            ]

    def named(self) -> Iterator[tuple[str, Tensor]]:
        """The saved values."""
        return ((self._slots[index][2], copy) for index, copy in self.copies.items())

    def save(self) -> None:
        if not self._slots:
            return
        self._saves += 1
        targets, sources = [], []
        for index, (table, key, _) in enumerate(self._slots):
            buffer, copy = table.get(key), self.copies.get(index)
            if buffer is None:
                continue
            if copy is not None and type(buffer) is Tensor and _alike(buffer, copy):
                targets.append(copy)
                sources.append(buffer)
            elif _writable(buffer) and (copy is not None or self._changes(index, buffer)):
                self.copies[index] = local(buffer).clone()
        with torch.no_grad():
            for kind in by_kind(targets):
                upstream.foreach_copy([targets[i] for i in kind], [sources[i] for i in kind])

    def restore(self, only_spoiled: bool = False) -> None:
        for index, buffer in self.live().items():
            values, copy = local(buffer), self.copies[index]
            # A cache that has grown goes with plain attributes that we cannot put back.
            if values.shape == copy.shape and (not only_spoiled or _is_spoiled(values, copy)):
                values.copy_(copy)

    def saved(self) -> dict[int, Tensor]:
        return self.copies

    def replace(self, copies: dict[int, Tensor]) -> None:
        self.copies.update(copies)
        self.restore()

    def live(self) -> dict[int, Tensor]:
        """The model's own tensors, for the buffers that are saved."""
        found = {}
        for index in self.copies:
            table, key, _ = self._slots[index]
            if (buffer := table.get(key)) is not None and _writable(buffer):
                found[index] = buffer
        return found

    @contextmanager
    def same_tensors(self) -> Iterator[None]:
        """Undoes the new tensors and versions that a forward pass gives to buffers."""
        before = self.live()
        with ExitStack() as stack:
            for buffer in before.values():
                stack.enter_context(upstream.same_version(buffer))
            try:
                yield
            finally:
                for index, buffer in before.items():
                    table, key, _ = self._slots[index]
                    if (now := table.get(key)) is not None and now.shape == buffer.shape:
                        table[key] = buffer

    def _changes(self, index: int, buffer: Tensor) -> bool:
        if buffer.numel() <= ALWAYS_COPIED:
            return True
        mark: tuple[Any, ...] = (id(buffer), upstream.version(buffer))
        if self._saves <= SAVES_BY_VALUE and floats_in(buffer):
            mark += (repr(local(buffer).sum().item()),)
        first = self._constants.setdefault(index, mark)
        return any(a != b for a, b in zip(first, mark, strict=False))


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device


def _is_spoiled(buffer: Tensor, saved: Tensor) -> bool:
    """Minus infinity is a mask, and so is whatever the saved copy has in the same place."""
    floats = buffer.is_floating_point() and bool(floats_in(buffer))
    return floats and bool(((buffer.isnan() | buffer.isposinf()) & saved.isfinite()).any())


def _writable(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided:
        return False
    return is_plain(local(buffer)) and not buffer.is_inference() and 0 not in buffer.stride()
