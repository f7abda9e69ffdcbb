"""Carries out a plan on the tensors."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from autoguard import upstream
from autoguard.act import memory
from autoguard.act.snapshots import Snapshots
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.ledger import Ledger
from autoguard.decide.plan import Plan
from autoguard.measure import gradients
from autoguard.measure.meter import Meter


class Actuator:
    def __init__(
        self, state: TrainingState, meter: Meter, config: GuardConfig, warn: Callable[[str], None]
    ) -> None:
        gigabytes = config.snapshot_memory_gb
        if gigabytes is None:
            budget = memory.default_budget(meter.ranks.size)
        else:
            budget = int(gigabytes * memory.GIB)
        self.store = Snapshots(state, config.snapshot_device, budget, warn)
        self._before_update = Snapshots(state, "cuda", sys.maxsize, warn)
        self._state = state
        self._meter = meter
        # Channels whose coming gradient may be from weights that have since been replaced.
        self.stale: set[int] = set()

    def snapshot(self, key: int, ledger: Ledger) -> None:
        self.store.keep(ledger.keys())
        self.store.take(key)

    def rewind(self, plan: Plan, ledger: Ledger, channel: int) -> None:
        if plan.stash is not None:
            self.snapshot(plan.stash, ledger)
        if plan.restore is not None:
            self.store.restore(plan.restore)
            self.stale = set(range(len(self._state.optimizers))) - {channel}

    def clip(self, params: Sequence[Tensor], limit: float, scale: float) -> None:
        """Collective. It measures anew, as the user's own clipping may have been tighter."""
        norm = float(self._meter.whole_norm(params)) / scale
        if norm > limit:
            gradients.multiply(params, limit / norm)

    def withhold(self, channel: int, params: Sequence[Tensor], overflow: bool) -> None:
        """Clears away what a step that is not applied has left behind."""
        # The scaler's own skip leaves sound buffers alone, and so does the guard.
        self._state.buffers.restore(only_spoiled=overflow)
        if overflow:
            self._state.buffers.save()
        upstream.mark_stepped(self._state.optimizers[channel])
        # A model's gradients feed fp32 master copies, and would outlive the skip.
        owned = {id(p) for other in self._state.optimizers for p in gradients.parameters_of(other)}
        gradients.discard([*params, *(w for w in self._state.weights if id(w) not in owned)])

    def try_update(self, update: Callable[[], Any], is_sound: Callable[[], bool]) -> bool:
        """For LBFGS, whose later evaluations of the closure cannot be checked beforehand."""
        self._before_update.keep(())
        self._before_update.take(0)
        self._before_update.finish()
        update()
        if is_sound():
            return True
        self._before_update.restore(0)
        return False
