"""The snapshots' memory. Which snapshots to keep is the ledger's business."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act import memory
from autoguard.act.state import TrainingState
from autoguard.act.tree import TreeCopy, size_of
from autoguard.measure import shards

Snapshot = dict[str, TreeCopy]


class Snapshots:
    """Takes and restores snapshots within a budget, and gives way when memory runs out.

    `warn` hears of each step down. A snapshot that cannot be had is listed in `lost`.
    """

    def __init__(
        self, state: TrainingState, placement: str, budget: int, warn: Callable[[str], None]
    ) -> None:
        self.placement = placement
        self.budget = budget
        self.lost: set[int] = set()
        device = next((w.device for w in state.weights if w.is_cuda), None)
        self.gpu = None if device is None else memory.Gpu(device)
        self._state = state
        self._warn = warn
        self._held: dict[int, Snapshot] = {}
        self._spare: list[Snapshot] = []
        self._unfinished: int | None = None
        # A second copy of one snapshot, on the GPU: giving it up loses nothing.
        self._mirror: dict[str, list[Tensor]] = {}
        self._mirrored: int | None = None
        self._room = 0

    @property
    def nbytes(self) -> int:
        snapshots = (*self._held.values(), *self._spare)
        return sum(part.nbytes for s in snapshots for part in s.values()) + self._mirror_bytes

    @property
    def _mirror_bytes(self) -> int:
        return sum(size_of(tensor) for tensors in self._mirror.values() for tensor in tensors)

    def keep(self, keys: Collection[int]) -> None:
        """The others' memory is kept for reuse."""
        self.finish()
        self._spare += [self._held.pop(key) for key in list(self._held) if key not in keys]

    def release_spare(self) -> None:
        self._spare.clear()

    def reserve(self, slots: int) -> None:
        """Claims host memory for this many snapshots now, as far as the budget goes.

        A first write costs several copies, and pinning stalls a GPU: better once, at the start.
        """
        if self.gpu is not None and self.placement == "cuda":
            return  # the run's own peak is not known yet
        self.finish()
        held = set(self._held)
        for key in range(-1, len(held) - slots - 1, -1):
            self.take(key)
            self.finish()
            if key in self.lost:
                self.lost.remove(key)
                del self._held[key]
                break
        self.keep(held)

    def take(self, key: int) -> None:
        """Starts a snapshot; `finish` must run before the state changes again."""
        self._held[key], self._unfinished = self._spare.pop() if self._spare else {}, key
        self._fill(key, [name for name, part in self._state.parts.items() if not part.late])

    def finish(self) -> None:
        if (key := self._unfinished) is not None:
            self._unfinished = None
            self._fill(key, [name for name, part in self._state.parts.items() if part.late])
            self._join()

    def backfill(self) -> None:
        """Adds parts that are new to the state. Nothing has updated them yet."""
        self._mirrored = None
        for key, snapshot in self._held.items():
            self._fill(key, [name for name in self._state.parts if name not in snapshot])
        self._join()

    def restore(self, key: int) -> None:
        self.finish()
        self._join()
        shards.reshard(self._state.models)
        for name, copy in self._held[key].items():
            part = self._state.parts[name]
            faster = self._mirror.get(name) if key == self._mirrored else None
            tree = copy.restore(part.get() if part.in_place else None, faster)
            if part.put is not None:
                part.put(tree)

    @contextmanager
    def borrow(self, key: int) -> Iterator[None]:
        """Inside, the weights and buffers are the snapshot's. Afterwards the live ones are back."""
        self.finish()
        state, snapshot = self._state, self._held[key]
        self._forget_derived_weights()
        names = [name for name in snapshot if name.startswith("weights")]
        live = {name: state.parts[name].get() for name in names}
        live["buffers"] = state.buffers.live()
        aside = {name: self._copy_of(tree) for name, tree in live.items()}
        try:
            with state.buffers.same_tensors():
                for name, tree in live.items():
                    snapshot[name].restore(tree)
                yield
        finally:
            self._forget_derived_weights()
            for name, tree in live.items():
                aside[name].restore(tree)

    def exchange(self, key: int) -> None:
        """Swaps the live state with the snapshot's. A second call swaps them back."""
        self.finish()
        self._forget_derived_weights()
        aside = {name: self._copy_of(part.get()) for name, part in self._state.parts.items()}
        self.restore(key)
        self._held[key], self._mirrored = aside, None

    def _copy_of(self, tree: object) -> TreeCopy:
        copy = TreeCopy()
        sources = copy.prepare(tree, memory.on_host)
        upstream.foreach_copy(copy.tensors, sources)
        return copy

    def _forget_derived_weights(self) -> None:
        shards.reshard(self._state.models)
        torch.clear_autocast_cache()

    def mirror(self, key: int | None) -> None:
        """Keeps a copy of this snapshot on the GPU, for as long as there is room."""
        if self.gpu is None or self.placement != "auto" or key not in self._held:
            return
        snapshot = self._held[key]
        needed = sum(part.nbytes for part in snapshot.values()) - self._mirror_bytes
        if needed > min(self.gpu.spare(), self.budget - self.nbytes):
            self._drop_mirror()
        elif key != self._mirrored:
            try:
                self._upload(snapshot, self.gpu)
                self._mirrored = key
            except torch.OutOfMemoryError:
                self._drop_mirror()
                self.placement = "cpu"
                self._warn("the GPU has no room for a snapshot, so they all stay in host memory")

    def _upload(self, snapshot: Snapshot, gpu: memory.Gpu) -> None:
        for name, part in snapshot.items():
            kinds = [(t.shape, t.dtype) for t in part.tensors]
            if kinds != [(t.shape, t.dtype) for t in self._mirror.get(name, [])]:
                self._mirror[name] = [gpu.allocate(tensor) for tensor in part.tensors]
        with gpu.aside():
            for name, tensors in self._mirror.items():
                upstream.foreach_copy(tensors, snapshot[name].tensors, non_blocking=True)

    def _drop_mirror(self) -> None:
        self._join()  # a copy may still be writing to the memory that is freed here
        self._mirror, self._mirrored = {}, None

    def _join(self) -> None:
        if self.gpu is not None:
            self.gpu.join()

    def _fill(self, key: int, names: list[str]) -> None:
        self._room = -1  # counted at the first allocation, as most snapshots need none
        for name in names:
            copy = self._held[key].setdefault(name, TreeCopy())
            try:
                sources = copy.prepare(self._state.parts[name].get(), self._allocate)
            except MemoryError:
                self.lost.add(key)
                return
            # The next forward pass writes to buffers, and may write to extras, but not to these.
            overlaps = name.startswith(("weights", "optimizer"))
            with self.gpu.aside() if self.gpu and overlaps else nullcontext():
                upstream.foreach_copy(copy.tensors, sources, non_blocking=self.gpu is not None)

    def _allocate(self, like: Tensor) -> Tensor:
        size = size_of(like)
        if size > self._room:
            self._room = self.budget - self.nbytes
        if size > self._room and (self._mirror or self._spare):
            self._drop_mirror()
            self.release_spare()
            self._room = self.budget - self.nbytes
        if size > self._room:
            raise MemoryError
        self._room -= size
        if self.placement == "cuda" and not like.is_cpu:
            try:
                return torch.empty_like(like)
            except torch.OutOfMemoryError:
                self.placement = "cpu"
                self._warn("the GPU has no room for more snapshots, so they go to host memory")
        try:
            return memory.on_host(like)
        except RuntimeError as error:  # the host allocator has no error class of its own
            raise MemoryError from error
