"""The parts of one guarded run, and its log. The other modules of the engine work on these."""

from __future__ import annotations

import math
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from autoguard.act import interrupts
from autoguard.act.comparison import Comparison
from autoguard.act.salvage import SaveCheckpoint
from autoguard.act.scale import ScaleKeeper
from autoguard.act.snapshots import Snapshots
from autoguard.act.state import TrainingState
from autoguard.config import GuardConfig
from autoguard.decide.bounds import Bounds
from autoguard.decide.plan import Plan
from autoguard.decide.policy import Policy
from autoguard.diagnose.ids import IdCheck
from autoguard.diagnose.inspector import Inspector
from autoguard.engine.boundary import ErrorBoundary
from autoguard.engine.edits import TrainedWeights, UntrainedTensors
from autoguard.engine.optimizer_groups import OptimizerGroups
from autoguard.engine.window import Window
from autoguard.measure import shards
from autoguard.measure.backward import BackwardWatch
from autoguard.measure.gradients import Growth
from autoguard.measure.meter import Meter
from autoguard.measure.movement import Movement
from autoguard.measure.ranks import Ranks
from autoguard.predict.observation import Observation
from autoguard.record.recorder import Recorder
from autoguard.record.types import Decision

FastStep = tuple[float | None, float, list[float]]  # its loss, its norm and its learning rates


class KeptWeights(NamedTuple):
    step: int
    loss: float
    values: dict[int, Tensor]  # on the host, by the id of the live tensor


