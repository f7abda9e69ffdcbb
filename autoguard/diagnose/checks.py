"""Checks for faults that leave the loss and the gradients finite.

They run in healthy training too, so each costs next to nothing until it has a reason to look.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act.buffers import Buffers
from autoguard.act.state import TrainingState
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import warning
from autoguard.diagnose.origin import agree_on
from autoguard.diagnose.pace import PaceCheck
from autoguard.diagnose.runaway import LossFall
from autoguard.diagnose.settings import lacks_moments
from autoguard.diagnose.stillness import IdleCheck, RoundingCheck
from autoguard.measure import gradients
from autoguard.measure.meter import Reading
from autoguard.measure.ranks import Ranks
from autoguard.measure.shards import is_dense_float, is_sharded, local
from autoguard.predict.observation import Observation

Remedy = Literal["none", "restore_buffers", "stop"]
BUFFER_REMEDIES: dict[str, Remedy] = {"protect": "restore_buffers", "stop": "stop"}  # by mode

FLOATS = {torch.float32, torch.float64, *gradients.HALVES}

HUGE = 1e12  # no choice of units needs more; stiffness in pascals is 2e11
OUTLYING = 1e8  # times the tensor's median size, or times 1 if that is larger
ABSURD_LOSS = 1e8  # in the first step, it shows that a huge parameter does harm
HUGE_BLAMED_FOR = 200  # steps; a run that has lasted longer was not ruined by it

LOOK_STEPS = 4  # updates for which a gradient is followed through backward
PILED_STEPS = 2  # of those; a loop that clears at every other step has the fault too
LOOK_AGAIN = 200  # steps, at least, between two looks


class Alert(NamedTuple):
    """A fault that a check has found, and what the engine should do besides logging it."""

    fault: Fault
    remedy: Remedy = "none"

    @property
    def message(self) -> str:
        done = "Put back the last finite buffers. " if self.remedy == "restore_buffers" else ""
        return done + warning(self.fault)

    @property
    def evidence(self) -> dict[str, Any]:
        return self.fault.details | ({"module": self.fault.module} if self.fault.module else {})


class Checks:
    """All the checks of one run. Optimizers are known by their index.

    Attributes:
        alerts: Those not yet taken, alike on all ranks. A lasting fault is reported once.
        news: What this rank has found, and the others may not have.
    """

    def __init__(self, state: TrainingState, mode: str) -> None:
        self.alerts: list[Alert] = []
        self.news: list[Fault] = []
        self._state = state
        self._mode = mode
        self._steps = 0
        self.buffers = BufferCheck(state.buffers)
        self._clearing: dict[int, ClearingCheck] = defaultdict(partial(ClearingCheck, state))
        self._rounding: dict[int, RoundingCheck] = defaultdict(RoundingCheck)
        self._idle: dict[int, IdleCheck] = defaultdict(partial(IdleCheck, state))
        self._pace = PaceCheck()
        self._falls: dict[int, LossFall] = defaultdict(LossFall)
        self._is_looking = False  # at how the gradients are cleared, which takes every step
        self._huge: Fault | None = None
        self._floorless: Fault | None = None
        self._reported: set[str] = set()

    @property
    def has_news(self) -> bool:
        return bool(self.news) or self._is_looking

    @property
    def is_watching(self) -> bool:
        return any(check.is_watching for check in self._idle.values())

    def note(self, seen: Observation) -> None:
        """The checks that need only the numbers of each step."""
        self._steps += 1
        for found in self._pace.note(seen, self._state.places() if seen.relative_updates else ()):
            self.report(found)
        if seen.loss is not None and seen.is_finite:
            self._falls[seen.optimizer].note(seen.loss, seen.grad_norm or 0.0)
            self.report(self._falls[seen.optimizer].fault)

    def screen_idle(self, index: int, params: Sequence[Tensor]) -> Tensor | float:
        return self._idle[index].screen(params)

    def after_reading(self, seen: Observation, reading: Reading, ranks: Ranks) -> None:
        """Collective."""
        index, loss, norm = seen.optimizer, reading.loss, reading.grad_norm or 0.0
        if not self._steps and lacks_moments(self._state, ranks):
            self._pace.first_losses = []
        self.note(seen)
        if reading.has_news:
            news, self.news = ranks.gather(self.news), []
            for found in chain.from_iterable(news):
                self.report(found)
        if self._steps == 1 and (fault := agree_on(partial(huge_parameter, self._state), ranks)):
            harmful = not abs(loss or 0.0) < ABSURD_LOSS
            harmful |= reading.scale is None and not math.isfinite(norm)
            self._huge = fault
            self.alerts.append(Alert(fault, "stop" if harmful else "none"))
        if fault := self._idle[index].find(reading.idle > 0, ranks):
            self.alerts.append(Alert(fault))
        if not math.isfinite(norm):
            return  # the step is skipped, which puts the buffers back
        find_spoilt = partial(self.buffers.find, self._mode == "protect")
        if reading.state_suspect and (fault := agree_on(find_spoilt, ranks)):
            self.alerts.append(Alert(fault, BUFFER_REMEDIES.get(self._mode, "none")))

    def after_update(self, index: int, params: Sequence[Tensor], step: int) -> None:
        self._clearing[index].after_update(params, step)
        self._is_looking = any(check.is_looking() for check in self._clearing.values())
        rounding = self._rounding[index].after_update(self._state.optimizers[index], params, step)
        found = filter(None, (self._clearing[index].fault, rounding))
        self.news += [fault for fault in found if fault.cause not in self._reported]

    def is_falling(self, index: int) -> bool:
        return self._falls[index].is_suspect

    def note_floorless(self, fault: Fault) -> None:
        self._floorless = fault
        self.report(fault)

    def standing_fault(self) -> Fault | None:
        faults = [self._huge if self._steps <= HUGE_BLAMED_FOR else None, self._floorless]
        faults += [check.fault for check in self._clearing.values()]
        faults += [fall.fault for fall in self._falls.values()]
        return next(filter(None, faults), None)

    def close(self) -> None:
        for check in self._clearing.values():
            check.close()

    def report(self, fault: Fault | None) -> None:
        if fault is not None and fault.cause not in self._reported:
            self._reported.add(fault.cause)
            self.alerts.append(Alert(fault))


def huge_parameter(state: TrainingState) -> Fault | None:
    """A trained parameter that looks like uninitialised memory. For start-up: it reads values."""
    weights = [w for w in state.weights if is_dense_float(w) and local(w).numel()]
    sizes = gradients.stack(_largest([local(w) for w in weights])).tolist() if weights else []
    for weight, size in zip(weights, sizes, strict=True):
        if not OUTLYING < size < math.inf:
            continue
        values = local(weight).flatten().double()
        large = values[values.abs() > OUTLYING]
        # One very negative number, in some places only, forbids something: a CRF's transitions.
        mask = 1 < len(large) < len(values) and large.min() == large.max() < 0
        if not mask and size > min(HUGE, OUTLYING * float(values.abs().median())):
            return Fault("initial_state", state.names()[id(weight)], {"largest": size})
    return None


class BufferCheck:
    """Finds a buffer that a forward pass has spoilt, while its last good copy is still held."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._exempt: set[int] = set()  # non-finite on purpose, or beyond repair
        self._counts: Counter[str] = Counter()

    def screen(self, only_moving: bool) -> Tensor | float:
        """Zero, or NaN if `find` has something to look at. No host read."""
        if not self._buffers.copies:
            return 0.0
        vectors: dict[Any, list[Tensor]] = defaultdict(list)
        others: dict[Any, list[Tensor]] = defaultdict(list)
        for _, buffer in self._watched(only_moving):
            (vectors if buffer.ndim == 1 else others)[buffer.device, buffer.dtype].append(buffer)
        for kind, group in vectors.items():
            others[kind].append(torch.cat(group))  # a CPU would take their norms one by one
        sizes = [size for group in others.values() for size in _largest(group)]
        return gradients.stack(sizes).mul_(0).sum() if sizes else 0.0

    def find(self, will_restore: bool) -> Fault | None:
        """The first spoilt buffer. Masks and placeholders are left out of later screens."""
        spoilt = []
        for index, buffer in self._watched(only_moving=False):
            if buffer.isfinite().all():
                continue
            name, copy = self._buffers.name(index), self._buffers.copies[index]
            # Minus infinity is a mask, and a lone plus infinity is a minimum that was reset.
            bad = buffer.isnan() | (buffer.isposinf() if buffer.numel() > 1 else False)
            fresh = bool(copy.isfinite().all() and bad.any())
            spoilt += [name] if fresh else []
            if not (fresh and will_restore):
                self._exempt.add(index)
        if not spoilt:
            return None
        self._counts[spoilt[0]] += 1
        details = {"buffers": spoilt[:8], "count": self._counts[spoilt[0]]}
        return Fault("non_finite_buffer", spoilt[0], details)

    def _watched(self, only_moving: bool) -> Iterator[tuple[int, Tensor]]:
        copies, slots = self._buffers.copies, self._buffers.slots
        for index in self._buffers.indices(only_moving):
            buffer = slots[index].tensor
            if index in self._exempt or index not in copies or type(buffer) is not Tensor:
                continue
            if buffer.dtype in FLOATS and buffer.numel():
                yield index, buffer


