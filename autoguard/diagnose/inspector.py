"""The engine's one door to diagnosis: routine checks, the search after a bad step, and its memory.

On the slow path the engine calls the screens before its one read, `check` after it, `inspect` if
the step is bad, and `after_update` if it was applied. A step on the fast path only gets a `note`.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.diagnose import origin
from autoguard.diagnose.audit import Audit, non_finite
from autoguard.diagnose.batch import ModelInputs, bad_rows, bytes_in, copy_offender, named_tensors
from autoguard.diagnose.checks import Alert, Checks
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.exceptions import CHECKS, NEVER, numerical_fault
from autoguard.diagnose.origin import agree, agree_on
from autoguard.diagnose.probe import Probe, Trace
from autoguard.diagnose.ranges import tensors_in
from autoguard.measure import gradients
from autoguard.measure.meter import Reading
from autoguard.measure.ranks import Ranks
from autoguard.predict.observation import Observation

ARMED_STEPS = 12  # after each fault; covers a rollback and the updates that follow
# A rare fault is not back that soon. Until one is caught, the watch is this long, once each.
LONGER_WATCHES = (48, 192)
CALL_WATCH_STEPS = 2_000  # or the run's age; long enough for a bad sample's next epoch
REMEMBERED = 20  # faults; the most common of them is the diagnosis
MEMORY_STEPS = 200
NAMED_PARAMETERS = 8
KEPT_BATCHES = 64  # a whole epoch can pass without a step, as SWA's last does
SAVED_SKIPS = 3  # batches; enough to see what they share
LOGGED_DETAILS = {"operation", "line", "argument", "error", "value"}
LOGGED_DETAILS |= {"input", "rows", "row_count", "micro_batch"}


class Inspector:
    def __init__(self, state: TrainingState, config: GuardConfig) -> None:
        self.audit = Audit(state)
        self.batches: list[Any] = []  # this step's, where the framework gives them
        self.offending_batch: Any = None
        self._state = state
        self._config = config
        self._max_bytes = config.max_batch_mb * 2**20
        self._steps = 0

        self._checks = Checks(state, config.mode)
        self._loss_looks: dict[int, bool] = {}  # whether an optimizer's one look is under way
        self._loss_watches = iter((ARMED_STEPS, *LONGER_WATCHES))
        self.nan_loss: Fault | None = None  # what made a NaN loss that had finite gradients

        self._calls = ModelInputs(state.models, self._max_bytes)
        self.probe = Probe(state.models, self._calls.note)
        self._armed_for = self._calls_until = 0
        self._watches: Iterator[int] = iter((ARMED_STEPS, *LONGER_WATCHES))
        self._trace: Trace | None = None  # this step's, once it has been read
        self._raised: Fault | None = None
        self._unclipped: dict[int, Tensor] = {}  # norms, by the parameter's id
        self._faults: deque[tuple[int, Fault]] = deque(maxlen=REMEMBERED)
        self._unseen_at: int | None = None  # the last bad step whose birth went unwatched
        self._batch_age = self._saved_skips = 0

    @property
    def armed(self) -> bool:
        return self._armed_for > 0

    @property
    def has_news(self) -> bool:
        """This rank has found something. The next reading must say so, for `check` to share it."""
        return self._checks.has_news

    @property
    def is_watching(self) -> bool:
        """It needs to see every step. That is alike on all ranks."""
        return self.armed or self._checks.is_watching

    # Every step

    def before_clipping(self, params: Sequence[Tensor]) -> None:
        """Clipping by norm spreads one NaN to every gradient."""
        if self.armed:
            self.probe.stop_tracing()
            self._unclipped |= {id(p): gradients.total(gradients.norms(_grad(p))) for p in params}

    def pause(self) -> None:
        """What runs from here to the end of the step is the guard's own work."""
        if self.armed:
            self.probe.pause()

    def screen_buffers(self, only_moving: bool) -> Tensor | float:
        """NaN if a buffer is not finite, and otherwise zero. No host read."""
        return self._checks.buffers.screen(only_moving)

    def screen_idle(self, index: int, params: Sequence[Tensor]) -> Tensor | float:
        """For the reading's `idle`. No host read."""
        return self._checks.screen_idle(index, params)

    def note(self, seen: Observation) -> None:
        """What it finds is among the alerts of the next `check`."""
        self._checks.note(seen)

    def check(self, seen: Observation, reading: Reading, ranks: Ranks) -> list[Alert]:
        """Collective. The faults that no bad step would show.

        Call it before the buffers are saved, and before `inspect`.
        """
        loss, norm = reading.loss, reading.grad_norm
        self._checks.after_reading(seen, reading, ranks)
        if loss is not None and norm is not None and math.isfinite(norm):
            if math.isfinite(loss):
                self._look_at_falling_loss(seen.optimizer, ranks)
            elif self.nan_loss is None:
                self._look_at_harmless_loss(ranks)
        alerts, self._checks.alerts = self._checks.alerts, []
        return alerts

    def after_update(self, index: int, params: Sequence[Tensor], step: int) -> None:
        """What it finds is among the alerts of the next `check`."""
        self._checks.after_update(index, params, step)

    def end_step(self) -> None:
        self._steps += 1
        self.batches = []
        self._calls.clear()
        self._trace = self._raised = None
        self._batch_age += 1
        if self._batch_age > MEMORY_STEPS:
            self.offending_batch = None  # it has nothing to do with a later stop
        if self._steps == self._calls_until:
            self._calls.unwatch()
        if self._armed_for:
            self._armed_for -= 1
            self._unclipped = {}
            self.probe.clear() if self._armed_for else self.probe.disarm()

    def close(self) -> None:
        self._armed_for = 0
        self.probe.disarm()
        self._calls.unwatch()
        self._calls.clear()
        self._checks.close()

    # After a bad step

    def inspect(
        self, step: int, reading: Reading, params: Sequence[Tensor], ranks: Ranks, bad_step: bool
    ) -> Fault | None:
        """Collective. None when the stored state is sound and the birth was not seen."""
        self.pause()
        # The screen ran straight after the update, so nothing else can have done the damage.
        by_update = reading.state_suspect and reading.screened_update

        def find() -> Fault | None:
            own = self.audit.find("optimizer_update" if by_update else "stored_state")
            return own or ((self._raised or self._locate(reading, params)) if bad_step else None)

        fault = agree_on(find, ranks)
        if fault is not None:
            self._faults.append((step, fault))
            if fault.cause == "backward" and "operation" in fault.details:
                self._checks.report(fault)  # skips may keep the run alive, and hide the bug
        elif bad_step and not math.isfinite(reading.loss or 0.0):
            self._unseen_at = step
        if fault is not None or bad_step:
            self._watch(fault)
        return fault

    def inspect_error(self, error: BaseException) -> Fault | None:
        """The fault, if an exception from the forward pass is numerical. Not collective.

        For any other exception it returns None. A later `inspect` in this step finds the same.
        """
        self.probe.stop_tracing()
        if (raised := numerical_fault(error, self._state.models)) is None:
            # Whatever refused the weights did so rightly. A bug comes again after their rollback.
            is_check = isinstance(error, CHECKS) and not isinstance(error, NEVER)
            return self.audit.find("stored_state") if is_check else None
        fault = self.audit.find("stored_state")
        if fault is None and raised.details["held"] in ("NaN", "infinity"):
            trace = self._read_trace()
            self.probe.suspects = origin.suspects(trace.events) if trace else set()
            fault = self._blame_input(origin.before_error(trace) if trace else None)
        self._raised = fault.adding(**raised.details) if fault else raised
        return self._raised

    def replay(self, closure: Callable[[], Any]) -> None:
        """Runs the step's batch again under the probe, on every rank."""
        self._arm(1)
        self.probe.traces_backward = True
        for _ in range(2):  # the first run finds the module, so that the second can trace it
            self.probe.clear()
            self._calls.clear()
            try:
                loss = closure()
            finally:
                self.probe.pause()
            trace = self._trace = self.probe.take()
            if trace is None:
                continue
            self.probe.suspects = origin.suspects(trace.events)
            spoilt = origin.spoils_output(trace) or origin.in_backward(trace)
            if not spoilt and isinstance(loss, Tensor) and loss.isfinite().all():
                self._trace = None  # the fault needed other random numbers, or another micro-batch

    def evidence(self, fault: Fault | None) -> dict[str, Any]:
        """What a decision's record says of the step's fault: only what was measured."""
        if fault is None:
            return {}
        if not _is_located(fault):
            return {"parameters": fault.details["parameters"]}
        details = {key: value for key, value in fault.details.items() if key in LOGGED_DETAILS}
        if fault.cause == "ids_out_of_range":
            details.pop("rows", None)  # a table's size
        return {"origin": fault.cause, "module": fault.module, **details}

    def note_batch(self, batch: Any) -> None:
        """No earlier micro-batch stays on an accelerator. After trouble it moves to the host."""
        if batches := self.batches:
            limit, size = self._max_bytes, bytes_in(batches[-1])
            if not all(tensor.is_cpu for tensor in tensors_in(batches[-1])):
                suspect = self.armed or self._config.mode == "stop"
                batches[-1] = copy_offender(batches[-1:], limit) if suspect else None
            if len(batches) >= KEPT_BATCHES or size * len(batches) > limit:
                del batches[0]
        batches.append(batch)

    def keep_batch(self) -> None:
        """Copies the step's batch, which is blamed, for a stop and for `save_skipped_batch`."""
        if not (self.batches or self.armed):
            self._watch_calls()
        if not self._config.save_batch:
            return
        given = self.batches or self._calls.arguments
        if (batch := copy_offender(given, self._max_bytes)) is not None:
            self.offending_batch, self._batch_age = batch, 0

    def save_skipped_batch(
        self, save: Callable[[Any], str | None], rank: int | None, ranks: Ranks
    ) -> dict[str, str]:
        """Collective, after `keep_batch`. Has the first few written, and returns their evidence.

        Args:
            save: Writes a batch, and returns its path; None if it could not.
            rank: The one that had the bad batch, if that is known.
            ranks: All of them.
        """
        if self._saved_skips >= SAVED_SKIPS or not self._config.save_batch:
            return {}
        at_hand = self.offending_batch is not None and self._batch_age == 0
        mine = at_hand and ranks.rank == (rank or 0)
        tried, path = ranks.gather((mine, save(self.offending_batch) if mine else None))[rank or 0]
        self._saved_skips += tried
        return {"batch_path": path} if path else {}

    # At a stop, or before a remedy

    def known_bug(self, ranks: Ranks) -> Fault | None:
        """Collective. A fault that was reported and is still there, which no lower rate cures."""
        return agree(self._checks.standing_fault(), ranks)

    def usual_fault(self, step: int) -> Fault | None:
        """The newest fault of the most common cause; among those, one that names an operation."""
        recent = [fault for when, fault in reversed(self._faults) if step - when <= MEMORY_STEPS]
        recent = list(filter(_is_located, recent)) or recent
        for cause, _ in Counter(fault.cause for fault in recent).most_common(1):
            alike = (fault for fault in recent if fault.cause == cause)
            return max(alike, key=lambda fault: "operation" in fault.details)
        if self._unseen_at is not None and step - self._unseen_at <= ARMED_STEPS:
            return Fault("unknown", details={"unwatched": self._why_unwatched()})
        return None

    def _look_at_falling_loss(self, index: int, ranks: Ranks) -> None:
        """Once in a run, watches one step: torch's own losses have a floor if used rightly."""
        models = self._state.models
        if self._loss_looks.get(index):
            self._loss_looks[index] = False
            fault = agree_on(partial(self._in_trace, origin.floorless_loss), ranks)
            self.probe.suspects = set()
            if fault:
                self._checks.note_floorless(fault)
        elif self._checks.is_falling(index) and index not in self._loss_looks:
            # The run may be healthy, and then it must not be made to compile again.
            self._loss_looks[index] = not any(map(upstream.is_compiled, models))
            if self._loss_looks[index]:
                self.probe.suspects = origin.may_hold_loss(models)
                self._arm(len(self._state.optimizers) + 1)

    def _look_at_harmless_loss(self, ranks: Ranks) -> None:
        """With finite gradients the run goes on, so the search ends soon, found or not."""
        if not self.armed:
            if steps := next(self._loss_watches, 0):
                self._arm(steps)
            return

        def find(trace: Trace) -> Fault | None:
            own = self._blame_input(self._in_forward(trace))
            return own if own and ("operation" in own.details or own.cause == "bad_input") else None

        if fault := agree_on(partial(self._in_trace, find), ranks):
            self._checks.alerts.append(Alert(fault.adding(finite_gradients=True)))
            self.nan_loss, self._armed_for = fault, 1

    def _watch(self, fault: Fault | None) -> None:
        """Prepares to see more of the fault, if it comes back."""
        cause, located = fault and fault.cause, fault is not None and _is_located(fault)
        if located:
            self._watches, self._armed_for = iter(()), 0
        self.probe.traces_backward = cause == "backward"
        if located and cause != "bad_input":
            self._calls.unwatch()
        elif not self.batches:
            self._watch_calls()
        self._arm(next(self._watches, ARMED_STEPS))

    def _watch_calls(self) -> None:
        self._calls.watch()
        self._calls_until = self._steps + max(CALL_WATCH_STEPS, self._steps)

    def _arm(self, steps: int) -> None:
        """This step counts as one of them, and is not recorded any further."""
        self._armed_for = max(self._armed_for, steps)
        self.probe.arm()
        self.probe.pause()

    def _why_unwatched(self) -> str:
        if not self._state.models:
            return "no_model"
        return "stopped_at_once" if self._config.mode == "stop" else "no_hooks"

    def _in_trace(self, find: Callable[[Trace], Fault | None]) -> Fault | None:
        return find(trace) if (trace := self._read_trace()) else None

    def _read_trace(self) -> Trace | None:
        if self._trace is None and self.armed:
            self._trace = self.probe.take()
        return self._trace

    def _locate(self, reading: Reading, params: Sequence[Tensor]) -> Fault | None:
        loss, trace = reading.own_loss, self._read_trace()
        if loss is not None and math.isfinite(loss):
            if reading.loss is not None and not math.isfinite(reading.loss):
                return None  # another rank's loss is at fault, and its gradient has spread here
            if not (trace and origin.spoils_output(trace)):
                return self._in_backward(params, trace, loss_known=True)
            born = self._in_forward(trace)
            return (self._blame_input(born) or born).adding(finite_loss=True)
        fault = self._blame_input(self._in_forward(trace) if trace else None)
        if loss is None and fault and fault.cause == "loss_function" and not _in_module(fault):
            return self._in_backward(params, trace, loss_known=False)
        return fault

    def _in_forward(self, trace: Trace) -> Fault:
        self.probe.suspects = origin.suspects(trace.events)
        return origin.in_forward(trace)

    def _blame_input(self, fault: Fault | None) -> Fault | None:
        """NaN in a batch may be a missing value that is masked, if the code then made its own."""
        is_input = fault is not None and fault.cause == "bad_input"
        if fault and not is_input:
            own_making = fault.cause != "loss_function" and _in_module(fault)
            if own_making or "operation" in fault.details:
                return fault
        for minus_infinity in (False, True) if is_input else (False,):
            if rows := self._bad_rows(minus_infinity):
                return Fault("bad_input", fault.module if fault and is_input else None, rows)
        return fault

    def _bad_rows(self, minus_infinity: bool) -> dict[str, Any]:
        for index, batch in enumerate(self.batches):
            for name, tensor in named_tensors(batch, "batch"):
                if rows := bad_rows(name, tensor, minus_infinity):
                    return rows | ({"micro_batch": index} if len(self.batches) > 1 else {})
        found = (bad_rows(*pair, minus_infinity) for pair in self._calls.named_inputs())
        return next(filter(None, found), {})

    def _in_backward(
        self, params: Sequence[Tensor], trace: Trace | None, loss_known: bool
    ) -> Fault | None:
        grads = [self._unclipped.get(id(p), next(iter(_grad(p)), torch.zeros(()))) for p in params]
        names = self._state.names()
        # Backward runs last layer first, so the last of these is the nearest to the birth.
        bad = [names[id(params[index])] for index in reversed(non_finite(grads))]
        details = {
            "parameters": bad[:NAMED_PARAMETERS],
            "count": len(bad),
            "loss_known": loss_known,
            "watched": trace is not None,
            **(origin.in_backward(trace) if trace else {}),
            **self._bad_rows(minus_infinity=False),
        }
        return Fault("backward", bad[0].rpartition(".")[0] or bad[0], details) if bad else None


def _is_located(fault: Fault) -> bool:
    """Bad gradients under a finite loss may be born anywhere, unless the modules were watched."""
    return fault.details.get("watched", True)


def _in_module(fault: Fault) -> bool:
    return bool(fault.module or fault.details.get("type"))


def _grad(param: Tensor) -> list[Tensor]:
    return [] if param.grad is None else [param.grad]
