"""From a step's tensors to the policy's observation, and back to the evidence for its decisions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from autoguard.act import scale as loss_scale
from autoguard.act.comparison import Recompute, describe_error
from autoguard.act.rates import scheduled_rates
from autoguard.act.scale import ScaleKeeper, Scaling
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.diagnose.batch import copy_offender, named_tensors
from autoguard.diagnose.checks import Alert
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.inspector import Inspector
from autoguard.diagnose.origin import agree
from autoguard.engine.edits import Edits
from autoguard.engine.resilience import OptionalWork, Task
from autoguard.measure import shards
from autoguard.measure.gradients import Growth, parameters_of
from autoguard.measure.meter import Meter, Reading, UpdateSample
from autoguard.measure.ranks import Ranks
from autoguard.predict.observation import Observation
from autoguard.record.text import number
from autoguard.record.types import Decision

PROPORTIONAL = (torch.optim.SGD, torch.optim.ASGD, torch.optim.LBFGS)
KEPT_BATCHES = 64  # for a diagnosis; a whole epoch can pass without a step, as SWA's last does
PROFILE_EVERY = 4  # snapshots between profiles of the gradient, beginning with the second
WITH_MODULES = frozenset({"warn", "tighten_clip", "lower_lr", "rollback", "stop"})
MODULES_NAMED = 2
STANDS_OUT = 2.0  # times the median of the other ranks


class Window:
    """The micro-batches of the coming step.

    Attributes:
        recomputes: Each evaluates one of them again.
        error: What the forward pass of one of them raised, for numerical reasons.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.clear()

    def clear(self) -> None:
        self._meter.losses.clear()
        self.recomputes: list[Recompute] = []
        self.error: Exception | None = None
        self._old_losses = self._old_recomputes = False

    def gradients_cleared(self) -> None:
        """It is abandoned only if more follows, as many loops clear just before backward."""
        self._old_losses = self._old_recomputes = True

    def add_loss(self, loss: Any, last: bool) -> None:
        if self._old_losses:
            self._meter.losses.clear()
            self._old_losses = False
        self._meter.observe(loss, last)

    def add_recompute(self, recompute: Recompute, only_one: bool = False) -> None:
        """With `only_one` the earlier micro-batches are let go, unless one of them raised."""
        if only_one:
            self.recomputes = self.recomputes if self.error else [recompute]
            return
        if self._old_recomputes:
            self.recomputes, self.error, self._old_recomputes = [], None, False
        self.recomputes.append(recompute)


@dataclass(slots=True)
class Measured:
    """One step, alike on all ranks.

    Attributes:
        micro_batches: How many losses were given.
        pruned: A pruning mask was added or replaced since the last step.
        fault: Where a non-finite value was born, if that was seen.
    """

    seen: Observation
    reading: Reading
    params: list[Tensor]
    micro_batches: int
    pruned: bool
    fault: Fault | None = None


