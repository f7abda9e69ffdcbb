"""What snapshots need of the device that holds the weights: streams, and spare memory.

A CPU goes the same way as a GPU, with torch's idle streams and no memory to spare.
"""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.measure.gradients import by_kind

UNUSED_SHARE = 0.25  # of the memory that the run has never used
# Of all the memory. So a run that stays under 85% of it has room, however suddenly it grows.
TOTAL_SHARE = 0.125


class Device:
    """Attributes:
    backend: The module that makes streams and events.
    is_apart: Its memory is not the host's, and copies between the two may land late.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_apart = device, device.type == "cuda"
        self.backend: Any = torch.cuda if self.is_apart else torch.cpu
        self._side: Any = None
        self._counted = self._own_peak = 0

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.device and not tensor.is_sparse

    def copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor], late: bool) -> None:
        """In order with the training. If `late`, the host may go on before they have landed."""
        for kind in by_kind(sources):
            pairs = [targets[i] for i in kind], [sources[i] for i in kind]
            upstream.foreach_copy(*pairs, non_blocking=late and self.is_apart)

    def copy_aside(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Any:
        """Beside the training that is yet to be queued. Returns the event of their landing."""
        if self._side is None:
            self._side = self.backend.Stream(self.device)
        self._side.wait_stream(self._training)
        # Leaving a stream's block would otherwise make a context on the current device.
        on_own = torch.cuda.device(self.device) if self.is_apart else nullcontext()
        with on_own, self.backend.stream(self._side):
            self.copy(targets, sources, late=True)
        return self.mark(self._side)

    def protect(self, sources: Sequence[Tensor]) -> None:
        """If the user frees them while they are copied aside, their memory waits for the copy.

        Not for the guard's own: freeing such a tensor after a device-side assert aborts Python.
        """
        for source in sources:
            if source.is_cuda:
                source.record_stream(self._side)

    def mark(self, stream: Any = None) -> Any:
        event = self.backend.Event()
        event.record(stream or self._training)
        return event

    def fence(self) -> None:
        """The training waits for the copies beside it. The host does not."""
        if self._side is not None:
            self._training.wait_stream(self._side)

    def room(self, taken: int) -> int:
        """The bytes that snapshots may keep here in all. They had `taken` since the last call."""
        capacity, unused = self._capacity(taken)
        return int(min(UNUSED_SHARE * unused, TOTAL_SHARE * capacity))

    def room_in_a_step(self, taken: int) -> int:
        """The bytes that may be added for a moment, between the backward pass and the update."""
        return (self._capacity(taken)[1] - taken) // 2

    def allocate(self, nbytes: int) -> Tensor | None:
        with suppress(torch.cuda.OutOfMemoryError), torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return None

    @property
    def _training(self) -> Any:
        return self.backend.current_stream(self.device)

    def _capacity(self, taken: int) -> tuple[int, int]:
        """What this process can have, and how much of that the run has never used."""
        if not self.is_apart:
            return 0, 0
        free, total = self.backend.mem_get_info(self.device)
        allowed = getattr(self.backend, "get_per_process_memory_fraction", lambda _: 1.0)
        try:
            stats = self.backend.memory_stats(self.device)
        except RuntimeError:  # a pluggable allocator keeps no counts
            return 0, 0
        # The counter includes the snapshots, and the user may reset it.
        if (peak := stats.get("allocated_bytes.all.peak", 0)) != self._counted:
            self._counted, self._own_peak = peak, max(self._own_peak, peak - taken)
        reserved = stats.get("reserved_bytes.all.current", 0)
        capacity = int(min(allowed(self.device) * total, free + reserved))
        # A run that has caught an out-of-memory error needs more than its peak shows.
        return capacity, 0 if stats.get("num_ooms", 0) else max(capacity - self._own_peak, 0)
