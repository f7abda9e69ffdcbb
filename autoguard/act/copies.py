"""Where a snapshot's bytes lie, and how they get there without making the host wait.

With room, the state is copied into one buffer on the device, in order with the training. So it is
whole whatever the user writes next, and a side stream then copies that buffer to the host.
"""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from autoguard.act import memory
from autoguard.act.device import Device
from autoguard.act.replicas import Division
from autoguard.act.tree import Outline, size_of


@dataclass(eq=False)
class Copy:
    """One part of the state. `tensors` are this rank's share.

    Attributes:
        flat: The memory of those that came from the device, which are at the indices `near`.
        on_device: That memory is the device's, and the host has none of it.
        staged: While the buffer holds it: `tensors`, with the buffer's in place of the host's.
        landing: The event after which the host has all of it. None once that is known.
        successor: Memory that is claimed for the part's next, larger copy.
    """

    outline: Outline
    tensors: list[Tensor]
    division: Division = field(default_factory=Division)
    near: list[int] = field(default_factory=list)
    flat: Tensor | None = None
    on_device: bool = False
    staged: list[Tensor] | None = None
    landing: Any = None
    successor: "Copy | None" = None

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.tensors)) + (self.successor.nbytes if self.successor else 0)


class Copier:
    """No method waits for the device, except to read what is still on its way to the host.

    Attributes:
        buffer: The one on the device, if there is room for it.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.buffer: Tensor | None = None
        self._used = 0
        self._staged: list[Copy] = []
        self._in_flight: set[Copy] = set()

    def __del__(self) -> None:
        if self.buffer is not None and not sys.is_finalizing():
            with suppress(RuntimeError):  # the device may be lost
                self.device.fence()  # before the buffer's memory is handed out again

    def span(self, tensors: Iterable[Tensor]) -> int:
        """The bytes that they would take of the device's memory."""
        return memory.span(filter(self.device.holds, tensors))

    def allocate(self, like: Copy, on_device: bool) -> Copy:
        """On the host if the device refuses. Raises MemoryError."""
        near = [i for i, tensor in enumerate(like.tensors) if self.device.holds(tensor)]
        far = sorted({*range(len(like.tensors))} - {*near})
        size = self.span(like.tensors)
        flat = self.device.allocate(size) if on_device else None
        copy = Copy(like.outline, [], near=near, on_device=flat is not None)
        copy.flat = memory.on_host(size, self.device.device) if flat is None else flat
        others = [like.tensors[i] for i in far]
        rest = memory.carve(memory.on_host(memory.span(others)), others) if others else []
        own = memory.carve(copy.flat, [like.tensors[i] for i in near])
        made = dict(zip(near + far, own + rest, strict=True))
        copy.tensors = [made[index] for index in range(len(made))]
        return copy

    def fits(self, copy: Copy, tensors: Sequence[Tensor]) -> bool:
        near = [i for i, tensor in enumerate(tensors) if self.device.holds(tensor)]
        return (copy.near, len(copy.tensors)) == (near, len(tensors)) and all(
            a.shape == b.shape and a.dtype == b.dtype and not (a.is_sparse or b.is_sparse)
            for a, b in zip(copy.tensors, tensors, strict=True)
        )

    def write(self, copy: Copy, sources: list[Tensor], stage: bool, aside: bool) -> None:
        """`stage` allows the use of the buffer. `aside` says that the sources will stay as they are
        until the next `fence`."""
        self._forget(copy)
        far = sorted({*range(len(sources))} - {*copy.near})
        self.device.copy([copy.tensors[i] for i in far], [sources[i] for i in far], late=False)
        if not copy.near:
            return
        sources, own = [sources[i] for i in copy.near], [copy.tensors[i] for i in copy.near]
        if stage and (flat := self._stage(copy)) is not None:
            assert copy.staged is not None and copy.flat is not None
            self.device.copy([copy.staged[i] for i in copy.near], sources, late=True)
            self._follow(copy, self.device.copy_aside([copy.flat], [flat]))
        elif aside and not copy.on_device:
            self._follow(copy, self.device.copy_aside(own, sources))
            self.device.protect(sources)
        else:
            self.device.copy(own, sources, late=True)
            self._follow(copy, None if copy.on_device else self.device.mark())

    def readable(self, copy: Copy) -> list[Tensor]:
        """Its tensors, from the device if they are there."""
        if copy.staged is None:
            self._wait_for(copy)
        return copy.staged or copy.tensors

    def read(self, copy: Copy, targets: list[Tensor]) -> None:
        self.device.copy(targets, self.readable(copy), late=False)

    def on_host(self, copy: Copy) -> list[Tensor]:
        """New tensors."""
        self._wait_for(copy)
        return [tensor.to("cpu", copy=True) for tensor in copy.tensors]

    def has_landed(self, copy: Copy) -> bool:
        """On the host, as far as is known without asking the device."""
        return not copy.on_device and copy.landing is None

    def note_landings(self) -> None:
        for copy in [copy for copy in self._in_flight if copy.landing.query()]:
            self._follow(copy, None)

    # The buffer.

    def resize(self, nbytes: int) -> None:
        """Empties the buffer. With zero, its memory goes back to the run."""
        self.device.fence()
        for copy in self._staged:
            copy.staged = None
        self._staged, self._used = [], 0
        if self.buffer is None or len(self.buffer) != nbytes:
            self.buffer = None
            self.buffer = self.device.allocate(nbytes) if nbytes else None

    def fetch(self, copies: list[Copy]) -> None:
        """Brings these into the buffer, since weights that are compared once are compared again."""
        if self.buffer is not None and not all(copy.staged or copy.on_device for copy in copies):
            self.resize(len(self.buffer))
            for copy in copies:
                self._wait_for(copy)
                if (flat := self._stage(copy)) is not None and copy.flat is not None:
                    self.device.copy([flat], [copy.flat], late=False)

    def _stage(self, copy: Copy) -> Tensor | None:
        """Its place in the buffer."""
        if self.buffer is None or copy.flat is None or copy.on_device or not len(copy.flat):
            return None
        if len(flat := self.buffer[self._used :][: len(copy.flat)]) < len(copy.flat):
            return None
        carved = memory.carve(flat, [copy.tensors[i] for i in copy.near])
        views = dict(zip(copy.near, carved, strict=True))
        copy.staged = [views.get(index, tensor) for index, tensor in enumerate(copy.tensors)]
        self._staged.append(copy)
        self._used += len(flat)
        return flat

    def _forget(self, copy: Copy) -> None:
        """Its memory is about to be written anew, which nothing of the old may overtake."""
        copy.staged = None
        if copy.landing is not None:
            self.device.fence()

    def _follow(self, copy: Copy, event: Any) -> None:
        copy.landing = None if event is None or event.query() else event
        (self._in_flight.discard if copy.landing is None else self._in_flight.add)(copy)

    def _wait_for(self, copy: Copy) -> None:
        if copy.landing is not None:
            copy.landing.synchronize()
            self._follow(copy, None)
