"""One step's turn with the policy: what it may change in the state and the plan, and its record."""

from typing import Any

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide import messages
from autoguard.decide.budgets import Backoff, Budgets
from autoguard.decide.plan import Plan, Stop
from autoguard.decide.run_state import RunState
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.observation import Observation
from autoguard.predict.progress import Progress
from autoguard.predict.recent import Recent, Step
from autoguard.record.types import Decision


class Turn:
    """Attributes:
    recent: The statistics of the objective that is stepping.
    kind: What the step looks like.
    reason: What is being answered, for programs.
    why: The same, for people.
    """

    __slots__ = ("config", "kind", "plan", "reason", "recent", "run", "seen", "why")

    def __init__(self, config: GuardConfig, run: RunState, seen: Observation) -> None:
        self.config, self.run, self.seen, self.plan = config, run, seen, Plan()
        if seen.optimizer not in run.recents:
            run.recents[seen.optimizer] = Recent()
        self.recent, self.kind = run.recents[seen.optimizer], Step.NORMAL
        self.reason = self.why = ""

    @property
    def caution(self) -> float:
        return self.config.sensitivity**-0.5

    @property
    def is_over(self) -> bool:
        """The weights that it was about are gone."""
        return self.plan.restore is not None or self.plan.stop is not None

    def note(
        self, action: str, message: str, rate_before: float | None = None, **more: Any
    ) -> None:
        run, rate = self.run, self.run.ceiling.rate if self.run.ceiling.groups else None
        run.tried[action] = run.tried.get(action, 0) + 1
        decision = Decision(
            step=self.seen.step,
            action=action,
            reason=self.reason,
            message=message,
            evidence={**more, **messages.evidence(self.seen, self.recent, run)},
            lr_before=rate if rate_before is None else rate_before,
            lr_after=rate,
            clip_after=more.get("clipped_to"),
        )
        self.plan.decisions.append(decision)

    def notice(self, reason: str, message: str, action: str = "warn", **evidence: Any) -> None:
        """Of something that is no incident."""
        self.reason = reason
        self.note(action, message, notice=True, **evidence)

    def new_baseline(self) -> None:
        """Whatever level the loss has now is normal."""
        self.run.progress.begin_anew(self.run.budgets.updates)
        self.run.end_suspicion()

    def take_snapshot(self) -> None:
        """Of the state at the end of this step."""
        run, config, updates = self.run, self.config, self.run.budgets.updates
        most = min(config.snapshot_interval, max(config.max_rollback_steps // 2, 1))
        run.next_snapshot = updates + min(max(updates, t.BLOCK), most)
        keep = run.history.best() if run.incident else None
        if snapshot := run.new_snapshot(self.seen.step + 1, updates, keep):
            snapshot.probation, self.plan.snapshot = t.PROBATION, snapshot.key
            run.history.snapshots.append(snapshot)

    def begin_history(self) -> None:
        """Nothing goes back beyond the state as it is now, before this step's update."""
        run = self.run
        run.end_trial()
        self.new_baseline()
        run.history.snapshots = []
        if base := run.new_snapshot(self.seen.step, run.budgets.updates):
            base.good, self.plan.base, run.history.snapshots = True, base.key, [base]
        run.next_snapshot = min(run.next_snapshot, run.budgets.updates + t.BLOCK)

    def load(self, snapshot: Snapshot) -> None:
        """Its weights come back, and its statistics with them."""
        run, plan = self.run, self.plan
        plan.restore, plan.update, plan.left_to_scaler, plan.clip = snapshot.key, False, False, None
        run.budgets.updates, run.progress = snapshot.updates, snapshot.progress.copy()
        run.recents = {index: recent.copy() for index, recent in snapshot.recents.items()}
        run.next_snapshot = snapshot.updates + min(t.BLOCK, self.config.snapshot_interval)
        run.edit_pending, run.weight_norm, run.progress.waste = False, (0.0, 0), 0.0
        run.slopes = [slope for slope in run.slopes if slope is not None]
        run.history.forget_after(snapshot)
        run.end_suspicion()

    def stop(self, cause: str | None = None, spare_edit: bool = True) -> None:
        """`cause` is given where floats can tell it. An edit stays, unless it is at fault."""
        run, step = self.run, self.seen.step
        best = None if run.edit_pending and spare_edit else run.history.best()
        if run.trial and not run.trial.ahead and not run.edit_pending:
            best = run.history.rival or best
        share = len(run.budgets.recent_skips(step)) / min(step + 1, t.SKIP_WINDOW)
        facts: dict[str, Any] = {"lr": run.ceiling.rate, "skip_share": share}
        if best is not None:
            facts["to_step"] = best.step
            facts["discarded_steps"] = max(run.budgets.updates - best.updates, 0)
        self.note("stop", f"{self.why}; stopped the run", **facts)
        tried, restored = messages.remedies(run.tried), best.step if best else None
        self.plan.stop = Stop(self.reason, self.why, tried, cause, facts, restored)
        self.plan.update, self.plan.left_to_scaler = False, False
        self.plan.restore = best.key if best else None
        # Whoever resumes from the stop's checkpoint has mended something.
        self.start_afresh(best.updates if best else run.budgets.updates)

    def start_afresh(self, updates: int) -> None:
        run = self.run
        run.end_trial()
        run.end_suspicion()
        run.budgets, run.backoff = Budgets(updates=updates, furthest=updates), Backoff()
        run.recents, run.progress, run.tried, run.repeats = {}, Progress(since=updates), {}, 0
