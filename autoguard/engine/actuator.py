"""Carries out a plan on the tensors."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from autoguard import upstream
from autoguard.act import memory, slope
from autoguard.act.comparison import Comparison, Recompute
from autoguard.act.scale import ScaleKeeper
from autoguard.act.snapshots import INTERRUPTED, Snapshots
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.context import LIVE
from autoguard.decide.plan import Plan
from autoguard.decide.snapshot_history import SnapshotHistory
from autoguard.engine.monitor import Measured, Monitor
from autoguard.engine.optimizer_groups import FIRST_STEPS
from autoguard.engine.resilience import OptionalWork, Task
from autoguard.measure import gradients

GIVE_WAY_EVERY = 8  # steps between looks at the GPU's spare memory


class Actuator:
    """Whatever moves a snapshot is collective.

    Attributes:
        stale: The optimizers whose coming gradient may be from weights that have been replaced.
        lent: The snapshot that stands in for the live state, inside `trusted_state`.
        has_evaluated: A trainer's validation has run, and so shown its peak of memory.
        due: A snapshot that waits until every optimizer of its step has had its turn.
    """

    def __init__(
        self,
        state: TrainingState,
        config: GuardConfig,
        monitor: Monitor,
        scale: ScaleKeeper,
        optional: OptionalWork,
        warn: Callable[[str, str], None],
    ) -> None:
        self._state, self._config, self._monitor, self._scale = state, config, monitor, scale
        self._attempt, self._warn = optional.attempt, partial(warn, "snapshots")
        self._ranks = ranks = monitor.meter.ranks
        budget = memory.default_budget(ranks.size, ranks.on_this_host())
        if config.snapshot_memory_gb is not None:
            budget = int(config.snapshot_memory_gb * memory.GIB)
        self.store = Snapshots(state, config.snapshot_device, budget, self._warn, ranks=ranks)
        self.comparison = Comparison(
            state, ranks, partial(warn, "could not evaluate a batch again")
        )
        self.stale: set[int] = set()
        self.lent: int | None = None
        self.due: int | None = None
        self._before_update = Snapshots(state, "cuda", sys.maxsize, self._warn)
        self._before_update.knows_peak = True  # each of its copies comes after a backward pass
        self._not_updated = set(range(len(state.optimizers)))
        self._updates = 0
        self.has_evaluated = False

    # Comparing.

    @property
    def can_compare(self) -> bool:
        return self._config.recompute and self.comparison.available

    def compare(self, keys: Sequence[int], now: Measured) -> dict[int, float] | None:
        """The batch's loss on each of these weights. None if it could not be had."""
        window = self._monitor.window
        in_part = now.in_part and LIVE not in keys
        sides = {key: partial(self.weights_of, key) for key in ((LIVE, *keys) if in_part else keys)}
        expected = () if window.error is None else (type(window.error),)
        losses = self.comparison.losses(window.recomputes, sides, expected)
        if losses is not None and in_part and (loss := now.seen.loss) is not None:
            live = losses[LIVE]
            if math.isfinite(live) and not abs(live) >= abs(loss) / now.micro_batches:
                return dict.fromkeys(sides, loss)  # the trouble is in a micro-batch that is gone
        return losses

    def slope(self, change: float, now: Measured) -> float | None:
        losses = partial(self.comparison.losses, self._monitor.window.recomputes)
        loss, norm = None if now.in_part else now.seen.loss, now.seen.grad_norm or 0.0
        return slope.measure(
            losses, self.store, self._monitor.meter, now.params, norm, loss, change
        )

    def only_live_weights_raise(self, again: Recompute, key: int, kind: type[Exception]) -> bool:
        return self.can_compare and self.comparison.only_live_weights_raise(
            again, partial(self.weights_of, key), kind
        )

    def weights_of(self, key: int) -> AbstractContextManager[Any]:
        return nullcontext() if key == LIVE else self.store.borrow(key)

    # Around the update.

    def before_update(self, plan: Plan, now: Measured, history: SnapshotHistory) -> None:
        if plan.restore is None and plan.base is not None:
            self.snapshot(plan.base, history)
            plan.base = None
        # Measured anew, as the user's own clipping may have been tighter.
        if plan.clip and plan.update and (norm := self._monitor.norm_now(now)) > plan.clip:
            gradients.multiply(now.params, plan.clip / norm)

    def try_update(self, update: Callable[[], Any]) -> bool:
        """For LBFGS, whose later evaluations of the closure cannot be checked beforehand."""
        self._before_update.keep(())
        self._before_update.take(0)
        self._before_update.finish()
        sound = False
        try:
            update()
            sound = self._monitor.find_bad_state("optimizer_update") is None
        finally:
            if not sound:
                self._before_update.restore(0)
        return sound

    def after_update(self, plan: Plan, now: Measured, applied: bool) -> None:
        """Also called for a step whose update was withheld."""
        seen = now.seen
        if not applied:
            if not (plan.left_to_scaler and self._state.partitions):  # ZeRO has yet to see it
                self.withhold(seen.optimizer)
            self._attempt(Task.BUFFERS, self._put_back_buffers, seen.overflow)
        else:
            self._attempt(Task.BUFFERS, self._state.buffers.save)
            if plan.snapshot is not None:
                self._monitor.note_snapshot(plan.snapshot, now)
        self._attempt(Task.SNAPSHOTS, self.store.drain)
        if seen.step % GIVE_WAY_EVERY == 0:
            self._attempt(Task.SNAPSHOTS, self.store.give_way)

    def reserve_when_due(self, updated: int, slots: int) -> bool:
        """Claims the snapshots' memory once each optimizer has made its state. True that once."""
        if not self._not_updated:
            return False
        self._updates += 1
        self._not_updated.discard(updated)
        if self._not_updated and self._updates < FIRST_STEPS:
            return False
        self._not_updated.clear()
        self._attempt(Task.SNAPSHOTS, self.store.reserve, slots)
        return True

    def withhold(self, index: int) -> None:
        """Clears away what a step that is not applied has left behind."""
        upstream.mark_stepped(self._state.optimizers[index])
        params = gradients.parameters_of(self._state.optimizers[index])
        # A model's gradients feed fp32 master copies, and would outlive the skip.
        owned = {id(param) for param in self._state.optimized()}
        gradients.discard([*params, *(w for w in self._state.weights if id(w) not in owned)])

    def _put_back_buffers(self, overflow: bool) -> None:
        """The scaler's own skip leaves sound buffers alone, and so does the guard."""
        self._state.buffers.restore(only_spoiled=overflow)
        if overflow:
            self._state.buffers.save()

    # Snapshots.

    def move_snapshots(self, plan: Plan, history: SnapshotHistory, now: Measured | None) -> None:
        """`now` is the step, if it is in one."""
        if plan.stash is not None:
            self.store.keep({*history.keys(), plan.restore or LIVE})
            self.store.take(plan.stash, stage=False)  # the buffer may hold what is to be restored
            if any(self._ranks.gather(plan.stash in self.store.lost)) and plan.is_test:
                plan.restore = None  # a mere test is not worth the live weights
            plan.stash = None
        if plan.restore is not None:
            self.store.restore(plan.restore)
            if now is not None:
                self.stale = set(range(len(self._state.optimizers))) - {now.seen.optimizer}
        if plan.rolls_back:
            self._scale.restore()
        if now is not None and now.members[1:]:
            self.due, plan.snapshot = plan.snapshot, None
        for key in filter(None, (plan.base, plan.snapshot)):
            self.snapshot(key, history)

    def snapshot(self, key: int, history: SnapshotHistory) -> None:
        """One that fails is listed as lost, so that it is never trusted."""
        self.store.keep(history.keys())
        self.store.take(key, on_probation=all(key != each.key for each in history.usable()))

    def exchange(self, key: int | None) -> None:
        """Makes this snapshot the state, and keeps the live one until it is called with None."""
        lent, self.lent = self.lent, None
        try:
            self.store.exchange(key or lent or LIVE)
            self.lent = key
        except (MemoryError, KeyError) as error:
            if lent is None:
                self._warn(f"the live weights were used, as better ones are out of reach: {error}")
                return
            self.store.restore(lent)  # the live state counts for more than the snapshot
            self.store.lost[lent] = str(error)

    def note_unfinished(self, history: SnapshotHistory) -> None:
        """After an exception, the history may list a snapshot that was never taken."""
        for key in history.keys() - {self.due}:
            if not self.store.holds(key):
                self.store.lost.setdefault(key, INTERRUPTED)

    def forget_all_but(self, keep: Collection[int]) -> None:
        self.store.lost.clear()
        with suppress(Exception):  # this may be the very work that has failed
            self.store.keep(keep)
        self.store.release_spare()


class BatchEvaluator:
    """Measures more of one step, for the policy. An observer has no actuator.

    Attributes:
        error: What an evaluation raised. It is no error of the policy's, so it must not be
            swallowed: the other ranks may be waiting in that pass.
    """

    def __init__(self, monitor: Monitor, actuator: Actuator | None, now: Measured) -> None:
        self._monitor, self._actuator, self._now = monitor, actuator, now
        self.error: Exception | None = None

    def losses(self, keys: Sequence[int]) -> dict[int, float] | None:
        return self._measure(self._actuator.compare, keys) if self._actuator else None

    def slope(self, change: float) -> float | None:
        return self._measure(self._actuator.slope, change) if self._actuator else None

    def gradient_norm(self) -> float:
        return self._measure(self._monitor.norm_now)

    def _measure(self, measure: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return measure(*arguments, self._now)
        except Exception as error:
            self.error = error
            raise
