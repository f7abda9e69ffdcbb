"""The buffers as they stood after the last good step, since a forward pass alone can spoil them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.measure.gradients import by_kind
from autoguard.measure.sample import has_values
from autoguard.measure.shards import floats_in, is_plain, local

# Elements. A larger buffer is most often a constant (a mask, a table, quantised weights), and is
# copied only if it changes with the training.
ALWAYS_COPIED = 2**14


class Slot:
    """Where a module keeps a tensor. The module may put a new one there at any time."""

    __slots__ = ("key", "table")

    def __init__(self, table: dict[str, Tensor | None], key: str) -> None:
        self.table, self.key = table, key

    @property
    def tensor(self) -> Tensor | None:
        return self.table.get(self.key)

    @property
    def has_values(self) -> bool:
        return self.tensor is not None and has_values(self.tensor)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Slot) and self.table is other.table and self.key == other.key

    def __hash__(self) -> int:
        return hash((id(self.table), self.key))


class Buffers:
    """Attributes:
    copies: By the index of the buffer's slot.
    """

    def __init__(self) -> None:
        self.copies: dict[int, Tensor] = {}
        self.slots: list[Slot] = []
        self._owners: list[tuple[nn.Module, str]] = []  # for each slot: its module, and its name
        self._moving: list[int] = []

    @property
    def moving(self) -> set[Slot]:
        """Those that change with the training. The others are put back only if they are spoilt."""
        return {self.slots[index] for index in self._moving}

    @moving.setter
    def moving(self, slots: set[Slot]) -> None:
        self._moving = [index for index, slot in enumerate(self.slots) if slot in slots]

    def scan(self, model: nn.Module) -> None:
        known = set(self.slots)
        for prefix, module in model.named_modules():
            table = upstream.own_buffers(module)
            for slot in (Slot(table, key) for key in table):
                if slot not in known:
                    self.slots.append(slot)
                    self._owners.append((module, f"{prefix}.{slot.key}".lstrip(".")))
        self.moving |= self.running_statistics()

    def running_statistics(self) -> set[Slot]:
        """Those of BatchNorm and its kind, which are known to move."""
        pairs = zip(self.slots, self._owners, strict=True)
        return {s for s, (m, _) in pairs if getattr(m, "track_running_stats", False) and m.training}

    def name(self, index: int) -> str:
        return self._owners[index][1]

    def named(self) -> Iterator[tuple[str, Tensor]]:
        """The saved values."""
        return ((self.name(index), copy) for index, copy in self.copies.items())

    def indices(self, only_moving: bool) -> list[int]:
        return self._moving if only_moving else list(range(len(self.slots)))

    def save(self, only_moving: bool = False) -> None:
        targets, sources = [], []
        for index in self.indices(only_moving):
            slot, copy = self.slots[index], self.copies.get(index)
            if (buffer := slot.table.get(slot.key)) is None:
                continue
            if copy is not None and type(buffer) is Tensor and _alike(buffer, copy):
                targets.append(copy)
                sources.append(buffer.data if buffer.requires_grad else buffer)
            elif _writable(buffer) and (buffer.numel() <= ALWAYS_COPIED or index in self._moving):
                self.copies[index] = local(buffer).clone()
        for kind in by_kind(targets) if targets else ():
            upstream.foreach_copy([targets[i] for i in kind], [sources[i] for i in kind])

    def restore(self, only_spoiled: bool = False) -> None:
        moving = set() if only_spoiled else set(self._moving)
        for index, buffer in self.live().items():
            values, copy = local(buffer), self.copies[index]
            # A cache that has grown goes with plain attributes that we cannot put back.
            if values.shape == copy.shape and (index in moving or _is_spoiled(values, copy)):
                values.copy_(copy)

    def saved(self) -> dict[int, Tensor]:
        return self.copies

    def replace(self, copies: dict[int, Tensor]) -> None:
        self.copies.update(copies)
        self.restore()
        self.save()

    def live(self, only_moving: bool = False) -> dict[int, Tensor]:
        """The model's own tensors, for the buffers that are saved."""
        found = ((i, self.slots[i].tensor) for i in self.indices(only_moving) if i in self.copies)
        return {index: t for index, t in found if t is not None and _writable(t)}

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
                    slot = self.slots[index]
                    if slot.tensor is not None and slot.tensor.shape == buffer.shape:
                        slot.table[slot.key] = buffer


def _alike(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.device == b.device


def _is_spoiled(buffer: Tensor, saved: Tensor) -> bool:
    """Minus infinity is a mask, and so is whatever the saved copy has in the same place."""
    if not (buffer.is_floating_point() and floats_in(buffer)):
        return False
    # The model may have been moved since the copy was made.
    return bool(((buffer.isnan() | buffer.isposinf()) & saved.to(buffer.device).isfinite()).any())


def _writable(buffer: Tensor) -> bool:
    if nn.parameter.is_lazy(buffer) or buffer.layout != torch.strided:
        return False
    return is_plain(local(buffer)) and not buffer.is_inference() and 0 not in buffer.stride()
