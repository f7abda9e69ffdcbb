"""What the policy remembers. It lives outside the snapshots, so that no retry is the same twice."""

from dataclasses import dataclass, field
from enum import IntEnum

from autoguard.decide.budgets import Budgets
from autoguard.decide.ceiling import Ceiling
from autoguard.decide.experiments import Hold, Incident, Trial
from autoguard.decide.ladder import State
from autoguard.decide.snapshot_history import SnapshotHistory
from autoguard.predict.predictor import Predictor


class Alert(IntEnum):
    """How far up the ladder a rising risk has led."""

    CALM = 0
    WARNED = 1
    TIGHTENED = 2


@dataclass(slots=True)
class Streak:
    """Steps in a row whose loss was absurd, or whose gradient was not finite.

    Attributes:
        blown_up: One of them had a finite loss that was far too high.
        old_weights_pass: The verdict of an experiment on these batches, once there is one.
    """

    steps: int = 0
    blown_up: bool = False
    old_weights_pass: bool | None = None


@dataclass(slots=True)
class OptimizerState:
    """One optimizer.

    Attributes:
        alert_since: The step of the last change of the alert.
        clip_norm: The tightened clip norm, if there is one.
        unusable: Overflows or batches with no targets, in a row. A few are harmless.
        nan_losses: Non-finite losses with finite gradients, in a row.
    """

    predictor: Predictor = field(default_factory=Predictor)
    ceiling: Ceiling = field(default_factory=Ceiling)
    alert: Alert = Alert.CALM
    alert_since: int = 0
    clip_norm: float | None = None
    streak: Streak = field(default_factory=Streak)
    unusable: int = 0
    nan_losses: int = 0


@dataclass(slots=True)
class LastRollback:
    """What the next rollback must know of the one before.

    Attributes:
        took: The steps that the trouble took to come.
        furthest: How far the run had come.
        repeats: Rollbacks in a row, with no progress between them.
        uncut: The rates before its cut, if it made one.
        cuts_are_futile: A cut has already made no difference to this trouble.
    """

    step: int
    took: int
    furthest: int
    repeats: int
    uncut: list[Ceiling] | None = None
    cuts_are_futile: bool = False


@dataclass(slots=True)
class RunState:
    """All of it.

    Attributes:
        adversarial: The optimizers have different losses, which may rise in a healthy run.
            None until two of them have been given one.
        stood_down_until: A step.
        calm_since: The step of the last heavy remedy, or of the last rise of a cap.
        next_snapshot: The count of updates at which one is due.
        next_check: No new incident has a comparison before this step.
        next_contest: No contest begins before this step.
        defended_rate: It beat the last remedy. That wait does not cover twice as much.
        rematch: A contest has been won, and the winner is to meet a still lower rate.
        edit_pending: The user has edited the model, and no usable step has followed yet.
        familiar_loss: The highest loss that a hold has put down to the data.
        expects_change: The user has announced a change, and no step has shown it yet.
        dead: In `observe` mode, the run went non-finite and has not come back.
        tried: How often each action was taken since the last long calm.
        said: What has happened at least once, of the things that count only the first time.
    """

    optimizers: list[OptimizerState] = field(default_factory=list)
    budgets: Budgets = field(default_factory=Budgets)
    history: SnapshotHistory = field(default_factory=SnapshotHistory)
    incident: Incident | None = None
    hold: Hold | None = None
    trial: Trial | None = None
    last_rollback: LastRollback | None = None
    adversarial: bool | None = None
    stood_down_until: int | None = None
    calm_since: int = 0
    next_snapshot: int = 0
    next_check: int = 0
    next_contest: int = 0
    defended_rate: float = 0.0
    rematch: bool = False
    edit_pending: bool = False
    familiar_loss: float | None = None
    expects_change: bool = False
    dead: bool = False
    tried: dict[str, int] = field(default_factory=dict)
    said: list[str] = field(default_factory=list)

    @property
    def state(self) -> State:
        if self.hold is not None:
            return State.HOLDING
        if self.trial is not None:
            return State.TESTING
        if self.stood_down_until is not None:
            return State.STOOD_DOWN
        return State.TRAINING if self.incident is None else State.WATCHING

    @property
    def predictors(self) -> list[Predictor]:
        return [optimizer.predictor for optimizer in self.optimizers]

    @property
    def lead(self) -> OptimizerState:
        """Where optimizers share one loss, the first that is given it speaks for all."""
        for optimizer in self.optimizers:
            if optimizer.predictor.assessment.has_loss:
                return optimizer
        return self.optimizers[0]

    def may_contest(self, step: int) -> bool:
        return step >= self.next_contest or 0 < 2 * self.defended_rate < self.lead.ceiling.rate

    def first_time(self, event: str) -> bool:
        if is_new := event not in self.said:
            self.said.append(event)
        return is_new

    def end_experiments(self) -> None:
        self.rematch = False
        self.incident = self.hold = self.trial = self.history.stash = None
        for optimizer in self.optimizers:
            optimizer.streak = Streak()