class ClearingCheck:
    """Finds gradients that are carried from one update into the next.

    A gradient that is made anew has the same version at each update, so that costs one comparison.
    One that is reused, zeroed or not, is followed through a few backward passes now and then.

    Attributes:
        fault: Set while the gradients are seen to pile up.
    """

    def __init__(self, state: TrainingState) -> None:
        self.fault: Fault | None = None
        self._state = state
        self._updates = self._next_look = self._look_began = self._fresh_steps = self._piled = 0
        self._step = 0
        self._version = math.inf
        self._param: Tensor | None = None
        self._hook: tuple[Any, Any] | None = None  # the node, which must stay alive, and its handle
        self._left_over: list[Tensor | None] = []  # for each backward pass: is anything there?

    def is_looking(self) -> bool:
        return self._hook is not None

    def after_update(self, params: Sequence[Tensor], step: int) -> None:
        self._updates, self._step = self._updates + 1, step
        param = self._param
        if param is None or param.grad is None:
            self.close()
            trained = (p for p in params if p.grad is not None and p.requires_grad)
            self._param, self._version = next(trained, None), math.inf
            return
        before, self._version = self._version, upstream.version(param.grad)
        self._fresh_steps = 0 if self._version > before else self._fresh_steps + 1
        if self._fresh_steps > LOOK_STEPS:
            self.fault = None
        if self._hook is not None:
            self._judge(param)
        elif not self._fresh_steps and step >= self._next_look:
            self._look(param)

    def close(self) -> None:
        if self._hook is not None:
            self._hook[1].remove()
        self._hook = None
        self._left_over.clear()

    def _look(self, param: Tensor) -> None:
        self._next_look = self._step + max(LOOK_AGAIN, self._step)
        if is_sharded([param]) or not is_dense_float(param):
            return
        # Unlike a hook on the parameter, this one does not run under `torch.autograd.grad`.
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(param).node
        self._hook = node, node.register_prehook(self._before_accumulating)
        self._look_began, self._piled = self._updates, 0

    def _before_accumulating(self, _: Any) -> None:
        grad = None if self._param is None else self._param.grad
        if grad is None or (not self._left_over and upstream.version(grad) != self._version):
            self._left_over.append(None)
        elif not self._left_over or self._left_over[-1] is not None:
            self._left_over.append(gradients.values_of(grad).any())  # `.data` has no version

    def _judge(self, param: Tensor) -> None:
        flags = [flag for flag in self._left_over if flag is not None]
        if flags and len(flags) == len(self._left_over):
            self._piled += bool(torch.stack(flags).all())
        self._left_over.clear()
        if self._piled >= PILED_STEPS:
            self.fault = Fault("uncleared_gradients", self._state.names()[id(param)])
            self.close()
        elif self._updates - self._look_began >= LOOK_STEPS:
            self.fault = None
            self.close()


def _largest(tensors: list[Tensor]) -> list[Tensor]:
    """Unlike a 2-norm, this is finite for any finite values."""
    with torch.no_grad():
        return gradients.norm_of_each(tensors, math.inf)
