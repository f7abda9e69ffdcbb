"""A guarded run's parts, and its life between steps: start, checkpoints, copies and the end."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.scale import ScaleKeeper
from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.modes import make_policy
from autoguard.diagnose import ids
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.inspector import Inspector, agree
from autoguard.engine import checkpoint, setups, startup
from autoguard.engine.actuator import Actuator
from autoguard.engine.journal import Journal
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.meter import Meter
from autoguard.measure.ranks import Ranks
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision

BAD_IDS = "an embedding was given an id outside its table"


class Run(ABC):
    """`Engine` adds the step."""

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
        self.scale = ScaleKeeper()
        self.process_group: Any = None
        # A framework's own way to write the checkpoint of a stop. Collective.
        self.save_checkpoint: Callable[[Path], Path | str | None] | None = None
        self.release()

    def release(self) -> None:
        """Lets go of the models, the optimizers and the snapshots."""
        self._take_up(TrainingState())

    def _take_up(self, state: TrainingState) -> None:
        self.state = state
        self.meter = Meter()
        self.inspector = Inspector(self.state, self.config)
        self.journal = Journal(self.recorder, self.state)
        self.actuator: Actuator | None = None  # None until the first step, and when observing
        self.ids = ids.IdCheck(self._on_bad_ids)
        self._bad_ids: Fault | None = None
        self._first_step: int | None = None
        self._versions: list[int] = []  # of the weights, when the buffers were last copied

    def new_optimizers(self) -> None:
        """What was learnt of the last run's loss and rates does not hold for another's."""
        self.policy = make_policy(self.config)

    def attach(self, optimizer: Optimizer, model: nn.Module | None) -> int:
        """Returns the optimizer's channel."""
        setups.check(optimizer, model)
        if model is not None and model not in self.state.models:
            self.ids.watch(model)
        self._versions += [upstream.version(param) for param in parameters_of(optimizer)[:1]]
        return self.state.add(optimizer, model)

    def register_state(self, name: str, extra: Stateful) -> None:
        self.state.register(name, extra)
        if self.actuator is not None:
            self.actuator.store.backfill()

    def finish(self, outcome: str = "finished") -> None:
        """Writes the summary and removes the hooks. A later step starts a new segment."""
        self.inspector.close()
        self.ids.remove()
        self.recorder.finish(self.step, outcome)
        self._versions = self._weight_versions()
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
        self._versions = self._weight_versions()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like a resume: it knows what the guard has learnt, and has no snapshots."""
        kept = ("config", "step", "policy", "recorder", "scale", "state")
        # The default group cannot be copied, and is found again without being named.
        group = None if self.process_group is dist.group.WORLD else self.process_group
        own = {name: getattr(self, name) for name in kept}
        return {**own, "process_group": group, "save_checkpoint": None}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        self._take_up(self.state)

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
        if self._versions != self._weight_versions():
            # Weights were loaded after the buffers were copied, so that copy is out of date.
            self.state.buffers.restore(only_spoiled=True)
            self.state.buffers.save()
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

    def _on_bad_ids(self, fault: Fault) -> bool:
        if Ranks(self.process_group).size > 1 and self.config.mode != "observe":
            self._bad_ids = fault  # raising here would leave the other ranks waiting
            return True
        if self._first_step is None:
            self.recorder.start(self.step, Ranks(self.process_group), self.config)
        self._halt(fault, BAD_IDS)
        return False

    def _weight_versions(self) -> list[int]:
        firsts = (parameters_of(optimizer)[:1] for optimizer in self.state.optimizers)
        return [upstream.version(param) for first in firsts for param in first]

    @abstractmethod
    def _halt(self, fault: Fault, situation: str) -> None:
        """Stops for a fault that no remedy can touch."""
