"""One guard for one or more optimizers. Every integration is a thin layer on this."""

import math
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act import scale as loss_scale
from autoguard.act.rates import with_scaled_rates
from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.modes import make_policy
from autoguard.decide.plan import Plan
from autoguard.diagnose import ids
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import explain
from autoguard.diagnose.inspector import Inspector, agree
from autoguard.engine import checkpoint, setups, startup
from autoguard.engine.actuator import Actuator
from autoguard.engine.journal import Journal
from autoguard.engine.stopping import conclude
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.meter import Meter, Reading
from autoguard.measure.ranks import Ranks
from autoguard.measure.updates import UpdateSample
from autoguard.predict.observation import Observation
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision

MIRROR_EVERY = 8  # steps between looks at the GPU's spare memory


class Engine:
    """Per step: `meter.observe` for each loss, `before_clipping` if the user clips, then `run`."""

    def __init__(
        self,
        config: GuardConfig,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
    ) -> None:
        self.config = config
        self.step = 0
        self.policy = make_policy(config)
        self.recorder = Recorder(log_path, on_decision)
        self.scale = loss_scale.ScaleKeeper()
        self.process_group: Any = None
        # A framework's own way to write the checkpoint of a stop. Collective.
        self.save_checkpoint: Callable[[Path], Path | str | None] | None = None
        self.release()

    def release(self) -> None:
        """Lets go of the models, the optimizers and the snapshots."""
        self.state = TrainingState()
        self.meter = Meter()
        self.inspector = Inspector(self.state, self.config)
        self.journal = Journal(self.recorder, self.state)
        self.actuator: Actuator | None = None  # None until the first step, and when observing
        self._ids = ids.IdCheck(self._on_bad_ids)
        self._bad_ids: Fault | None = None
        self._first_step: int | None = None
        self._versions: list[int] = []

    def new_optimizers(self) -> None:
        """What was learnt of the last run's loss and rates does not hold for another's."""
        self.policy = make_policy(self.config)

    def attach(self, optimizer: Optimizer, model: nn.Module | None) -> int:
        """Returns the optimizer's channel."""
        setups.check(optimizer, model)
        if model is not None and model not in self.state.models:
            self._ids.watch(model)
        self._versions += [upstream.version(param) for param in parameters_of(optimizer)[:1]]
        return self.state.add(optimizer, model)

    def register_state(self, name: str, extra: Stateful) -> None:
        self.state.register(name, extra)
        if self.actuator is not None:
            self.actuator.store.backfill()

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
        if self._first_step is None and self._is_dry_run(optimizer, params):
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

    def finish(self, outcome: str = "finished") -> None:
        """Writes the summary and removes the hooks. A later step starts a new segment."""
        self.inspector.close()
        self._ids.remove()
        self.recorder.finish(self.step, outcome)
        self._first_step = self.actuator = None

    def state_dict(self) -> dict[str, Any]:
        tally, thinner = self.recorder.tally, self.recorder.thinner.state_dict()
        saved = checkpoint.Saved(self.step, self.policy.state, tally, thinner, self.scale.usable)
        return checkpoint.dump(saved)

    def load_state_dict(self, stored: dict[str, Any] | None) -> None:
        """The weights may have been replaced too, so the snapshots are dropped in any case."""
        if stored is not None and stored != self.state_dict():
            saved = checkpoint.load(stored)
            self.recorder.finish(self.step, "interrupted")
            self.step, self.scale.usable = saved.step, saved.usable_scale
            self.policy = make_policy(self.config, saved.policy)
            self.recorder.resume(saved.tally)
            self.recorder.thinner.load_state_dict(saved.thinner)
        self._first_step = self.actuator = None
        self.state.buffers.save()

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

    def _join_ranks(self) -> None:
        """The process group may be made after the optimizer, so it is looked up late."""
        if self._first_step is None:
            self.meter.ranks = Ranks(self.process_group)
            self.meter.flat_shards = shards.flat_shard_counts(self.state.models)
            self.recorder.leads = self.meter.ranks.rank == 0

    def _start(self) -> None:
        self._join_ranks()
        ranks, audit, mode = self.meter.ranks, self.inspector.audit, self.config.mode
        setups.check_running(self.state, ranks)
        self._first_step = self.step
        self.recorder.start(self.step, ranks, self.config)
        firsts = [p for optimizer in self.state.optimizers for p in parameters_of(optimizer)[:1]]
        if self._versions and self._versions != [upstream.version(param) for param in firsts]:
            # Weights were loaded after the buffers were copied, so that copy is out of date.
            self.state.buffers.restore(only_spoiled=True)
            self.state.buffers.save()
        self._versions = []
        for notice in startup.check_settings(self.state, audit):
            self.journal.notice(self.step, *notice)
        if fault := agree(audit.find_at_start(), ranks):
            self._halt(fault, "the state was bad before the first step")
        for notice in startup.check_moments(self.state, audit, ranks, reset=mode == "protect"):
            self.journal.notice(self.step, *notice)
        key = self.policy.begin(self.step, len(self.state.optimizers))
        if mode != "observe":
            warn = partial(self.recorder.warn_once, "snapshot memory")
            self.actuator = Actuator(self.state, self.meter, self.config, warn)
            if key is not None:
                self.actuator.snapshot(key, self.policy.ledger)
                self.actuator.store.finish()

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
        seen.update_size, seen.regrouped = reading.update_size, regrouped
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
            self._halt(fault, "an embedding was given an id outside its table")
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
        elif seen.overflow:
            # The scaler's own skip leaves the buffers alone, and so does the guard.
            self.state.buffers.restore(only_spoiled=True)
            self.state.buffers.save()
        else:
            self.state.buffers.restore()
        if plan.snapshot is not None and applied:
            self.journal.growth.note_calm(params, seen.grad_norm or 0.0)
        if not applied:
            actuator.withhold(channel, params)
        if plan.blames_batch:
            self.inspector.keep_batch()
        actuator.rewind(plan, self.policy.ledger, channel)
        if plan.restore is not None or plan.stop is not None:
            self.scale.restore()
        if plan.snapshot is not None:
            actuator.snapshot(plan.snapshot, self.policy.ledger)
        if self.step == self._first_step:
            slots = self.policy.ledger.slots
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
        tally.applied += applied
        tally.skipped += not applied
        rate, clip = policy.channel.ceiling.rate, policy.channel.clip_norm
        row = (self.step, seen.loss, seen.grad_norm, policy.risk, rate, clip)
        self._publish(plan, None, row)
        self.step += 1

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
            self._ids.retire()

    def _on_bad_ids(self, fault: Fault) -> bool:
        if Ranks(self.process_group).size > 1 and self.config.mode != "observe":
            self._bad_ids = fault  # raising here would leave the other ranks waiting
            return True
        if self._first_step is None:
            self.recorder.start(self.step, Ranks(self.process_group), self.config)
        self._halt(fault, "an embedding was given an id outside its table")
        return False

    def _halt(self, fault: Fault, situation: str) -> None:
        """Stops for a fault that no remedy can touch."""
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
        self.step += 1
        self.actuator = None  # so that saving the checkpoint sets off no second rollback
        error = conclude(self, plan.stop, plan.decisions[-1], fault)
        self.finish("stopped")
        raise error


def _rates(optimizer: Optimizer) -> Sequence[Any]:
    """Some optimizers work out their own rate, and leave this one None."""
    return [0.0 if (rate := group.get("lr")) is None else rate for group in optimizer.param_groups]
