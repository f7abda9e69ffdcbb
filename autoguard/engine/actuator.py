"""Carries out a plan on the tensors."""

import math
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from torch import Tensor

from autoguard import upstream
from autoguard.act import memory
from autoguard.act.comparison import Comparison, Recompute
from autoguard.act.scale import ScaleKeeper, Scaling
from autoguard.act.snapshots import Snapshots
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.plan import LIVE, Plan
from autoguard.decide.snapshot_history import SnapshotHistory
from autoguard.engine.monitor import Measured, Monitor
from autoguard.engine.resilience import OptionalWork, Task
from autoguard.measure import gradients

GIVE_WAY_EVERY = 8  # steps between looks at the GPU's spare memory
FIRST_UPDATES = 16  # in which every optimizer is expected to update; a critic may take five a turn


class Actuator:
    """Whatever moves a snapshot is collective.

    Attributes:
        stale: The optimizers whose coming gradient may be from weights that have been replaced.
        lent: The snapshot that stands in for the live state just now, during a save, say.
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
        self._before_update = Snapshots(state, "cuda", sys.maxsize, self._warn)
        self._interrupt: BaseException | None = None  # it broke into a copy, which was made again
        self._not_updated = set(range(len(state.optimizers)))
        self._updates = 0

    # Comparing.

    @property
    def can_compare(self) -> bool:
        return self._config.recompute and self.comparison.available

    def compare(self, keys: Sequence[int], now: Measured) -> dict[int, float] | None:
        """The batch's loss on each of these weights. None if it could not be had."""
        window = self._monitor.window
        in_part = len(window.recomputes) < now.micro_batches and LIVE not in keys
        sides = {key: partial(self.weights_of, key) for key in ((LIVE, *keys) if in_part else keys)}
        expected = () if window.error is None else (type(window.error),)
        losses = self.comparison.losses(window.recomputes, sides, expected)
        if losses is not None and in_part and (loss := now.seen.loss) is not None:
            live = losses[LIVE]
            if math.isfinite(live) and not abs(live) >= abs(loss) / now.micro_batches:
                return dict.fromkeys(sides, loss)  # the trouble is in a micro-batch that is gone
        return losses

    def only_live_weights_raise(self, again: Recompute, key: int, kind: type[Exception]) -> bool:
        return self.can_compare and self.comparison.only_live_weights_raise(
            again, partial(self.weights_of, key), kind
        )

    def weights_of(self, key: int) -> AbstractContextManager[Any]:
        return nullcontext() if key == LIVE else self.store.borrow(key)

    # Around the update.

    def before_update(
        self, plan: Plan, now: Measured, scaling: Scaling, history: SnapshotHistory
    ) -> None:
        if plan.stash is not None:
            self._snapshot(plan.stash, history.keys())
            plan.stash = None
        if plan.clip is not None:
            # Measured anew, as the user's own clipping may have been tighter.
            scale = None if scaling.grad_scale is None else now.reading.scale
            norm = float(self._monitor.meter.whole_norm(now.params)) / (scale or 1.0)
            if norm > plan.clip:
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

    def after_update(
        self, plan: Plan, now: Measured, applied: bool, history: SnapshotHistory
    ) -> None:
        """Or in its place."""
        seen = now.seen
        try:
            if not applied:
                self._withhold(seen.optimizer, now.params)
                self._attempt(Task.BUFFERS, self._put_back_buffers, seen.overflow)
            else:
                self._attempt(Task.BUFFERS, self._state.buffers.save)
                if plan.snapshot is not None:
                    self._monitor.note_snapshot(plan.snapshot, now)
        finally:
            if plan.stash or plan.restore or plan.snapshot or plan.stop:
                self.move_snapshots(plan, history, seen.optimizer)
        if seen.step % GIVE_WAY_EVERY == 0:
            self._attempt(Task.SNAPSHOTS, self.store.give_way)

    def reserve_when_due(self, updated: int, slots: int) -> bool:
        """Claims the snapshots' memory once each optimizer has made its state. True that once."""
        if not self._not_updated:
            return False
        self._updates += 1
        self._not_updated.discard(updated)
        if self._not_updated and self._updates < FIRST_UPDATES:
            return False
        self._not_updated.clear()
        self._attempt(Task.SNAPSHOTS, self.store.reserve, slots)
        return True

    def _withhold(self, index: int, params: Sequence[Tensor]) -> None:
        """Clears away what a step that is not applied has left behind."""
        upstream.mark_stepped(self._state.optimizers[index])
        # A model's gradients feed fp32 master copies, and would outlive the skip.
        owned = {id(p) for other in self._state.optimizers for p in gradients.parameters_of(other)}
        gradients.discard([*params, *(w for w in self._state.weights if id(w) not in owned)])

    def _put_back_buffers(self, overflow: bool) -> None:
        """The scaler's own skip leaves sound buffers alone, and so does the guard."""
        self._state.buffers.restore(only_spoiled=overflow)
        if overflow:
            self._state.buffers.save()

    # Snapshots.

    def move_snapshots(
        self, plan: Plan, history: SnapshotHistory, stepping: int | None = None
    ) -> None:
        """`stepping` is the optimizer whose step this is, if it is in one."""
        self._rewind(plan, history.keys(), stepping)
        if _is_rollback(plan):
            self._scale.restore()
        if plan.snapshot is not None:
            self._snapshot(plan.snapshot, history.keys())

    def lend(self, key: int | None) -> None:
        """Makes this snapshot the state, and keeps the live one until it is called with None."""
        if key == self.lent:
            return
        if (lent := self.lent) is not None:
            self.lent = None
            try:
                self.store.exchange(lent)
            except MemoryError:
                self.store.restore(lent)  # the live state counts for more than the snapshot
                self.store.lost.add(lent)
        if key is not None:
            try:
                self.store.exchange(key)
                self.lent = key
            except (MemoryError, KeyError) as error:
                self._warn(f"the live weights were used, as better ones are out of reach: {error}")

    def forget_unfinished(self, history: SnapshotHistory) -> None:
        """After an exception, the history may list a snapshot that was never taken."""
        keys, slots = history.keys(), history.slots
        missing = {key for key in keys if not self.store.holds(key)}
        if self._ranks.size > 1:
            self.store.lost.update(missing)  # the others hear of it at the next step
        elif missing:
            history.lose(missing)
            history.slots = slots  # memory was not the trouble
            self.store.lost.difference_update(missing)

    def forget_all_but(self, keep: Collection[int]) -> None:
        self.store.lost.clear()
        with suppress(Exception):  # this may be the very work that has failed
            self.store.keep(keep)
        self.store.release_spare()

    def raise_interrupt(self) -> None:
        """A Ctrl-C or the like that was held back until the work was whole."""
        interrupt = self._interrupt or self.comparison.interrupt
        self._interrupt = self.comparison.interrupt = None
        if interrupt is not None:
            raise interrupt

    def _snapshot(self, key: int, keep: Collection[int]) -> None:
        """One that fails is listed as lost, so that it is never trusted."""
        try:
            self.store.keep(keep)
            self.store.take(key)
        except Exception as error:
            self._warn(f"a snapshot could not be taken: {error!r}")
            self.store.lost.add(key)
        except BaseException as interrupt:
            self._interrupt = interrupt
            self.store.lost.discard(key)
            self._again(partial(self.store.take, key), interrupt)

    def _rewind(self, plan: Plan, keep: Collection[int], stepping: int | None) -> None:
        """Sets the live state aside and puts a snapshot back, as far as the plan asks."""
        if plan.stash is not None:
            self._snapshot(plan.stash, {*keep, plan.restore or LIVE})
            lost = any(self._ranks.gather(plan.stash in self.store.lost))
            if lost and not _is_rollback(plan):
                return  # a mere test is not worth the live weights
        if plan.restore is None:
            return
        restore = partial(self.store.restore, plan.restore)
        try:
            restore()
        except BaseException as error:
            self._again(restore, error)
            self._interrupt = None if isinstance(error, Exception) else error
        if stepping is not None:
            self.stale = set(range(len(self._state.optimizers))) - {stepping}

    def _again(self, copy: Callable[[], None], error: BaseException) -> None:
        if self._ranks.size > 1:  # the others have gone on, and would not join in
            raise error
        copy()


def _is_rollback(plan: Plan) -> bool:
    """Whether the plan's `restore` is for good, and not for a test."""
    return any(decision.action in ("rollback", "stop") for decision in plan.decisions)
