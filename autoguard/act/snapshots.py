"""The snapshots' tensors. Which snapshots to keep is the policy's business.

Every copy has landed when its method returns, so nothing that the user's code does next can race
with it.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act import memory, replicas
from autoguard.act.interrupts import see_through
from autoguard.act.state import Part, TrainingState
from autoguard.act.tree import Outline, size_of
from autoguard.measure.gradients import by_kind, parameters_of
from autoguard.measure.ranks import Ranks
from autoguard.measure.shards import is_sharded
from autoguard.record.text import describe_error

OVER_BUDGET = "the budget has no room for it"
INTERRUPTED = "it was interrupted"
T = TypeVar("T")


@dataclass
class Copy:
    """One part of the state. `tensors` are this rank's share."""

    outline: Outline
    tensors: list[Tensor]
    division: replicas.Division = field(default_factory=replicas.Division)
    on_gpu: bool = False
    successor: "Copy | None" = None  # memory that is claimed for the part's next, larger copy

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.tensors)) + (self.successor.nbytes if self.successor else 0)


Snapshot = dict[str, Copy]


class Target(NamedTuple):
    """A part that is ready to be restored: `tree` is made of `tensors`, which await the values."""

    part: Part
    copy: Copy
    tree: Any
    tensors: list[Tensor]