class Run:
    """Attributes:
    step: Attempts so far.
    process_group: The ranks that train the model; None for all.
    requests: Questions for the policy that wait for the first step, since a trainer loads its
        checkpoint after they were made.
    carried: A checkpoint's snapshot, until the first step.
    loaded_rates: A checkpoint's cut groups by their place: the saved rate and the scheduled one.
    """

    def __init__(self, config: GuardConfig, recorder: Recorder, process_group: Any) -> None:
        self.config, self.recorder, self.process_group = config, recorder, process_group
        self.step = 0
        self.policy = Policy(config)
        self.scale = ScaleKeeper()
        self.requests: list[tuple[Any, ...]] = []
        self.carried: dict[str, Any] | None = None
        self.resumed = False
        self.loaded_rates: dict[str, list[float]] = {}
        self.take_up(TrainingState())

    def take_up(self, state: TrainingState) -> None:
        """Makes everything that belongs to these models and optimizers."""
        self.state = state
        self.boundary = ErrorBoundary()
        self.first_step: int | None = None  # of this run or resume; None before and after it
        self.busy = 0  # above zero, a hook that fires is the guard's own doing

        # What the loop or the trainer has said.
        self.meter = Meter()
        self.window = Window(self.meter)
        self.place: dict[str, Any] = {}  # the epoch and the batch
        self.remaining = math.inf  # steps
        self.may_end_unseen = False  # nobody will tell the guard that the run is over
        self.save_checkpoint: SaveCheckpoint | None = None  # the trainer's way, for a stop
        self.folder: Path | None = None  # for a stop's files, if not beside the log
        self.saved_rates: dict[str, list[float]] = {}  # as `loaded_rates`, during a save

        # What watches the model.
        self.weights, self.untrained = TrainedWeights(state), UntrainedTensors(state)
        self.backward, self.movement, self.growth = BackwardWatch(), Movement(), Growth()
        self.inspector, self.ids = Inspector(state, self.config), IdCheck()
        self.groups = OptimizerGroups()
        self.save_hooks = ExitStack()
        self.replicated: list[Any] = []  # weak references to the DDP modules
        self.knows_of_bug = False  # a check has reported something, which may be one

        # The fast path.
        self.bounds: Bounds | None = None  # None sends the next step down the slow path
        self.fast_steps: list[FastStep] = []  # those that the policy has yet to hear of
        self.has_scheduler = False

        # The snapshots. There are none before the first step, and none for an observer.
        self.store: Snapshots | None = None
        self.comparison: Comparison | None = None
        self.before_update: Snapshots | None = None  # for LBFGS, which may spoil its own update
        self.due: int | None = None  # one that waits for every optimizer of its step
        self.lent: int | None = None  # one that stands in for the live state
        self.stale: set[int] = set()  # optimizers whose gradient is from replaced weights
        self.without_state: set[int] = set()  # those that have yet to make their first update
        self.weights_before_rise: KeptWeights | None = None
        self.told: set[str] = set()  # the setbacks that the log has named

    @property
    def ranks(self) -> Ranks:
        return self.meter.ranks

    @property
    def age(self) -> int:
        """The steps since the start, or the resume."""
        return 0 if self.first_step is None else self.step - self.first_step

    @property
    def replaying(self) -> bool:
        """The user's code is being run again, and what it tells the guard is to be ignored."""
        return self.comparison is not None and self.comparison.running

    @property
    def collective_boundary(self) -> ErrorBoundary | nullcontext[None]:
        """For work that communicates. A rank that left it out would leave the others waiting."""
        return self.boundary if self.ranks.size == 1 else nullcontext()

    def __enter__(self) -> None:
        """Inside `with run`, nothing interrupts: a signal or a Ctrl-C comes out at the end."""
        interrupts.hold()
        self.busy += 1

    def __exit__(self, *_: Any) -> None:
        self.busy -= 1
        interrupts.let_in()

    def join_ranks(self) -> None:
        """The process group may be made after the optimizer, so it is looked up late."""
        if self.first_step is None:
            device = next((param.device for param in self.state.optimized()), None)
            self.meter.ranks = Ranks(self.process_group, device=device)
            self.meter.flat_shards = shards.flat_shard_counts(self.state.models)
            self.recorder.leads = self.ranks.rank == 0

    def watch(self) -> None:
        """Begins to watch the tensors that the models and the optimizers have by now."""
        with self.boundary:
            self.weights.scan()
            self.untrained.scan()
            self.backward.watch(self.state.optimizers)

    def scan(self) -> None:
        """The same after a backward pass, which shows what trains and so must roll back."""
        with self.boundary:
            self.state.scan()
            if self.store is not None:
                self.store.backfill()
        self.watch()
        with self.boundary:
            self.movement.scan(self.state.optimizers, self.weights.tensors)

    def end_step(self, index: int) -> None:
        """Forgets what the loop has said of it."""
        self.meter.early_norms.pop(index, None)
        self.window.clear()
        self.backward.end_step()
        self.inspector.end_step()

    # The log.

    def notice(self, reason: str, message: str) -> None:
        """A warning about the set-up, which is no incident. Every rank must give the same."""
        self.log_here("warn", reason, message, {"notice": True})

    def log_here(self, action: str, reason: str, message: str, evidence: dict[str, Any]) -> None:
        fields: dict[str, Any] = {"action": action, "reason": reason, "message": message}
        self.log(Decision(step=self.step, evidence=evidence, **fields))

    def log(self, decision: Decision) -> None:
        with self.boundary:
            self.recorder.decide(replace(decision, **self.place))

    def publish(self, plan: Plan) -> None:
        """All of its decisions but a stop, which waits for its diagnosis."""
        for decision in plan.decisions[:-1] if plan.stop else plan.decisions:
            self.log(decision)
        while self.scale.changes:
            self.log_here("rescale", *self.scale.changes.pop(0))

    def record_metrics(self, seen: Observation) -> None:
        """Once the policy has judged that step."""
        known, limit = self.policy.run, self.policy.phases.clip_limit(seen.optimizer)
        row = seen.step, seen.loss, seen.grad_norm, known.risk, known.lr_cap.rate, limit
        self.recorder.measure(row)

    # Copies.

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like a resume: it knows what the guard has learnt, and has no snapshots."""
        kept = ("config", "step", "policy", "recorder", "scale", "state", "requests", "carried")
        # The default group cannot be copied, and is found again without being named.
        group = None if self.process_group is dist.group.WORLD else self.process_group
        return {**{name: getattr(self, name) for name in kept}, "process_group": group}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, resumed=False, loaded_rates={})
        self.take_up(self.state)
