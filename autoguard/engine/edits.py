"""Notices what writes to the model between two updates."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.act.buffers import Slot
from autoguard.act.state import TrainingState
from autoguard.measure import sample
from autoguard.measure.meter import Scalar
from autoguard.measure.sample import Sampler

UNSEEN_WRITE = 3.0  # updates: the size given to a write that only a version counter shows
SUDDEN = 3.0  # times the update before it; neighbouring updates differ by less
OFTEN, LATELY = 3, 32  # changes, within so many steps, of a buffer that changes with the training


class TrainedWeights:
    """Keeps a sample of the trained weights as the last update left them.

    A version counter misses a write through `.data`, and a sample misses one to a few rows. So both
    are used. Call `look` before an update, and `updated` after it.

    Attributes:
        edited: The tensors of a write whose effect on the loss is not known yet.
        is_small_edit: That write moved the weights less than the update before it did.
        touched: Something has written to them since the last update.
    """

    def __init__(self, state: TrainingState) -> None:
        self.tensors: list[Tensor] = []
        self.edited: list[Tensor] = []
        self.is_small_edit = self.touched = False
        self._state = state
        self._sampler = Sampler(sample.few_values)
        self._expected = self._now = nothing = self._sampler.take([])
        self._last_update = self._update_before = nothing, nothing  # the samples around each
        self._versions: list[int] = []
        self._counted: set[int] = set()

    def scan(self) -> None:
        earlier = set(self.tensors)  # a GAN freezes each network in its turn
        trained = (p for p in self._state.optimized() if p.requires_grad or p in earlier)
        self.tensors = list({id(p): p for p in trained if sample.has_values(p)}.values())
        self.restart()

    def restart(self) -> None:
        """The weights as they are now hold no write of the user's that is still to be noticed."""
        self._expected = self._now = self._sampler.take(self.tensors)
        self._versions = list(map(upstream.version, self.tensors))

    def replaced(self) -> None:
        """By the guard itself. The last update may have been a wild one, so it is no measure."""
        self.restart()
        self._last_update = self._update_before = self._now, self._now

    def look(self) -> list[Scalar]:
        """The size of any write since the last update, and that of the update. No host read."""
        self._now = self._sampler.take(self.tensors)
        written = sample.distance(self._expected, self._now)
        versions = list(map(upstream.version, self.tensors))
        self._counted = set() if versions == self._versions else self._written_in_part(versions)
        if isinstance(written, float) and not (written or self._counted):
            return [0.0, 0.0]
        update = sample.distance(*self._last_update)
        unseen = UNSEEN_WRITE * update + 1 / sample.FOR_NON_FINITE
        return [written + unseen if self._counted else written, update]

    def take_in(self, sizes: Sequence[float], routine: float) -> bool:
        """After `look`. Whether this rank has a write of more than `routine` updates' size."""
        size, found = in_updates(sizes), set()
        if size > routine:
            found = self._counted | sample.changed(self._expected, self._now, self._last_update[0])
        if found:
            self.edited = list({*self.edited, *(self.tensors[index] for index in found)})
            self.is_small_edit = size < 1
        if size:
            self.touched = True
            self.restart()
        return bool(found)

    def updated(self, same_step: bool = False) -> None:
        before = self._last_update[0] if same_step else self._now
        self.restart()
        self._update_before, self._last_update = self._last_update, (before, self._now)
        self.touched = False

    def has_begun_update(self) -> bool:
        """Inside the optimizer's step."""
        return bool(sample.distance(self._now, self._sampler.take(self.tensors)))

    def was_sudden(self) -> bool:
        """Whether the last update was far larger than the one before it."""
        last, before = sample.distance(*self._last_update), sample.distance(*self._update_before)
        return bool(last > SUDDEN * before > 0)

    @property
    def is_on_host(self) -> bool:
        return self._expected.values.is_cpu

    def look_finite(self) -> bool:
        """Whether the sample from after the last update is. On a device, this waits for it."""
        zeros = self._expected.values - self._expected.values
        return zeros.equal(zeros)  # NaN is not equal to itself

    def checksum(self) -> float:
        """Checkpoints hold it, so it must stay the same from one release to the next."""
        return math.fsum(Sampler(sample.spread_values).take(self.tensors).finite.tolist())

    def _written_in_part(self, versions: list[int]) -> set[int]:
        """Only if few counters have moved: a swap of the weights and its return move them all."""
        moved = [i for i, version in enumerate(versions) if version != self._versions[i]]
        large = {i for i in moved if self.tensors[i].numel() > sample.FEW}
        return large if 2 * len(moved) < len(versions) else set()


