"""After a non-finite step, finds where the bad value was born, and remembers it for a stop."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.diagnose.audit import Audit, non_finite
from autoguard.diagnose.batch import copy_offender, holds_nan
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import WORDS
from autoguard.diagnose.locate import locate, suspects
from autoguard.diagnose.probe import Probe
from autoguard.measure import gradients
from autoguard.measure.meter import Reading
from autoguard.measure.ranks import Ranks

ARMED_STEPS = 12  # after each fault; covers a rollback, its hold and the updates that follow
REMEMBERED = 20  # faults; the most common of them is the diagnosis
MEMORY_STEPS = 200
NAMED_PARAMETERS = 8
# Under DDP one rank's bad input is every other rank's bad gradient, so the earliest stage wins.
STAGES = list(WORDS)


class Inspector:
    def __init__(self, state: TrainingState, config: GuardConfig) -> None:
        self.audit = Audit(state)
        self.probe = Probe(state.models)
        self.batches: list[Any] = []  # this step's, where the framework gives them
        self.offending_batch: Any = None
        self._state = state
        self._config = config
        self._armed_for = 0
        self._batch_age = 0
        self._unseen_at: int | None = None  # the last bad step whose birth went unwatched
        self._faults: deque[tuple[int, Fault]] = deque(maxlen=REMEMBERED)
        self._unclipped: list[Tensor] | None = None

    @property
    def armed(self) -> bool:
        return self._armed_for > 0

    def before_clipping(self, params: Sequence[Tensor]) -> None:
        """Clipping by norm spreads one NaN to every gradient."""
        if self.armed:
            self._unclipped = [gradients.total(gradients.norms(_grad(p))) for p in params]

    def inspect(
        self, step: int, reading: Reading, params: Sequence[Tensor], ranks: Ranks, bad_step: bool
    ) -> Fault | None:
        """Collective. None when the stored state is sound and the birth was not seen."""
        # The screen ran straight after the update, so nothing else can have done the damage.
        by_update = reading.state_suspect and reading.screened_update
        own = self.audit.find("optimizer_update" if by_update else "stored_state")
        if own is None and bad_step:
            own = self._locate(reading, params)
        fault = agree(own, ranks)
        if fault is not None:
            self._faults.append((step, fault))
        elif bad_step and not math.isfinite(reading.loss or 0.0):
            self._unseen_at = step
        if fault is not None or bad_step:
            self._armed_for = ARMED_STEPS
            self.probe.arm()
        return fault

    def replay(self, closure: Callable[[], Any]) -> None:
        """Runs the step's batch again under the probe, on every rank, and puts the RNG back."""
        self.probe.arm()
        self._run_again(closure)
        self._forward_fault()  # finds the module, so that the second run can trace it
        self._run_again(closure)

    def end_step(self) -> None:
        self.batches = []
        self._batch_age += 1
        if self._batch_age > MEMORY_STEPS:
            self.offending_batch = None  # it has nothing to do with a later stop
        if self._armed_for:
            self._armed_for -= 1
            self._unclipped = None
            self.probe.clear() if self._armed_for else self.probe.disarm()

    def close(self) -> None:
        self._armed_for = 0
        self.probe.disarm()

    def usual_fault(self, step: int) -> Fault | None:
        """The newest fault of the most common cause; among those, one that names an operation."""
        recent = [fault for when, fault in reversed(self._faults) if step - when <= MEMORY_STEPS]
        for cause, _ in Counter(fault.cause for fault in recent).most_common(1):
            alike = (fault for fault in recent if fault.cause == cause)
            return max(alike, key=lambda fault: "operation" in fault.details)
        if self._unseen_at is not None and step - self._unseen_at <= ARMED_STEPS:
            return Fault("unknown", details={"unwatched": self._why_unwatched()})
        return None

    def keep_batch(self) -> None:
        if not self._config.save_batch:
            return
        given = self.batches or list(self.probe.inputs)
        if (batch := copy_offender(given, self._config.max_batch_mb * 2**20)) is not None:
            self.offending_batch, self._batch_age = batch, 0

    def _why_unwatched(self) -> str:
        if not self._state.models:
            return "no_model"
        return "stopped_at_once" if self._config.mode == "stop" else "no_hooks"

    def _run_again(self, closure: Callable[[], Any]) -> None:
        self.probe.clear()
        devices = {w.device.index for w in self._state.weights if w.is_cuda}
        with torch.random.fork_rng(sorted(devices)), torch.enable_grad():
            loss = closure()
        if isinstance(loss, Tensor) and loss.isfinite().all():
            self.probe.clear()  # the fault needed other random numbers, or another micro-batch

    def _locate(self, reading: Reading, params: Sequence[Tensor]) -> Fault | None:
        loss = reading.own_loss
        if loss is not None and math.isfinite(loss):
            if reading.loss is not None and not math.isfinite(reading.loss):
                return None  # another rank's loss is at fault, and its gradient has spread here
            return self._backward_fault(params, loss_known=True)
        fault = self._forward_fault()
        # NaN in a batch may be a missing value that the model masks, if a module then made its own.
        if not (fault and _blames_module(fault)) and holds_nan(self.batches):
            return Fault("bad_input")
        if (
            loss is None
            and fault
            and fault.cause == "loss_function"
            and "type" not in fault.details
        ):
            return self._backward_fault(params, loss_known=False)
        return fault

    def _forward_fault(self) -> Fault | None:
        if not (events := self.probe.take_events()):
            return None
        self.probe.suspects = suspects(events)
        return locate(events)

    def _backward_fault(self, params: Sequence[Tensor], loss_known: bool) -> Fault | None:
        grads = self._unclipped or [next(iter(_grad(p)), torch.zeros(())) for p in params]
        names = self._state.names()
        # Backward runs last layer first, so the last of these is the nearest to the birth.
        bad = [names[id(params[index])] for index in reversed(non_finite(grads))]
        details = {
            "parameters": bad[:NAMED_PARAMETERS],
            "count": len(bad),
            "loss_known": loss_known,
        }
        return Fault("backward", bad[0].rpartition(".")[0] or bad[0], details) if bad else None


def agree(own: Fault | None, ranks: Ranks) -> Fault | None:
    """Collective. The same fault on every rank, with the rank's number if not all have it."""
    found = {rank: fault for rank, fault in enumerate(ranks.gather(own)) if fault is not None}
    if not found:
        return None
    rank = min(found, key=lambda r: STAGES.index(found[r].cause))
    fault = found[rank]
    if sum(other.cause == fault.cause for other in found.values()) == ranks.size:
        return fault
    return replace(fault, details={**fault.details, "rank": rank})


def _blames_module(fault: Fault) -> bool:
    return fault.cause != "loss_function" and bool(fault.module or fault.details.get("type"))


def _grad(param: Tensor) -> list[Tensor]:
    return [] if param.grad is None else [param.grad]
