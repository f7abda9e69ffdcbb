"""Tells the user's edits of the model from the writes that are part of its training."""

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.act.interrupts import see_through
from autoguard.act.state import TrainingState
from autoguard.measure.fingerprint import Fingerprint, Sample, has_values

OFTEN, LATELY = 8, 24  # writes, within so many updates, that make them a routine
LARGER = 2.0  # a factor by which such a write may exceed the update, or the usual write
PERIODIC = 3  # writes that show frozen weights to follow the trained ones, however far apart

Slot = tuple[dict[str, Tensor | None], str]  # where a buffer or a frozen parameter is looked up


class Edits:
    """Call `look`, `is_routine` and `find` before an update, and `updated` after it.

    Attributes:
        pending: The tensors of an edit that no snapshot holds yet.
        is_small: That edit moved the weights less than the update before it did.
        touched: Anything has written to the trained weights since the last update.
    """

    def __init__(self, state: TrainingState) -> None:
        self.pending: list[Tensor] = []
        self.is_small = self.touched = False
        self._state = state
        self._updates = 0
        self._writes: deque[tuple[int, float]] = deque(maxlen=OFTEN)  # when, and how large
        self._is_routine, self._last_routine = False, 0.0
        self._changes: dict[tuple[int, str], list[int]] = defaultdict(list)
        self._moving: set[tuple[int, str]] = set()
        # Not `scan`: a copy of the guard is made before the model that holds it is whole.
        self._weights: list[Tensor] = []
        self._slots: list[Slot] = []
        self._trained = self._still = Fingerprint(list)
        self._modules: list[nn.Module] = []
        self._tables: list[dict[str, Tensor | None]] = []
        self._masks: list[tuple[Slot, Tensor | None]] = []
        self._buffer_count = 0

    def scan(self) -> None:
        """Takes in what trains by now, and what should stand still: frozen weights and buffers."""
        owned = self._state.optimized()
        earlier = set(self._weights)  # a GAN freezes each network in its turn
        known = {id(p): p for p in owned if (p.requires_grad or p in earlier) and has_values(p)}
        self._weights = list(known.values())
        self._trained = Fingerprint(self._weights.copy)
        modules = (module for model in self._state.models for module in model.modules())
        self._modules = [m for m in modules if not isinstance(m, torch.jit.ScriptModule)]
        self._tables = [upstream.own_buffers(module) for module in self._modules]
        self._buffer_count, self._masks = sum(map(len, self._tables)), self._find_masks()
        derived = bool(self._state.partitions)  # then the model's own are made anew at each step
        tables = [*self._tables, *map(upstream.own_parameters, [] if derived else self._modules)]
        found = {id(t): (table, key) for table in tables for key, t in table.items() if _is_set(t)}
        for module, table in zip(self._modules, self._tables, strict=True):
            if getattr(module, "track_running_stats", False) and module.training:
                self._moving.update((id(table), key) for key in table)
        self._watch([slot for key, slot in found.items() if key not in known])

    def look(self) -> list[Tensor | float]:
        """The sizes of the writes, of the update before, and of other changes. No host read."""
        self._trained.take()
        if self._slots:
            self._still.take()
        written = self._trained.distance()
        may_matter = isinstance(written, Tensor) or written
        return [
            written,
            self._trained.distance(back=1) if may_matter else 0.0,
            self._still.distance(),
        ]

    def find(self, sizes: Sequence[float], routine: bool) -> list[Tensor]:
        """What the user has edited on this rank."""
        written, updated, others = sizes
        found = self._frozen_and_buffers() if others else []
        if written and not routine:
            found += [self._weights[i] for i in self._trained.written(beyond_undoing=True)]
        if found:
            self.is_small = written < updated
        self.pending = list({id(tensor): tensor for tensor in self.pending + found}.values())
        return found

    def updated(self, same_step: bool = False) -> None:
        self._updates, self.touched = self._updates + (not same_step), False
        see_through(partial(self._trained.take, replace_last=same_step), collective=False)

    @property
    def sampled(self) -> tuple[list[Tensor], Sample]:
        """The trained weights, and the last sample of them."""
        return self._weights, self._trained.last

    def has_begun_update(self) -> bool:
        """Inside the optimizer's step."""
        return self._trained.differs()

    def checksum(self) -> float:
        """Of the trained weights as the last step, or a routine write after it, has left them."""
        return self._trained.checksum(fresh=self._is_routine)

    def restart(self) -> None:
        """The guard itself has written to the model."""
        for fingerprint in (self._trained, self._still):
            see_through(fingerprint.restart, collective=False)

    def pruned(self) -> bool:
        """`torch.nn.utils.prune` leaves the weights alone, and registers a new mask each time."""
        if (count := sum(map(len, self._tables))) != self._buffer_count:
            if len(self._find_masks()) > len(self._masks):
                return True
            self._buffer_count = count
        return any(table.get(key, mask) is not mask for (table, key), mask in self._masks)

    def is_routine(self, sizes: Sequence[float]) -> bool:
        """Small writes at most steps are training: a projection, a decay by hand, added noise.

        `sizes` are those of `look`, over all ranks.
        """
        size, update, _ = sizes
        if not size:
            return False
        self.touched = True
        self._writes.append((self._updates, size))
        writes, turns = self._writes, self._updates // len(self._state.optimizers)
        self._is_routine |= len(writes) == OFTEN and self._updates - writes[0][0] < LATELY
        from_the_start = 0 < turns <= len({when for when, _ in writes})
        usual = median([earlier for _, earlier in writes][:-1] or [0.0])
        small = size <= LARGER * max(update, usual, self._last_routine)
        if routine := small and (self._is_routine or from_the_start):
            self._last_routine = size
        return routine

    def _frozen_and_buffers(self) -> list[Tensor]:
        """Those that keep changing, as an EMA teacher and running statistics do, are training."""
        found, frozen = [], []
        self._state.drop_derived_weights()  # so that the tables hold FSDP's shards
        for table, key in (self._slots[index] for index in self._still.written()):
            tensor, times = _look_up((table, key)), self._changes[id(table), key]
            times.append(self._updates)
            is_weight = isinstance(tensor, nn.Parameter)
            frozen += [tensor] if is_weight else []
            since = times[-2] + LATELY if times[1:] else len(self._state.optimizers)
            if self._updates <= since or (is_weight and len(times) >= PERIODIC):
                self._moving.add((id(table), key))
            else:
                found.append(tensor)
        self._state.follow(frozen)
        self._watch(self._slots)
        return found

    def _watch(self, slots: list[Slot]) -> None:
        self._slots = still = [(t, key) for t, key in slots if (id(t), key) not in self._moving]
        self._still = Fingerprint(lambda: list(map(_look_up, still)))

    def _find_masks(self) -> list[tuple[Slot, Tensor | None]]:
        return [
            ((table, name), mask)
            for module, table in zip(self._modules, self._tables, strict=True)
            for name, mask in table.items()
            if name.endswith("_mask") and hasattr(module, name.removesuffix("_mask") + "_orig")
        ]


_NOTHING = torch.zeros(0)


def _look_up(slot: Slot) -> Tensor:
    tensor = slot[0].get(slot[1])
    return _NOTHING if tensor is None else tensor


def _is_set(tensor: Tensor | None) -> bool:
    return tensor is not None and has_values(tensor)