def in_updates(sizes: Sequence[float]) -> float:
    """The size of a write, from what `TrainedWeights.look` gave."""
    written, update = sizes
    return written and (written / update if update else math.inf)


class UntrainedTensors:
    """Finds the buffers and frozen weights that change with the training, so that they roll back.

    Running statistics and an EMA teacher do. A mask, a counter of epochs or a backbone that is
    loaded once is the user's, and no rollback changes it.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._sampler = Sampler(sample.few_values)
        self._slots: list[Slot] = []  # of those that are not known to change with the training
        self._before = self._now = self._sampler.take([])
        self._marks_before: list[tuple[int, int] | None] = []
        self._marks = self._marks_before
        self._changes: dict[Slot, deque[int]] = defaultdict(lambda: deque(maxlen=OFTEN))
        self._settled: set[Slot] = set()

    def scan(self) -> None:
        state = self._state
        modules = (module for model in state.models for module in model.modules())
        eager = [m for m in modules if not isinstance(m, torch.jit.ScriptModule)]
        # Under ZeRO the model's own parameters are made anew at each step.
        tables = map(upstream.own_parameters, [] if state.partitions else eager)
        covered = {id(weight) for weight in state.weights}
        weights = (Slot(table, key) for table in tables for key in table)
        frozen = {id(t): s for s in weights if (t := s.tensor) is not None and not t.requires_grad}
        self._settled |= state.buffers.running_statistics()
        state.buffers.moving |= self._settled
        self._watch([*state.buffers.slots, *(frozen[key] for key in frozen if key not in covered)])

    def look(self, age: int) -> Scalar:
        """Above zero if `take_in` has something to look at. No host read.

        `age` counts the steps since the start, or the resume.
        """
        if not self._slots:
            return 0.0
        self._take()
        counted = age < OFTEN or self._marks != self._marks_before
        return 1.0 if counted else sample.distance(self._before, self._now)

    def take_in(self, age: int) -> bool:
        """After `look`. Returns whether the snapshots have new weights to cover."""
        state = self._state
        teachers: list[Tensor] = []
        state.drop_derived_weights()  # so that the tables hold FSDP's shards
        changed = sample.changed(self._before, self._now)
        changed |= {i for i, mark in enumerate(self._marks) if mark != self._marks_before[i]}
        for slot in (self._slots[index] for index in sorted(changed)):
            (steps := self._changes[slot]).append(age)
            if isinstance(slot.tensor, nn.Parameter):
                if 0 < age < OFTEN or 0 < steps[0] < age or len(steps) == OFTEN:
                    teachers.append(slot.tensor)
                    self._settled.add(slot)
            elif len(steps) == OFTEN and 0 <= age - steps[0] <= LATELY:
                self._settled.add(slot)
        # In the first steps, a buffer that has changed at each of them is taken to go on so.
        always = {slot for slot, steps in self._changes.items() if len(steps) > age}
        state.buffers.moving = self._settled | always
        state.follow(teachers)
        self._watch(self._slots)
        return bool(teachers)

    def restart(self) -> None:
        """The tensors as they are now hold no change that is still to be noticed."""
        self._take()
        self._before, self._marks_before = self._now, self._marks

    def _watch(self, slots: list[Slot]) -> None:
        self._slots = [slot for slot in slots if slot not in self._settled and slot.has_values]
        self.restart()

    def _take(self) -> None:
        tensors = [_NOTHING if slot.tensor is None else slot.tensor for slot in self._slots]
        self._now, self._marks = self._sampler.take(tensors), list(map(_mark, tensors))


_NOTHING = torch.zeros(0)


def _mark(tensor: Tensor) -> tuple[int, int] | None:
    """For a large buffer, such as a queue, of which a step changes too little for a sample."""
    if isinstance(tensor, nn.Parameter) or tensor.numel() <= sample.FEW or tensor.is_inference():
        return None
    return id(tensor), upstream.version(tensor)
