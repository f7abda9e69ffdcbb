"""One guard for one or more optimizers. Every integration is a thin layer on this."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act import scale as loss_scale
from autoguard.act.rates import with_scaled_rates
from autoguard.decide.plan import Plan
from autoguard.diagnose import ids
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import explain
from autoguard.diagnose.inspector import agree
from autoguard.engine import setups, startup
from autoguard.engine.actuator import Actuator
from autoguard.engine.run import BAD_IDS, Run
from autoguard.engine.stopping import conclude
from autoguard.measure.gradients import parameters_of
from autoguard.measure.meter import Reading
from autoguard.measure.updates import UpdateSample
from autoguard.predict.observation import Observation

PROFILE_EVERY = 4  # snapshots between profiles of the gradient, beginning with the second
PROPORTIONAL = (torch.optim.SGD, torch.optim.ASGD, torch.optim.LBFGS)
MIRROR_EVERY = 8  # steps between looks at the GPU's spare memory


class Engine(Run):
    """Per step: `meter.observe` for each loss, `before_clipping` if the user clips, then `run`."""

    def before_clipping(
        self, channel: int, scale: Tensor | None = None, final: bool = True
    ) -> None:
        """Measures the norm now. Unless `final`, the step measures again, and the larger counts.

        `scale` is the loss scale, if the gradients still carry it.
        """
        params = parameters_of(self.state.optimizers[channel])
        self.inspector.before_clipping(params)
        self._join_ranks()
        if (norm := self.meter.own_norm(params)) is not None:
            norm = norm if scale is None else norm / scale.to(norm.device).reshape(())
            self.meter.note_early(channel, norm, final)

    def clip_for_user(self, channel: int, max_norm: float) -> Tensor:
        """`clip_grad_norm_` over the optimizer's parameters, bit for bit, keeping the norm."""
        params = parameters_of(self.state.optimizers[channel])
        self.inspector.before_clipping(params)
        self._join_ranks()
        return self.meter.clip(channel, params, max_norm)

    def run(
        self,
        channel: int,
        update: Callable[[], Any],
        *,
        amp: bool = False,
        scale: Tensor | None = None,
        scaled: bool = False,
        replay: Callable[[], Any] | None = None,
    ) -> bool:
        """Judges the step and calls `update` if it may go ahead. Collective.

        Args:
            channel: As `attach` returned it.
            update: Steps the optimizer.
            amp: A loss scaler is at work, so an overflow is routine and is never applied.
            scale: The loss scale, where it is known.
            scaled: The gradients still carry that scale.
            replay: Runs the batch again; used only to diagnose a stop.

        Returns:
            Whether `update` was called.

        Raises:
            TrainingDiverged: On every rank.
        """
        optimizer = self.state.optimizers[channel]
        params = parameters_of(optimizer)
        stateless = self._first_step is None or not optimizer.state
        if stateless and self._is_dry_run(optimizer, params):
            update()
            return True
        regrouped = self._prepare(channel, params)
        rates = _rates(optimizer)
        reading = self.meter.read(channel, params, rates, scale, scaled)
        if reading.grad_norm is None:
            return self._without_gradients(params, reading, update)
        observation, fault = self._observe(channel, params, reading, amp, regrouped, replay)
        plan = self.policy.decide(observation)
        if plan.decisions:
            ranks = self.meter.ranks
            plan.decisions = self.journal.annotate(plan.decisions, reading, fault, params, ranks)
        try:
            if self.actuator is not None:
                grad_scale = reading.scale if scaled and reading.scale else 1.0
                return self._act(self.actuator, plan, observation, params, update, grad_scale)
            applied = not amp or math.isfinite(reading.grad_norm)
            if applied:
                self._update(channel, params, update)
            self._record(plan, observation, applied)
            return applied
        finally:
            self._end_step(channel)

    def ensure_finite(self) -> bool:
        """Collective. Rolls back now if the state is non-finite. Returns whether it did."""
        if self.actuator is None:
            return False
        self.actuator.store.finish()
        self.state.buffers.restore(only_spoiled=True)
        fault = agree(self.inspector.audit.find("stored_state"), self.meter.ranks)
        if fault is None:
            return False
        plan = self.policy.decide(
            Observation(self.step, None, None, origin=fault.cause, corrupt=True)
        )
        self.actuator.rewind(plan, self.policy.ledger, channel=0)
        self._publish(plan, fault)
        return True

    def _prepare(self, channel: int, params: list[Tensor]) -> bool:
        """Returns whether the optimizer has parameters that it did not train before."""
        starting = self._first_step is None
        grown = starting or self.state.has_grown(channel, params)
        if self.actuator is not None:
            self.actuator.store.finish()
        if grown:
            self.state.scan()
            if self.actuator is not None:
                self.actuator.store.backfill()
        if starting:
            self._start()
        if self.actuator is not None:
            self.meter.snapshot_lost = bool(self.actuator.store.lost)
            if self.policy.audit_due and not self.meter.screened_update:
                self.meter.state_screen = self.inspector.audit.screen()
        if self._bad_ids is not None:
            self.meter.state_screen = math.nan
        return grown and not starting

    def _is_dry_run(self, optimizer: Optimizer, params: list[Tensor]) -> bool:
        """Distributed checkpointing steps once, with no rate and no gradient, to make the state."""
        if self.meter.losses or any(_rates(optimizer)):
            return False
        self._join_ranks()
        return float(self.meter.whole_norm(params)) == 0

    def _without_gradients(
        self, params: list[Tensor], reading: Reading, update: Callable[[], Any]
    ) -> bool:
        if reading.loss is not None and upstream.has_gradient_hooks(params):
            setups.refuse(setups.IN_BACKWARD)
        if self.actuator is not None:
            self.state.buffers.restore(only_spoiled=True)
        self.inspector.batches.clear()
        update()
        return True

    def _observe(
        self,
        channel: int,
        params: list[Tensor],
        reading: Reading,
        amp: bool,
        regrouped: bool,
        replay: Callable[[], Any] | None,
    ) -> tuple[Observation, Fault | None]:
        loss, norm, scale = reading.loss, reading.grad_norm or 0.0, reading.scale
        if scale is not None and scale < loss_scale.COLLAPSED:
            norm = math.nan
        seen = Observation(self.step, loss, norm, reading.rates, channel)
        seen.proportional = isinstance(self.state.optimizers[channel], PROPORTIONAL)
        seen.update_size, seen.regrouped = reading.update_size, regrouped
        seen.weight_norm = None if reading.state_suspect else reading.state_screen or None
        if reading.snapshot_lost and self.actuator is not None:
            self._degrade(self.actuator)
        finite_loss = loss is None or math.isfinite(loss)
        if finite_loss and math.isfinite(norm):
            bad_step = False
            self.scale.note_good(scale)
        elif amp and finite_loss and (scale is None or scale > loss_scale.LOWEST_USEFUL):
            seen.overflow = True
            bad_step = self.policy.overflows_persist
            self.scale.note_overflow(scale)
        else:
            bad_step = norm != 0
            if self.actuator is not None:
                self.scale.note_fault(scale)
        if not (bad_step or reading.state_suspect):
            return seen, None
        ranks = self.meter.ranks
        if reading.state_suspect and (fault := agree(self._bad_ids, ranks)):
            self._bad_ids = None
            self._halt(fault, BAD_IDS)
        if replay and bad_step and not finite_loss and self.config.mode == "stop":
            self.inspector.replay(replay)
        fault = self.inspector.inspect(self.step, reading, params, ranks, bad_step)
        if fault is not None:
            seen.origin = fault.cause
            seen.corrupt = fault.cause in ("stored_state", "optimizer_update")
        return seen, fault

    def _degrade(self, actuator: Actuator) -> None:
        """Collective. A snapshot that one rank lacks is of no use to the others."""
        lost = set().union(*self.meter.ranks.gather(actuator.store.lost))
        self.journal.notice(self.step, "snapshot_memory", self.policy.ledger.lose(lost))
        actuator.store.keep(self.policy.ledger.keys())
        actuator.store.lost.clear()
        actuator.store.release_spare()

    def _act(
        self,
        actuator: Actuator,
        plan: Plan,
        seen: Observation,
        params: list[Tensor],
        update: Callable[[], Any],
        grad_scale: float,
    ) -> bool:
        channel, optimizer = seen.channel, self.state.optimizers[seen.channel]
        applied = plan.update and channel not in actuator.stale
        actuator.stale.discard(channel)
        if applied:
            if plan.clip is not None:
                actuator.clip(params, plan.clip, grad_scale)
            if scales := self.policy.scales:
                update = partial(with_scaled_rates, optimizer, scales, update)
            if not isinstance(optimizer, torch.optim.LBFGS):
                self._update(channel, params, update)
            elif not actuator.try_update(update, self._is_sound):
                applied, plan = False, self.policy.retract(seen, plan)
        if applied:
            self.state.buffers.save()
            if plan.snapshot is not None and plan.snapshot % PROFILE_EVERY == 2:
                self.journal.growth.note_calm(params, seen.grad_norm or 0.0)
        else:
            actuator.withhold(channel, params, seen.overflow)
        if plan.blames_batch:
            self.inspector.keep_batch()
        actuator.rewind(plan, self.policy.ledger, channel)
        if plan.restore is not None or plan.stop is not None:
            self.scale.restore()
        if plan.snapshot is not None:
            actuator.snapshot(plan.snapshot, self.policy.ledger)
        if self.step == self._first_step:
            slots = self.policy.ledger.slots
            actuator.store.reserve(slots)
            self.recorder.say(startup.describe_snapshots(self.state, actuator.store, slots))
        elif self.step % MIRROR_EVERY == 0 and plan.snapshot is None:
            actuator.store.mirror(self.policy.ledger.newest_trusted_key())
        self._record(plan, seen, applied)
        return applied

    def _update(self, channel: int, params: list[Tensor], update: Callable[[], Any]) -> None:
        sample = UpdateSample(params) if self.policy.sample_due else None
        update()
        if sample is not None:
            self.meter.update_sizes[channel] = sample.size()
        # The first update makes the optimizer's state, and shows at once if its arithmetic fails.
        if self.inspector.armed or self.step == self._first_step:
            self.meter.state_screen = self.inspector.audit.screen()
            self.meter.screened_update = True

    def _is_sound(self) -> bool:
        return agree(self.inspector.audit.find("optimizer_update"), self.meter.ranks) is None

    def _record(self, plan: Plan, seen: Observation, applied: bool) -> None:
        tally, policy = self.recorder.tally, self.policy
        if applied:
            tally.applied += 1
        else:
            tally.count_lost_step(plan.decisions, seen.overflow)
        rate, clip = policy.channel.ceiling.rate, policy.channel.clip_norm
        row = (self.step, seen.loss, seen.grad_norm, policy.risk, rate, clip)
        self.step += 1
        self._publish(plan, None, row)

    def _publish(self, plan: Plan, fault: Fault | None, row: Any = None) -> None:
        decisions = plan.decisions[:-1] if plan.stop else plan.decisions
        for decision in decisions:
            self.journal.record(decision)
        if row is not None:
            self.recorder.measure(row)
        if plan.stop is not None:
            self._stop(plan, fault or self.inspector.usual_fault(self.step))

    def _end_step(self, channel: int) -> None:
        self.meter.forget(channel)  # LBFGS's later evaluations
        self.inspector.end_step()
        if self._first_step is not None and self.step - self._first_step == ids.STEPS:
            self.ids.retire()

    def _halt(self, fault: Fault, situation: str) -> None:
        if self.config.mode == "observe":
            self.journal.notice(self.step, fault.cause, explain(fault, situation, []).seen)
            return
        plan = self.policy.halt(self.step, fault.cause, situation)
        if self.actuator is not None:
            self.actuator.rewind(plan, self.policy.ledger, channel=0)
        self.inspector.keep_batch()
        self._stop(plan, fault)

    def _stop(self, plan: Plan, fault: Fault | None) -> NoReturn:
        assert plan.stop is not None
        self.actuator = None  # so that saving the checkpoint sets off no second rollback
        try:
            raise conclude(self, plan.stop, plan.decisions[-1], fault)
        finally:
            self.finish("stopped")


def _rates(optimizer: Optimizer) -> Sequence[Any]:
    """Some optimizers work out their own rate, and leave this one None."""
    return [0.0 if (rate := group.get("lr")) is None else rate for group in optimizer.param_groups]