class Monitor:
    """What fails in here is given up, and the run goes on without it."""

    def __init__(
        self, state: TrainingState, config: GuardConfig, scale: ScaleKeeper, optional: OptionalWork
    ) -> None:
        self.meter = Meter()
        self.inspector = Inspector(state, config)
        self.window = Window(self.meter)
        self.edits = Edits(state)
        self._state, self._config, self._scale, self._optional = state, config, scale, optional
        self._attempt = optional.attempt
        self._growth = Growth()

    def join(self, ranks: Ranks) -> None:
        self.meter.ranks = ranks
        self.meter.flat_shards = shards.flat_shard_counts(self._state.models)

    @property
    def weights_written(self) -> bool:
        """Since the last step, on this rank."""
        return bool(self._attempt(Task.EDITS, self.edits.written))

    def note_batch(self, batch: Any) -> None:
        self._attempt(Task.DIAGNOSIS, self._let_go_of_batches)
        self.inspector.batches.append(batch)

    def before_clipping(self, index: int, final: bool) -> None:
        # Manual optimization clips before the step's hook, so the first norm is the true one.
        if final or index not in self.meter.early_norms:
            self._attempt(Task.GRADIENTS, self._measure_early, index, final)

    def clip(self, index: int, max_norm: float) -> Tensor:
        params = parameters_of(self._state.optimizers[index])
        self._attempt(Task.DIAGNOSIS, self.inspector.before_clipping, params)
        return self.meter.clip(index, params, max_norm)

    def screen_state(self) -> None:
        """Has the next reading say whether the stored state is finite."""
        if (size := self._attempt(Task.AUDIT, self.inspector.audit.screen)) is not None:
            self.meter.state_screen = size

    def find_bad_state(self, cause: str) -> Fault | None:
        """Collective."""
        return agree(self._attempt(Task.AUDIT, self.inspector.audit.find, cause), self.meter.ranks)

    def measure(
        self,
        step: int,
        index: int,
        params: list[Tensor],
        scaling: Scaling,
        can_compare: bool,
        snapshot_lost: bool,
    ) -> Measured:
        """A healthy step's one collective and one host read."""
        optimizer, meter = self._state.optimizers[index], self.meter
        micro_batches = len(meter.losses)
        flags = self._attempt(Task.EDITS, self.edits.look) or (False, False)
        # The flags travel with the rates, of which every rank takes the first rank's.
        values = [*scheduled_rates(optimizer), *flags, can_compare and bool(self.window.recomputes)]
        screen = self._attempt(Task.CHECKS, self.inspector.screen, meter.state_screen)
        meter.state_screen = meter.state_screen if screen is None else screen
        meter.snapshot_lost = snapshot_lost or bool(self._optional.failures)
        arguments = index, params, values, scaling.scale, scaling.grad_scale is not None
        if (reading := self._attempt(Task.GRADIENTS, meter.read, *arguments)) is None:
            meter.snapshot_lost = snapshot_lost or bool(self._optional.failures)
            # As if the norm had been measured before, and found to be missing.
            meter.early_norms[index] = None, True  # type: ignore[assignment]
            reading = meter.read(*arguments)
        *reading.rates, edited, pruned, comparable = reading.rates
        seen = Observation(step, reading.loss, reading.grad_norm, reading.rates, index)
        seen.can_compare, seen.edited = bool(comparable), bool(edited)
        seen.has_scheduler = "initial_lr" in optimizer.param_groups[0]
        seen.proportional = isinstance(optimizer, PROPORTIONAL)
        seen.update_size, seen.weight_size = reading.update_size, reading.weight_size
        if seen.update_size is not None:
            seen.has_momentum = _has_momentum(optimizer.param_groups[0])
        seen.weight_norm = None if reading.state_suspect else reading.state_screen or None
        return Measured(seen, reading, params, micro_batches, bool(pruned))

    def check(self, now: Measured) -> list[Alert]:
        """Collective. The faults that no bad step would show."""
        arguments = now.seen.optimizer, now.reading, self.meter.ranks
        return self._attempt(Task.CHECKS, self.inspector.check, *arguments) or []

    def is_bad(self, now: Measured, scaling: Scaling, overflows_persist: bool) -> bool:
        """Tells a fault from a routine overflow, and keeps the loss scale usable."""
        seen, scale = now.seen, now.reading.scale
        if scale is not None and scale < loss_scale.COLLAPSED:
            seen.grad_norm = math.nan
        elif seen.grad_norm is None and scaling.found_inf:  # the norm has been given up
            seen.grad_norm = math.inf
        if math.isfinite(seen.grad_norm or 0.0):
            self._scale.note_good(scale)
            return False
        finite_loss = math.isfinite(seen.loss or 0.0)
        if scaling.active and finite_loss and (scale is None or scale > loss_scale.LOWEST_USEFUL):
            seen.overflow = True
            self._scale.note_overflow(scale)
            return overflows_persist
        # A forward pass cannot show whether older weights would give a finite gradient.
        seen.can_compare &= not finite_loss
        if self._config.mode != "observe":
            self._scale.note_fault(scale)
        return True

    def inspect(self, now: Measured, bad_step: bool) -> None:
        """Collective. Looks for where a non-finite value was born."""
        seen, ranks = now.seen, self.meter.ranks
        inspect = partial(self.inspector.inspect, seen.step, now.reading, now.params, ranks)
        now.fault = self._attempt(Task.DIAGNOSIS, inspect, bad_step)
        if Task.DIAGNOSIS in self._optional.given_up:  # the others may be waiting for this rank
            now.fault = self.find_bad_state("stored_state")
        if now.fault is not None:
            seen.origin = now.fault.cause
            seen.corrupt = now.fault.cause in ("stored_state", "optimizer_update")

    def annotate(self, decisions: list[Decision], now: Measured) -> list[Decision]:
        """Collective. Adds what only the tensors show, so the gradients must still be there."""
        reading, modules = now.reading, None
        if any(decision.action in WITH_MODULES for decision in decisions):
            arguments = now.params, reading.grad_norm or 0.0, self._state.names()
            modules = self._attempt(Task.GROWTH, self._growth.top, *arguments)
        views = self.meter.ranks.gather((reading.own_loss, reading.own_norm, modules))
        rank = _outlying_rank([view[:2] for view in views])
        rank = rank if now.fault is None else now.fault.details.get("rank", rank)
        found = self.inspector.evidence(now.fault)
        found |= {"modules": views[0][2]} if views[0][2] else {}
        tail = "" if rank is None else f" (seen on rank {rank})"
        if (error := self.window.error) is not None:
            found["error"] = type(error).__name__
            tail += f" (the forward pass raised {describe_error(error)})"
        return [
            replace(
                d,
                rank=rank,
                message=d.message + _where_it_grew(d, views[0][2]) + tail,
                evidence={**d.evidence, **found},
            )
            for d in decisions
        ]

    def watch_update(
        self, now: Measured, update: Callable[[], Any], sample_due: bool, first: bool
    ) -> None:
        index, attempt = now.seen.optimizer, self._attempt
        sample = attempt(Task.UPDATES, UpdateSample, now.params) if sample_due else None
        update()
        if sample is not None:
            self.meter.update_sizes[index] = attempt(Task.UPDATES, sample.sizes) or []
        attempt(Task.CHECKS, self.inspector.after_update, index, now.params)
        # The first update makes the optimizer's state, and shows at once if its arithmetic fails.
        if first or self.inspector.armed:
            self.screen_state()
            self.meter.screened_update = True

    def note_snapshot(self, key: int, now: Measured) -> None:
        """A snapshot is taken in calm times, which a later growth is measured against."""
        if key % PROFILE_EVERY == 2:
            norm = now.seen.grad_norm or 0.0
            self._attempt(Task.GROWTH, self._growth.note_calm, now.params, norm)

    def end_step(self, index: int) -> None:
        self.meter.forget(index)  # LBFGS's later evaluations
        self.window.clear()
        self.inspector.end_step()
        self._attempt(Task.EDITS, self.edits.mark)
        self._optional.end_step()

    def _measure_early(self, index: int, final: bool) -> None:
        optimizer = self._state.optimizers[index]
        params, scale = parameters_of(optimizer), self._scale.carried_by(optimizer)
        self.inspector.before_clipping(params)
        if (norm := self.meter.own_norm(params)) is not None:
            norm = norm if scale is None else norm / scale.to(norm.device).reshape(())
            self.meter.note_early(index, norm, final)

    def _let_go_of_batches(self) -> None:
        """No earlier micro-batch stays on an accelerator. After trouble it moves to the host."""
        if not (batches := self.inspector.batches):
            return
        limit = self._config.max_batch_mb * 2**20
        tensors = [tensor for _, tensor in named_tensors(batches[-1], "")]
        if not all(tensor.is_cpu for tensor in tensors):
            suspect = self.inspector.armed or self._config.mode == "stop"
            batches[-1] = copy_offender(batches[-1:], limit) if suspect else None
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
        if len(batches) >= KEPT_BATCHES or size * len(batches) > limit:
            del batches[0]


def _where_it_grew(decision: Decision, modules: dict[str, float] | None) -> str:
    """A warning may be all that the user reads, so it names the layers itself."""
    if not modules or (decision.action, decision.reason) != ("warn", "rising_risk"):
        return ""
    named = [f"{name} ({number(modules[name])}x)" for name in list(modules)[:MODULES_NAMED]]
    return f"; the gradient grew most in {' and '.join(named)}"


def _has_momentum(group: dict[str, Any]) -> bool:
    """Only a plain zero rules it out: a tensor's value would take a read from the device."""
    betas = group.get("betas")
    first = betas[0] if isinstance(betas, tuple | list) and betas else betas
    settings = first, group.get("beta1"), group.get("momentum")
    return any(x != 0 if isinstance(x, int | float) else x is not None for x in settings)


def _outlying_rank(own: Sequence[tuple[float | None, float | None]]) -> int | None:
    """The rank whose loss, or else whose gradient, stands out from the others'."""
    for column in zip(*own, strict=True) if len(own) > 1 else ():
        sizes = [math.inf if value != value else abs(value or 0.0) for value in column]
        *others, worst = sorted(sizes)
        if worst > STANDS_OUT * median_low(others):
            return sizes.index(worst)
    return None
