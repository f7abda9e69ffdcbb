"""After a non-finite step, finds where the bad value was born, and remembers it for a stop."""

import math
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autoguard.act.state import TrainingState
from autoguard.act.tree import size_of
from autoguard.config import GuardConfig
from autoguard.diagnose.audit import Audit, non_finite
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import WORDS
from autoguard.diagnose.hooks import tensors_in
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
        if fault is not None or bad_step:
            self._armed_for = ARMED_STEPS
            self.probe.arm()
        return fault

    def replay(self, closure: Callable[[], Any]) -> None:
        """Runs the step's batch again under the probe, on every rank, and puts the RNG back."""
        self.probe.arm()
        self.probe.clear()
        devices = {w.device.index for w in self._state.weights if w.is_cuda}
        with torch.random.fork_rng(sorted(devices)), torch.enable_grad():
            closure()

    def end_step(self) -> None:
        self.batches = []
        if self._armed_for:
            self._armed_for -= 1
            self._unclipped = None
            self.probe.clear() if self._armed_for else self.probe.disarm()

    def close(self) -> None:
        self._armed_for = 0
        self.probe.disarm()

    def usual_fault(self, step: int) -> Fault | None:
        recent = [fault for when, fault in self._faults if step - when <= MEMORY_STEPS]
        for cause, _ in Counter(fault.cause for fault in recent).most_common(1):
            return next(fault for fault in reversed(recent) if fault.cause == cause)
        return None

    def keep_batch(self) -> None:
        given = self.batches or list(self.probe.inputs)
        given = [batch for batch in given if _holds_nan(batch)][:1] or given
        size = sum(map(size_of, tensors_in(given)))
        if self._config.save_batch and 0 < size <= self._config.max_batch_mb * 2**20:
            self.offending_batch = _to_host(given[0] if len(given) == 1 else given)

    def _locate(self, reading: Reading, params: Sequence[Tensor]) -> Fault | None:
        loss = reading.own_loss
        if loss is not None and math.isfinite(loss):
            return self._backward_fault(params, loss_known=True)
        fault = self.probe.locate() if self.probe.saw_forward else None
        # NaN in a batch may be a missing value that the model masks, if a module then made its own.
        if (fault is None or fault.cause == "loss_function") and _holds_nan(self.batches):
            return Fault("bad_input")
        if fault is not None and fault.cause == "loss_function" and loss is None:
            return self._backward_fault(params, loss_known=False)
        return fault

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


def _grad(param: Tensor) -> list[Tensor]:
    return [] if param.grad is None else [param.grad]


def _holds_nan(batch: Any) -> bool:
    """Or plus infinity. Minus infinity is most often a mask."""
    floats = (gradients.values_of(t) for t in tensors_in(batch) if t.is_floating_point())
    return any(bool((t.isnan() | t.isposinf()).any()) for t in floats)


def _to_host(value: Any) -> Any:
    """Tensors and plain values only, so that the file opens under `weights_only=True`."""
    if isinstance(value, Tensor):
        return gradients.local(value).to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {str(key): _to_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_host(item) for item in value]
    return value if type(value) in (int, float, bool, str, type(None)) else repr(value)
