"""From a step's tensors to the policy's observation, and back to the evidence for its decisions."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autoguard.act import scale as loss_scale
from autoguard.act.rates import scheduled_rates, sgd_rate
from autoguard.act.scale import ScaleKeeper, Scaling
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.diagnose import blame
from autoguard.diagnose.checks import Alert
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.inspector import Inspector
from autoguard.diagnose.origin import agree
from autoguard.engine.resilience import OptionalWork, Task
from autoguard.measure import gradients, shards
from autoguard.measure.backward import BackwardWatch
from autoguard.measure.edits import Edits
from autoguard.measure.gradients import Growth, parameters_of
from autoguard.measure.meter import Meter, Reading, Scalar
from autoguard.measure.movement import Movement
from autoguard.measure.ranks import Ranks
from autoguard.measure.window import Window
from autoguard.predict.observation import Observation
from autoguard.record.text import describe_error
from autoguard.record.types import Decision

PROFILE_EVERY = 4  # snapshots between profiles of the gradient, beginning with the second
WITH_MODULES = frozenset({"warn", "tighten_clip", "lower_lr", "rollback", "stop"})

Member = tuple[list[Tensor], Tensor | None]


@dataclass(slots=True)
class Measured:
    """One step, alike on all ranks.

    Attributes:
        params: Those of all the optimizers that share the step.
        members: The same for each of them, with the loss scale that its gradients still carry.
        micro_batches: How many losses were given, on average.
        in_part: Some of those cannot be evaluated again.
        passes: The backward passes, on average.
        edit_sizes: What `Edits.look` gave.
        pruned: A pruning mask was added or replaced since the last step.
        doubts: The sums of those of the snapshots.
        fault: Where a non-finite value was born, if that was seen.
    """

    seen: Observation
    reading: Reading
    params: list[Tensor]
    members: list[Member]
    micro_batches: float
    in_part: bool
    passes: float
    edit_sizes: list[float]
    pruned: bool
    doubts: list[float]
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
        self.backward = BackwardWatch()
        self.movement = Movement()
        self._state, self._config, self._scale, self._optional = state, config, scale, optional
        self._attempt = optional.attempt
        self._growth = Growth()
        self._order: dict[int, int] = {}  # each parameter's place in the models, by its id

    def join(self, ranks: Ranks) -> None:
        self.meter.ranks = ranks
        self.meter.flat_shards = shards.flat_shard_counts(self._state.models)

    def scan(self) -> None:
        self._attempt(Task.EDITS, self.edits.scan)
        self._attempt(Task.BACKWARD, self.backward.watch, self._state.optimizers)

    def scan_movement(self) -> None:
        self._attempt(Task.UPDATES, self.movement.scan, self._state.optimizers, *self.edits.sampled)

    def close(self) -> None:
        self.inspector.close()
        self.backward.remove()

    def note_batch(self, batch: Any) -> None:
        self._attempt(Task.DIAGNOSIS, self.inspector.let_go_of_batches)
        self.inspector.batches.append(batch)

    def before_clipping(self, index: int, final: bool) -> None:
        # Manual optimization clips before the step's hook, so the first norm is the true one.
        if final or index not in self.meter.early_norms:
            self._attempt(Task.GRADIENTS, self._measure_early, index, final)

    def clip(self, index: int, max_norm: float, in_models_order: bool) -> Tensor:
        """The order of the terms shows in the last bits of the norm."""
        params = parameters_of(self._state.optimizers[index])
        if in_models_order:
            if not all(id(param) in self._order for param in params):
                self._order = {id(p): place for place, p in enumerate(self._state.parameters())}
            params.sort(key=lambda param: self._order[id(param)])
        self._attempt(Task.DIAGNOSIS, self.inspector.before_clipping, params)
        return self.meter.clip(index, params, max_norm)

    def screen_state(self) -> None:
        """Has the next reading say whether the stored state is finite."""
        if (size := self._attempt(Task.AUDIT, self.inspector.audit.screen)) is not None:
            self.meter.state_screen = size

    def screen_now(self, now: Measured) -> None:
        """Collective. The same for a reading that has been made."""
        own = self._attempt(Task.AUDIT, self.inspector.audit.screen)
        now.reading.state_screen = size = sum(self.meter.ranks.gather(float(own or 0.0)))
        now.seen.weight_norm = size if 0 < size < math.inf else None

    def find_bad_state(self, cause: str) -> Fault | None:
        """Collective."""
        return agree(self._attempt(Task.AUDIT, self.inspector.audit.find, cause), self.meter.ranks)

    def measure(
        self,
        step: int,
        indices: list[int],
        scaling: Scaling,
        doubts: list[Scalar],
        can_compare: bool,
        has_news: bool,
        relative_updates_due: bool,
    ) -> Measured:
        """A healthy step's one collective and one host read. The leading optimizer comes first."""
        meter, state = self.meter, self._state
        members = self._members([state.optimizers[index] for index in indices], scaling)
        grown = state.has_grown(indices[0], members[0][0]) or any(
            state.has_grown(index, parameters_of(state.optimizers[index])) for index in indices[1:]
        )
        given, kept = len(meter.losses), len(self.window.recomputes)
        totals: list[Scalar] = [grown, not (can_compare and kept), kept < given, given]
        totals += [self.backward.passes, bool(self._attempt(Task.EDITS, self.edits.pruned))]
        totals += self._attempt(Task.EDITS, self.edits.look) or [0.0] * 3
        screen = self._attempt(Task.CHECKS, self.inspector.screen, meter.state_screen)
        meter.state_screen = meter.state_screen if screen is None else screen
        norms = self._attempt(Task.GRADIENTS, self._norm, indices, members, scaling)
        norm, unclipped = norms or (None, 0.0)
        groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
        rates = [rate for optimizer in state.optimizers for rate in scheduled_rates(optimizer)]
        params = [param for own, _ in members for param in own]
        idle = self._attempt(Task.CHECKS, self.inspector.screen_idle, indices[0], params)
        totals += [unclipped, 0.0 if idle is None else idle]
        if relative_updates_due:
            moves = self._attempt(Task.UPDATES, self.movement.measure, self.edits.sampled[1])
            totals += [*(moves or ()), *[0.0] * len(groups)][: len(groups)]  # alike on all ranks
        has_news = has_news or bool(self._optional.failures) or self.inspector.has_news
        reading = meter.read(norm, rates, scaling.scale, has_news, doubts + totals)
        sums, reading.totals = reading.totals[: len(doubts)], reading.totals[len(doubts) :]
        regrouped, lacking, in_part, micro_batches, passes, pruned, *rest = reading.totals
        (*edit_sizes, unclipped, reading.idle), ranks = rest[:5], meter.ranks.size
        left = reading.grad_norm or math.nan
        if unclipped > 0 and math.isfinite(left) and self.backward.was_clip(left):
            reading.grad_norm = math.sqrt(left**2 + unclipped)
        seen = Observation(step, reading.loss, reading.grad_norm, reading.rates, indices[0])
        seen.can_compare, seen.regrouped = not lacking, bool(regrouped)
        seen.relative_updates = [move / ranks for move in rest[5:]]
        seen.decay = sum([d for g in groups if isinstance(d := g.get("weight_decay"), float)])
        seen.sgd_rate = sgd_rate(state.optimizers, indices, reading.rates)
        seen.has_scheduler = "initial_lr" in groups[0]
        seen.weight_norm = None if reading.state_suspect else reading.state_screen or None
        counts = micro_batches / ranks, bool(in_part), passes / ranks
        return Measured(seen, reading, params, members, *counts, edit_sizes, bool(pruned), sums)

    def norm_now(self, now: Measured) -> float:
        """Collective. Of the gradient as the optimizer would get it: unscaled, and after clips."""
        measure = self.meter.whole_norm
        return math.hypot(*(float(measure(own)) / float(s or 1.0) for own, s in now.members))

    def check(self, now: Measured) -> list[Alert]:
        """Collective. The faults that no bad step would show."""
        arguments = now.seen, now.reading, self.meter.ranks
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
        if any(ranks.gather(Task.DIAGNOSIS in self._optional.given_up)):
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
        rank = blame.outlying_rank([view[:2] for view in views])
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
                message=d.message + blame.where_it_grew(d, views[0][2]) + tail,
                evidence={**d.evidence, **found},
            )
            for d in decisions
        ]

    def watch_update(self, index: int, update: Callable[[], Any], first: bool) -> None:
        update()
        params = parameters_of(self._state.optimizers[index])
        self._attempt(Task.CHECKS, self.inspector.after_update, index, params)
        # The first update makes the optimizer's state, and shows at once if its arithmetic fails.
        if first or self.inspector.armed:
            self.screen_state()
            self.meter.screened_update = True

    def restart(self) -> None:
        """The guard itself has written to the model."""
        self._attempt(Task.EDITS, self.edits.restart)
        self.movement.restart(self.edits.sampled[1])

    def note_snapshot(self, key: int, now: Measured) -> None:
        """A snapshot is taken in calm times, which a later growth is measured against."""
        if key % PROFILE_EVERY == 2:
            norm = now.seen.grad_norm or 0.0
            self._attempt(Task.GROWTH, self._growth.note_calm, now.params, norm)

    def end_step(self, index: int) -> None:
        self.meter.early_norms.pop(index, None)  # of LBFGS's later evaluations
        self.window.clear()
        self.backward.forget()
        self.inspector.end_step()
        self._optional.end_step()

    def _members(self, optimizers: list[Optimizer], scaling: Scaling) -> list[Member]:
        members: list[Member] = [(parameters_of(optimizers[0]), scaling.grad_scale)]
        for optimizer in optimizers[1:]:
            known = {id(param) for own, _ in members for param in own}
            params = [param for param in parameters_of(optimizer) if id(param) not in known]
            members.append((params, self._scale.carried_by(optimizer) if scaling.active else None))
        return members

    def _norm(
        self, indices: list[int], members: list[Member], scaling: Scaling
    ) -> tuple[Tensor | None, Scalar]:
        """This rank's share, and what a clip that nobody announced took from its square."""
        norms, taken = [], []
        for index, (params, carried) in zip(indices, members, strict=True):
            unseen = index not in self.meter.early_norms and (
                scaling.scale is not None or not scaling.active
            )
            if (norm := self.meter.true_norm(index, params, carried)) is None:
                continue
            norms.append(norm)
            if not unseen:
                continue
            removed = scaling.scale if carried is None else None
            factor = self._attempt(Task.BACKWARD, self.backward.clip_factor, index, removed)
            if factor is not None:
                taken.append(norm.square() * (factor.to(norm.device).square() - 1))
        whole = gradients.total(norms) if norms[1:] else next(iter(norms), None)
        return whole, sum(taken[1:], taken[0]) if taken else 0.0

    def _measure_early(self, index: int, final: bool) -> None:
        optimizer = self._state.optimizers[index]
        params, scale = parameters_of(optimizer), self._scale.carried_by(optimizer)
        self.inspector.before_clipping(params)
        if (norm := self.meter.own_norm(params)) is not None:
            self.meter.note_early(index, gradients.without_scale(norm, scale), final)