class Snapshots:
    """Takes and restores snapshots within a budget, and gives way when memory runs out.

    Given several `ranks`, they keep one copy of replicated state between them. Then `take`,
    `reserve`, `restore`, `borrow`, `exchange` and `assemble` are collective. No others are.

    Attributes:
        lost: The snapshots that this rank could not take, by key, each with the cause.
    """

    def __init__(
        self,
        state: TrainingState,
        placement: str,
        budget: int,
        warn: Callable[[str], None],
        ranks: Ranks | None = None,
    ) -> None:
        self.placement = placement
        self.budget = budget
        self.lost: dict[int, str] = {}
        device = next((w.device for w in state.weights if w.is_cuda), None)
        self.gpu = None if device is None else memory.Gpu(device)
        self._state = state
        self._warn = warn
        self._warned: set[str] = set()
        self._ranks = ranks or Ranks.alone()
        params = [param for optimizer in state.optimizers for param in parameters_of(optimizer)]
        self._divides = replicas.are_worth_dividing(params, self._ranks)
        self._held: dict[int, Snapshot] = {}
        self._spare: list[Snapshot] = []
        self._unfinished: int | None = None
        self._assembled: tuple[int | None, dict[str, Any] | None] = None, None
        self._size = 0  # bytes of one snapshot, as `reserve` found it
        self._process = os.getpid()

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies())

    def holds(self, key: int) -> bool:
        return key in self._held and key not in self.lost

    def take(self, key: int) -> None:
        """`finish` adds the parts that the user's loop updates after the step."""
        self.finish()
        with suppress(Exception):  # the other ranks are waiting
            self.give_way()
        self.lost[key] = INTERRUPTED
        slot = self._held.pop(key, None) or (self._spare.pop() if self._spare else {})
        parts = self._state.parts
        self._held[key] = {name: copy for name, copy in slot.items() if name in parts}
        del slot  # so that a copy that no longer fits can be freed
        self._unfinished = key
        self._fill(key, {k: part for k, part in parts.items() if not part.late}, self._divides)

    def finish(self) -> None:
        """Call it before the state changes again."""
        if self._process != os.getpid():  # a fork does not inherit the snapshots' memory
            self.lost |= dict.fromkeys(self._held, "the process was forked")
            self._held, self._spare, self._process = {}, [], os.getpid()
        if self._unfinished in self._held:
            late = {name: part for name, part in self._state.parts.items() if part.late}
            self._fill(self._unfinished, late)
        self._unfinished = None

    def backfill(self) -> None:
        """Adds parts that are new to the state, with their values from the start where known."""
        first = self._state.first_values

        def earliest(part: Part) -> Any:
            tree = part.get()
            return [first.get(id(t), t) for t in tree] if isinstance(tree, list) else tree

        for key, snapshot in list(self._held.items()):
            new = {name: part for name, part in self._state.parts.items() if name not in snapshot}
            self._fill(key, {name: Part(partial(earliest, part)) for name, part in new.items()})

    def adopt(self, key: int, trees: Mapping[str, Any]) -> None:
        """Makes a snapshot of what `trees` once gave."""
        self._held[key] = {}
        self._fill(key, {name: Part(partial(trees.get, name)) for name in trees})

    def trees(self, key: int) -> dict[str, Any] | None:
        """A copy of the snapshot on the host, by part. None if this rank holds only a share."""
        if self._assembled[0] == key:
            return self._assembled[1]
        if not self.holds(key) or any(copy.division.pieces for copy in self._held[key].values()):
            return None
        return {
            name: copy.outline.filled([tensor.to("cpu", copy=True) for tensor in copy.tensors])
            for name, copy in self._held[key].items()
        }

    def assemble(self, key: int | None) -> None:
        """Lets the first rank give the `trees` of this one snapshot by itself."""
        if not self._divides or key == self._assembled[0]:
            return
        self._assembled, rank = (key, None), self._ranks.rank
        if key is None:
            return

        def prepare() -> dict[str, list[Tensor]]:
            parts = self._whole(key).items()
            return {} if rank else {name: c.division.blanks(c.tensors, 0) for name, c in parts}

        with suppress(KeyError, MemoryError):
            whole, snapshot = self._on_all_ranks(prepare), self._held[key]
            for name in sorted(snapshot):
                snapshot[name].division.collect(
                    snapshot[name].tensors, whole.get(name), self._ranks
                )
            trees = {name: snapshot[name].outline.filled(whole[name]) for name in whole}
            self._assembled = key, trees or None

    def keep(self, keys: Collection[int]) -> None:
        """The others' memory is kept for reuse."""
        self.finish()
        self._spare += [self._held.pop(key) for key in list(self._held) if key not in keys]

    def release_spare(self) -> None:
        self._spare.clear()

    def reserve(self, slots: int) -> None:
        """Claims host memory for this many snapshots, as far as the budget goes.

        Call it once, after the first update has made the optimizer's state. A first write costs
        several copies, and pinning stalls a GPU: better at the start.
        """
        self.finish()
        live, _ = self._views(self._state.parts, self._divides)
        self._size = sum(copy.nbytes for copy in live.values())
        if self._wants_gpu:
            return  # the run's peak is known only when a forward pass has run beside that state
        with suppress(MemoryError):
            for _ in range(slots - len(self._held) - len(self._spare)):
                if self.nbytes + self._size <= self.budget:
                    self._spare.append(self._save(live, {}))
            # A snapshot from before the first update has no memory for the optimizer's state yet.
            for snapshot in self._held.values():
                for name, part in live.items():
                    empty = name in snapshot and not snapshot[name].nbytes
                    if empty and self.nbytes + part.nbytes <= self.budget:
                        snapshot[name].successor = self._save({name: part}, {})[name]

    def describe(self, slots: int) -> str:
        """For the line at start-up. Call it after `reserve`."""
        where = "in host memory" if self.gpu is None else "in pinned host memory"
        if self.gpu is not None and self._wants_gpu:
            where = f"on {self.gpu.device} while it has room"
        if self._ranks.size > 1:
            where += f" on each of {self._ranks.size} ranks"
        count = min(slots, self.budget // max(self._size, 1))
        size, budget = _in_units(self._size), _in_units(self.budget)
        return f"up to {count} snapshots of {size} each {where}; budget {budget}"

    def restore(self, key: int) -> None:
        """Raises KeyError on every rank, with nothing changed, if any rank lacks the snapshot."""
        self.finish()
        parts = self._all_parts()
        self._write(self._on_all_ranks(lambda: self._targets(self._whole(key), parts)))

    @contextmanager
    def borrow(self, key: int | None) -> Iterator[None]:
        """Inside, the trained weights are the snapshot's. Afterwards the live ones are back.

        With no key they are the live ones, and free to be moved.

        Meanwhile those wait on the host. If it has no room for them, every rank raises
        MemoryError with nothing changed.
        """
        parts = self._state.trained_parts()
        with self._set_aside(key, parts) as (aside, old):
            live = self._targets(aside, parts)
            try:
                self._write(old)
                yield
            finally:
                self._write(live)

    def exchange(self, key: int) -> None:
        """Swaps the live state with the snapshot's. A second call swaps them back.

        It needs room for one more snapshot meanwhile, and raises as `borrow` does.
        """
        with self._set_aside(key, self._all_parts()) as (aside, old):
            self._held[key], freed = dict(aside), self._held[key]
            aside.clear()
            aside.update(freed)
            self._write(old)

    def model_on_host(self, key: int) -> dict[int, Tensor]:
        """Copies of the snapshot's weights and buffers, by the id of the live tensor.

        It touches no device. Empty unless this rank holds all of them, whole and in host memory.
        """
        if not self.holds(key) or is_sharded(self._state.weights):
            return {}
        found = {}
        for name, part in self._state.model_parts().items():
            if (copy := self._held[key].get(name)) is None:
                continue
            if copy.on_gpu or copy.division.pieces:
                return {}
            for live, index in copy.outline.places(part.get()):
                found[id(live)] = copy.tensors[index].clone()
        return found

    def give_way(self) -> None:
        """Moves the snapshots from the GPU to the host if the run's peak has come too near."""
        if self.gpu is None or not self._wants_gpu:
            return
        if (taken := self._gpu_bytes()) and self.gpu.spare(taken) < 0:
            self.placement = "cpu"
            self._warn_once("the run needs the GPU's memory, so the snapshots move to the host")
            self.release_spare()
            for key, snapshot in list(self._held.items()):
                try:
                    snapshot.update(self._save({k: c for k, c in snapshot.items() if c.on_gpu}, {}))
                except MemoryError as error:
                    self.lost[key] = str(error)
                    del self._held[key]

    @property
    def _wants_gpu(self) -> bool:
        return self.gpu is not None and self.placement == "cuda"

    def _copies(self) -> Iterator[Copy]:
        return (copy for slot in (*self._held.values(), *self._spare) for copy in slot.values())

    def _gpu_bytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies() if copy.on_gpu)

    def _all_parts(self) -> dict[str, Part]:
        # A forward pass may have moved the model's buffers since they were last saved.
        return {**self._state.parts, "live buffers": Part(self._state.buffers.live, late=True)}

    def _whole(self, key: int) -> Snapshot:
        if not self.holds(key):
            raise KeyError(f"snapshot {key} was not taken, or is no longer kept")
        return self._held[key]

    def _on_all_ranks(self, job: Callable[[], T]) -> T:
        """Collective. If `job` fails on any rank, all raise."""
        try:
            result = job()
        except Exception as error:
            self._ranks.gather((type(error) is KeyError, repr(error)))
            if isinstance(error, KeyError | MemoryError):
                raise
            raise MemoryError(repr(error)) from error  # as the other ranks do
        for rank, failure in enumerate(self._ranks.gather(None)):
            if failure is not None:
                missing, text = failure
                raise (KeyError if missing else MemoryError)(f"rank {rank}: {text}")
        return result

    def _views(self, parts: Mapping[str, Part], divide: bool) -> tuple[Snapshot, str | None]:
        """The parts as copies whose tensors are still the live ones; or none, and the cause."""
        live, failure = {}, None
        for name, part in parts.items():
            try:
                live[name] = Copy(*Outline.of(part.get()))
            except Exception as error:
                live, failure = {}, f"reading {name} raised {describe_error(error)}"
                break
        if divide:
            early = {k: c.tensors for k, c in live.items() if not parts[k].late}
            for name, division in replicas.divide(early, self._ranks).items():
                share = division.share(live[name].tensors, self._ranks.rank)
                live[name] = Copy(live[name].outline, share, division)
        if carried := {kind for copy in live.values() for kind in copy.outline.carried}:
            kinds = ", ".join(sorted(carried))
            self._warn_once(f"state of type {kinds} cannot be copied, so it will not roll back")
        return live, failure

    def _fill(self, key: int, parts: Mapping[str, Part], divide: bool = False) -> None:
        """Copies these parts into a snapshot, which is lost unless that succeeds."""

        def fill() -> None:
            (live, failure), slot = self._views(parts, divide), self._held[key]
            if failure or not self._make_room(live, slot):
                self.lost[key] = failure or OVER_BUDGET
                return
            try:
                self._save(live, slot, may_use_gpu=True)
                del self.lost[key]
            except Exception as error:
                self.lost[key] = f"copying it raised {describe_error(error)}"

        self.lost[key] = INTERRUPTED
        try:
            see_through(fill, collective=divide)
        finally:
            if key in self.lost:
                del self._held[key]

    def _make_room(self, live: Snapshot, slot: Snapshot) -> bool:
        growth = sum(c.nbytes - (slot[k].nbytes if k in slot else 0) for k, c in live.items())
        while growth > 0 and self.nbytes + growth > self.budget:
            if not self._spare:
                return False
            self._spare.pop()
        return True

    @contextmanager
    def _set_aside(
        self, key: int | None, parts: Mapping[str, Part]
    ) -> Iterator[tuple[Snapshot, list[Target]]]:
        """A passing copy of the live parts, and where the snapshot's are to be written.

        The copy lies in a spare snapshot's memory if there is one, and otherwise past the budget.
        """
        self.finish()
        self._state.drop_derived_weights()
        live, failure = self._views(parts, self._divides)
        had_spare = bool(self._spare)
        slot = self._spare.pop() if had_spare else {}
        aside: Snapshot = {}

        def prepare() -> list[Target]:
            snapshot = {} if key is None else self._whole(key)
            if failure:
                raise MemoryError(f"the live state cannot be set aside: {failure}")
            self._save(live, slot)
            aside.update({name: slot.pop(name) for name in live})
            return self._targets(snapshot, parts)

        try:
            yield aside, self._on_all_ranks(prepare)
        finally:
            if had_spare:
                self._spare.append({**slot, **aside})
            if self.nbytes > self.budget:
                self.release_spare()

    def _save(self, live: Snapshot, slot: Snapshot, may_use_gpu: bool = False) -> Snapshot:
        """Copies into `slot`, in its own memory where that fits. Raises MemoryError."""
        for name, source in live.items():
            if name in slot:
                slot[name] = slot[name].successor or slot[name]
            if name not in slot or not _alike(slot[name].tensors, source.tensors):
                slot.pop(name, None)  # freed before its successor is made
                slot[name] = self._allocate(source, may_use_gpu)
            copy = slot[name]
            copy.outline, copy.division = source.outline, source.division
            self._copy(copy.tensors, source.tensors)
        return slot

    @torch.inference_mode(False)
    def _allocate(self, like: Copy, may_use_gpu: bool) -> Copy:
        # Before `reserve` the run's peak is not known.
        if self.gpu is not None and self._wants_gpu and may_use_gpu and self._size:
            if like.nbytes <= self.gpu.spare(self._gpu_bytes()):
                with suppress(torch.cuda.OutOfMemoryError):
                    return Copy(like.outline, self.gpu.allocate(like.tensors), on_gpu=True)
            self._warn_once("the GPU has no room for more snapshots, so they go to host memory")
        return Copy(like.outline, memory.on_host(like.tensors))

    @torch.inference_mode(False)
    def _targets(self, snapshot: Snapshot, parts: Mapping[str, Part]) -> list[Target]:
        """All of a restore that may fail for want of memory. It changes nothing."""
        self._state.drop_derived_weights()
        found = ((part, snapshot[name]) for name, part in parts.items() if name in snapshot)
        return [
            Target(part, copy, *copy.outline.rebuild(part.get() if part.in_place else None))
            for part, copy in found
        ]

    def _write(self, targets: list[Target]) -> None:
        divided = [target for target in targets if target.copy.division.pieces]

        def write() -> None:
            self._state.drop_derived_weights()
            # The collectives first, as a `put` may run the user's code, and raise.
            for _, copy, _, tensors in divided:
                with copy.division.gathering(tensors, self._ranks) as share:
                    self._copy(share, copy.tensors)
            for part, copy, tree, tensors in targets:
                if not copy.division.pieces:
                    self._copy(tensors, copy.tensors)
                if part.put is not None:
                    part.put(tree)

        see_through(write, collective=bool(divided))

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        try:
            for kind in by_kind(sources):
                pairs = [targets[i] for i in kind], [sources[i] for i in kind]
                upstream.foreach_copy(*pairs, non_blocking=self.gpu is not None)
        finally:
            if self.gpu is not None:
                self.gpu.wait([*targets, *sources])

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)


def _alike(targets: list[Tensor], sources: list[Tensor]) -> bool:
    return len(targets) == len(sources) and all(
        a.shape == b.shape and a.dtype == b.dtype and not (a.is_sparse or b.is_sparse)
        for a, b in zip(targets, sources, strict=True)
    )


def _in_units(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"
