"""The snapshots' tensors. Which snapshots to keep is the policy's business."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act import memory, replicas
from autoguard.act.copies import Copier, Copy
from autoguard.act.device import Device
from autoguard.act.interrupts import see_through
from autoguard.act.state import Part, TrainingState
from autoguard.act.tree import Outline
from autoguard.measure.meter import Scalar
from autoguard.measure.ranks import Ranks, is_collective_failure
from autoguard.measure.sample import Sampler, spread_values
from autoguard.measure.shards import is_sharded
from autoguard.record.text import describe_error

OVER_BUDGET = "the budget has no room for it"
INTERRUPTED = "it was interrupted"
T = TypeVar("T")


@dataclass
class Assumed:
    """What was taken for granted of a snapshot, so that the host need not wait to find it out.

    Attributes:
        failed: Above zero if it has turned out wrong on this rank.
        checksum: This rank's terms for `Replicas.agree`.
        at_rest: The parts that are being copied beside the training.
        marks: Their count of writes, and a sample of them, when that began.
    """

    key: int
    failed: Scalar = 0.0
    checksum: list[Tensor] = field(default_factory=list)
    at_rest: list[Part] = field(default_factory=list)
    marks: tuple[int, Tensor] | None = None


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
        assumed: Of a snapshot that awaits `confirm`.
        knows_peak: The run will have shown what memory it needs by the next snapshot.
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
        self.assumed: Assumed | None = None
        self.knows_peak = False
        places = sorted((weight.device for weight in state.weights), key=lambda d: d.type != "cuda")
        self._device = Device(places[0] if places else torch.device("cpu"))
        self._copier = Copier(self._device)
        self._state = state
        self._warn = warn
        self._ranks = ranks or Ranks.alone()
        self._divides = replicas.are_worth_dividing(state.optimized(), self._ranks)
        self._replicas = replicas.Replicas(self._ranks)
        self._held: dict[int, Snapshot] = {}
        self._spare: list[Snapshot] = []
        self._unfinished: tuple[int, bool] | None = None  # a key, and whether it may be staged
        self._assembled: tuple[int | None, dict[str, Any] | None] = None, None
        self._size = 0  # bytes of one snapshot, as `reserve` found it
        self._span = 0  # the same on the device, with padding
        self._process = os.getpid()

    @property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self._copies())

    def holds(self, key: int) -> bool:
        return key in self._held and key not in self.lost

    def take(self, key: int, on_probation: bool = False, stage: bool = True) -> None:
        """`finish` adds the parts that the user's loop updates after the step.

        Args:
            key: Its name.
            on_probation: Nothing will need it before `confirm`, so it may rest on assumptions.
            stage: It is to replace whichever snapshot is in the device's buffer.
        """
        self.finish()
        if self.assumed is not None and self.assumed.key in self._held:
            self.lost[self.assumed.key] = INTERRUPTED
        self.assumed = Assumed(key) if on_probation else None
        with suppress(Exception):  # the other ranks are waiting
            self.give_way()
        self.lost[key] = INTERRUPTED
        slot = self._held.pop(key, None) or (self._spare.pop() if self._spare else {})
        parts = self._state.parts
        self._held[key] = {name: copy for name, copy in slot.items() if name in parts}
        del slot  # so that a copy that no longer fits can be freed
        self._unfinished = key, stage
        # The weights first, as they alone can be saved from a device that is lost.
        early = sorted((k for k in parts if not parts[k].late), key=lambda k: parts[k].at_rest)
        self._fill(key, {name: parts[name] for name in early}, self._divides, stage, anew=stage)

    def finish(self) -> None:
        """Call it before the state changes again."""
        if self._process != os.getpid():  # a fork does not inherit the snapshots' memory
            self.lost |= dict.fromkeys(self._held, "the process was forked")
            self._held, self._spare, self._process = {}, [], os.getpid()
            self._copier = Copier(self._device)
        if self._unfinished is None:
            return
        (key, stage), assumed = self._unfinished, self.assumed
        self._device.fence()
        if assumed and (then := assumed.marks):
            now, assumed.marks, assumed.failed = self._marks(assumed.at_rest), None, 1.0
            if now[0] == then[0] and now[1].shape == then[1].shape:
                assumed.failed = (now[1] != then[1]).any().float()
        if key in self._held:
            late = {name: part for name, part in self._state.parts.items() if part.late}
            self._fill(key, late, stage=stage)
        self._unfinished = None

    def doubts(self) -> list[Scalar]:
        """For the step's one read, to be summed over the ranks. Each has as many."""
        if self.assumed is None:
            return []
        return [self.assumed.failed, *(self.assumed.checksum or [0.0] * 2 * replicas.DIGITS)]

    def confirm(self, sums: Sequence[float], wanted: Collection[int]) -> None:
        """Collective. A snapshot whose assumptions have failed is taken again, with none."""
        assumed, self.assumed = self.assumed, None
        failed = assumed is not None and (sums[0] or not self._replicas.agree(sums[1:]))
        if assumed and failed and assumed.key in wanted:
            self.take(assumed.key)
            self.finish()

    @property
    def is_settled(self) -> bool:
        """No snapshot awaits `finish` or `confirm`. It is alike on all ranks."""
        return self._unfinished is None and self.assumed is None

    def tend(self) -> None:
        """Call it every few steps. It notes which copies have landed, and makes room if need be."""
        if self._device.is_apart:
            self._copier.note_landings()
            self.give_way()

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
            name: copy.outline.filled(self._copier.on_host(copy))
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
                share = self._copier.readable(snapshot[name])
                snapshot[name].division.collect(share, whole.get(name), self._ranks)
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
        self.knows_peak = True
        self._size = sum(copy.nbytes for copy in live.values())
        self._span = sum(self._copier.span(copy.tensors) for copy in live.values())
        if self._device.is_apart and self.placement == "cuda":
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
        where, device = "in host memory", self._device.device
        if self._device.is_apart:
            fits = self._span <= self._device.room(self._taken())
            where = {
                "auto": f"in pinned host memory, the newest also on {device} while it has room",
                "cuda": f"on {device} while it has room, and then in pinned host memory",
            }.get(self.placement if fits else "", "in pinned host memory")
            if not fits and self.placement != "cpu":
                where += f" ({device} has no room to spare)"
            if not memory.pinning_works():
                where = where.replace("pinned host memory", "host memory that could not be pinned")
        if self._ranks.size > 1:
            where += f" on each of {self._ranks.size} ranks"
        count = min(slots, self.budget // max(self._size, 1))
        size, budget = _in_units(self._size), _in_units(self.budget)
        return f"up to {count} snapshots of {size} each {where} (limit: {budget})"

    def restore(self, key: int) -> None:
        """Raises KeyError on every rank, with nothing changed, if any rank lacks the snapshot."""
        self.finish()
        parts = self._all_parts()
        self._write(self._on_all_ranks(lambda: self._targets(self._whole(key), parts)))

    @contextmanager
    def borrow(self, key: int | None, move: Callable[[], None] | None = None) -> Iterator[None]:
        """Inside, the trained weights are the snapshot's. Afterwards the live ones are back.

        With no key they are the live ones, as `move` leaves them.

        Meanwhile those wait on the device if it has room, or else on the host. If that has none
        either, every rank raises MemoryError with nothing changed.
        """
        parts = self._state.trained_parts()
        with self._set_aside(key, parts, briefly=True) as (aside, old):
            try:
                if move is not None:
                    move()
                self._write(old)
                yield
            finally:
                # Looked up anew, as cuDNN's RNNs move their weights in a forward pass.
                see_through(lambda: self._write(self._targets(aside, parts)), self._ranks.size > 1)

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
            if not self._copier.has_landed(copy) or copy.division.pieces:
                return {}
            for live, index in copy.outline.places(part.get()):
                found[id(live)] = copy.tensors[index].clone()
        return found

    def free_buffer(self) -> None:
        """Until the next snapshot, which looks at the run's peak again."""
        if self._copier.buffer is not None:
            self._device.room(self._taken())
            self._copier.resize(0)

    def give_way(self) -> None:
        """Gives the device's memory back if the run has come to need more."""
        if not (taken := self._taken()) or taken <= self._device.room(taken):
            return
        self._copier.resize(0)
        self._spare = [slot for slot in self._spare if not any(c.on_device for c in slot.values())]
        for key, snapshot in list(self._held.items()):
            try:
                snapshot.update(self._save({k: c for k, c in snapshot.items() if c.on_device}, {}))
            except MemoryError as error:
                self.lost[key] = str(error)
                del self._held[key]

    def _copies(self) -> Iterator[Copy]:
        return (copy for slot in (*self._held.values(), *self._spare) for copy in slot.values())

    def _taken(self) -> int:
        """Bytes of the device's memory."""
        flats = [self._copier.buffer, *(copy.flat for copy in self._copies() if copy.on_device)]
        return sum(len(flat) for flat in flats if flat is not None)

    def _marks(self, parts: list[Part]) -> tuple[int, Tensor]:
        """A write through `.data` is not counted, so it takes a sample too."""
        tensors = Outline.of([part.get() for part in parts])[1]
        writes = upstream.total_version([value for _, _, value in self._state.optimizer_tensors()])
        return writes, Sampler(spread_values).take(list(filter(self._device.holds, tensors))).finite

    def _all_parts(self) -> dict[str, Part]:
        # A forward pass may have moved the model's buffers since they were last saved.
        moving = partial(self._state.buffers.live, only_moving=True)
        return {**self._state.parts, "live buffers": Part(moving, late=True)}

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

    def _views(
        self, parts: Mapping[str, Part], divide: bool, assumed: Assumed | None = None
    ) -> tuple[Snapshot, str | None]:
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
            if assumed is None:
                divisions = self._replicas.divide(early)
            elif not failure and (found := self._replicas.assume(early)):
                divisions, assumed.checksum = found
            else:
                assumed.failed, live, divisions = 1.0, {}, {}
            for name, division in divisions.items():
                share = division.share(live[name].tensors, self._ranks.rank)
                live[name] = Copy(live[name].outline, share, division)
        if carried := {kind for copy in live.values() for kind in copy.outline.carried}:
            kinds = ", ".join(sorted(carried))
            self._warn(f"state of type {kinds} cannot be copied, so it will not roll back")
        return live, failure

    def _fill(
        self,
        key: int,
        parts: Mapping[str, Part],
        divide: bool = False,
        stage: bool = False,
        anew: bool = False,
    ) -> None:
        """Copies these parts into a snapshot, which is lost unless that succeeds.

        With `anew`, the device's buffer is first emptied for it.
        """
        assumed = self.assumed if anew else None

        def fill() -> None:
            slot = self._held[key]
            try:
                live, failure = self._views(parts, divide, assumed)
                if failure or not self._make_room(live, slot):
                    self.lost[key] = failure or OVER_BUDGET
                    return
                if anew:
                    self._empty_buffer(live)
                at_rest = [name for name in live if assumed and parts[name].at_rest]
                self._save(live, slot, self._may_keep_on_device, stage, at_rest)
                if assumed and (flying := [k for k in at_rest if slot[k].landing is not None]):
                    assumed.at_rest = [parts[name] for name in flying]
                    assumed.marks = self._marks(assumed.at_rest)
                del self.lost[key]
            except Exception as error:
                if is_collective_failure(error):
                    raise
                self.lost[key] = f"copying it raised {describe_error(error)}"

        self.lost[key] = INTERRUPTED
        try:
            see_through(fill, collective=divide)
        finally:
            if key in self.lost:
                del self._held[key]

    def _empty_buffer(self, live: Snapshot) -> None:
        """It grows with the state, and is taken only once the run has shown its peak."""
        held = (item for slot in self._held.values() for item in slot.items())
        sizes = {name: len(copy.flat) for name, copy in held if copy.flat is not None}
        size = sum((sizes | {k: self._copier.span(c.tensors) for k, c in live.items()}).values())
        wanted = self.placement == "auto" and self.knows_peak and self._device.is_apart
        fits = wanted and size <= self._device.room(self._taken())
        self._copier.resize(size if fits else 0)

    def _may_keep_on_device(self, copy: Copy) -> bool:
        if not (self.placement == "cuda" and self.knows_peak and self._device.is_apart):
            return False
        taken = self._taken()
        return taken + self._copier.span(copy.tensors) <= self._device.room(taken)

    def _make_room(self, live: Snapshot, slot: Snapshot) -> bool:
        growth = sum(c.nbytes - (slot[k].nbytes if k in slot else 0) for k, c in live.items())
        while growth > 0 and self.nbytes + growth > self.budget:
            if not self._spare:
                return False
            self._spare.pop()
        return True

    @contextmanager
    def _set_aside(
        self, key: int | None, parts: Mapping[str, Part], briefly: bool = False
    ) -> Iterator[tuple[Snapshot, list[Target]]]:
        """A passing copy of the live parts, and where the snapshot's are to be written.

        On the host, the copy lies in a spare snapshot's memory if there is one, and otherwise past
        the budget. `briefly` says that the run does not go on meanwhile.
        """
        self.finish()
        self._state.drop_derived_weights()
        near, size = False, 0
        if briefly and self.placement != "cpu" and self._device.is_apart:
            live, failure = self._views(parts, False)
            size = sum(self._copier.span(copy.tensors) for copy in live.values())
            near = all(self._ranks.gather(size <= self._device.room_in_a_step(self._taken())))
        if not near:
            live, failure = self._views(parts, self._divides)
        had_spare = bool(self._spare) and not near
        slot = self._spare.pop() if had_spare else {}
        aside: Snapshot = {}

        def prepare() -> list[Target]:
            snapshot = {} if key is None else self._whole(key)
            if failure:
                raise MemoryError(f"the live state cannot be set aside: {failure}")
            if briefly:
                self._copier.fetch([snapshot[name] for name in parts if name in snapshot])
            self._save(live, slot, lambda _: near)
            aside.update({name: slot.pop(name) for name in live})
            return self._targets(snapshot, parts)

        try:
            yield aside, self._on_all_ranks(prepare)
        finally:
            if near:  # so that this is not taken for the run's own peak
                self._device.room(self._taken() + size)
            if had_spare:
                self._spare.append({**slot, **aside})
            if self.nbytes > self.budget:
                self.release_spare()

    @torch.inference_mode(False)
    def _save(
        self,
        live: Snapshot,
        slot: Snapshot,
        on_device: Callable[[Copy], bool] = lambda _: False,
        stage: bool = False,
        at_rest: Collection[str] = (),
    ) -> Snapshot:
        """Copies into `slot`, in its own memory where that fits. Raises MemoryError."""
        for name, source in live.items():
            if name in slot:
                slot[name] = slot[name].successor or slot[name]
            if name not in slot or not self._copier.fits(slot[name], source.tensors):
                slot.pop(name, None)  # freed before its successor is made
                slot[name] = self._copier.allocate(source, on_device(source))
            copy = slot[name]
            copy.outline, copy.division = source.outline, source.division
            self._copier.write(copy, source.tensors, stage, name in at_rest)
        return slot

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
                    self._copier.read(copy, share)
            for part, copy, tree, tensors in targets:
                if not copy.division.pieces:
                    self._copier.read(copy, tensors)
                if part.put is not None:
                    part.put(tree)
            self._state.spread_weights()

        see_through(write, collective=bool(divided or self._state.partitions))


def _in_units(size: int) -> str:
    unit = min(max(size.bit_length() - 1, 0) // 10, 3)
    return f"{size / 1024**unit:.1f} {('B', 'KiB', 'MiB', 'GiB')[unit]}"
