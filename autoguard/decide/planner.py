"""Writes one step's plan, and keeps the policy's books in line with it."""

import math
from dataclasses import replace
from typing import Any

from autoguard import thresholds as t
from autoguard.decide import messages
from autoguard.decide.actions import Finding
from autoguard.decide.budgets import Budgets
from autoguard.decide.context import StepContext
from autoguard.decide.divergence import DivergenceCheck
from autoguard.decide.phases import Phases
from autoguard.decide.phases.at_risk import AtRisk
from autoguard.decide.phases.cooldown import Cooldown
from autoguard.decide.plan import Plan, StopReport
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.progress import Progress
from autoguard.predict.recent import Step
from autoguard.record.text import number
from autoguard.record.types import Decision


class Planner:
    __slots__ = ("phases", "plan", "run", "step")

    def __init__(self, step: StepContext, phases: Phases) -> None:
        self.step, self.run, self.phases, self.plan = step, step.run, phases, Plan()

    @property
    def is_over(self) -> bool:
        """The weights that the step was about are gone."""
        return self.plan.restore is not None or self.plan.stop is not None

    def log(
        self, action: str, finding: Finding, rate_before: float | None = None, **more: Any
    ) -> None:
        run, rate = self.run, self.run.lr_cap.rate if self.run.lr_cap.groups else None
        run.tried[action] = run.tried.get(action, 0) + 1
        limit = self.phases.clip_limit(self.step.seen.optimizer)
        decision = Decision(
            step=self.step.seen.step,
            action=action,
            reason=finding.reason,
            message=finding.text,
            evidence={**more, **messages.evidence(self.step.seen, self.step.recent, run)},
            lr_before=rate if rate_before is None else rate_before,
            lr_after=rate,
            clip_before=limit,
            clip_after=limit,
        )
        self.plan.decisions.append(decision)

    def tighten_clip(self, limit: float) -> None:
        seen, phases = self.step.seen, self.phases
        hold = phases.healthy.next_hold(seen.step)
        phases.at_risk[seen.optimizer] = AtRisk(limit, hold, seen.step)

    def log_clip(self, finding: Finding, limit: float, **evidence: Any) -> None:
        done = finding.adding(f"; tightened the gradient clip to {number(limit)}")
        self.log("tighten_clip", done, clipped_to=limit, **evidence)
        self.plan.decisions[-1] = replace(self.plan.decisions[-1], clip_after=limit)
        self.phases.at_risk[self.step.seen.optimizer].logged = limit

    def loosen_clip(
        self, finding: Finding, limit: float | None = None, index: int | None = None
    ) -> None:
        """With no `limit`, it lets go. `index` is an optimizer's, by default the stepping one's."""
        seen, phases = self.step.seen, self.phases
        index = seen.optimizer if index is None else index
        if (at_risk := phases.at_risk.get(index)) is None:
            return
        if at_risk.logged is not None:
            done = "stopped clipping" if limit is None else f"raised the clip to {number(limit)}"
            self.log("loosen_clip", finding.adding(f"; {done}"))
            logged = self.plan.decisions.pop()
            self.plan.decisions.append(
                replace(logged, clip_before=at_risk.logged, clip_after=limit)
            )
            phases.healthy.last_hold, phases.healthy.released_at = at_risk.hold, seen.step
        if limit is not None:
            at_risk.limit = at_risk.logged = limit
            return
        del phases.at_risk[index]
        self.run.recents.get(index, self.step.recent).forget_spikes()
        self.run.trend_evidence = 0.0

    def let_go_of_clips(self, finding: Finding) -> None:
        for index in list(self.phases.at_risk):
            self.loosen_clip(finding, index=index)

    def put_back_clips(self, earlier: dict[int, AtRisk], finding: Finding) -> None:
        """Those that went with weights which have come back."""
        index = self.step.seen.optimizer
        if index not in earlier or earlier[index].logged is None:
            self.loosen_clip(finding)
        elif (limit := earlier[index].limit) > (self.phases.clip_limit(index) or math.inf):
            self.loosen_clip(finding, limit)
        elif limit != self.phases.clip_limit(index):
            earlier[index].logged = None  # so it is logged when it next changes a gradient
        self.phases.at_risk = earlier
        for at_risk in earlier.values():
            at_risk.calm_since = self.step.seen.step

    def skip(self, finding: Finding) -> None:
        step, budgets = self.step, self.run.budgets
        cause = "outlying_batches" if step.kind is Step.ABSURD else None
        if step.config.mode == "stop":
            self.stop(finding, cause)
            return
        self.plan.update = False
        budgets.skip(step.seen.step)
        self.log("skip", finding.adding("; skipped the step"))
        if len(budgets.skips) > int(step.config.max_skip_share * t.SKIP_WINDOW):
            window = min(step.seen.step + 1, t.SKIP_WINDOW)
            text = f"{len(budgets.skips)} of the last {window} steps had to be skipped"
            self.stop(Finding("skip_budget", text), cause)

    def new_baseline(self) -> None:
        """Whatever level the loss has now is normal."""
        self.run.progress.begin_anew(self.run.budgets.updates)
        self.phases.end_suspicion()

    def take_snapshot(self) -> None:
        """Of the state at the end of this step."""
        run, config, updates = self.run, self.step.config, self.run.budgets.updates
        most = min(config.snapshot_interval, max(config.max_rollback_steps // 2, 1))
        run.next_snapshot = updates + min(max(updates, t.BLOCK), most)
        keep = run.history.best() if self.phases.suspect else None
        if snapshot := run.new_snapshot(self.step.seen.step + 1, updates, keep):
            snapshot.probation, self.plan.snapshot = t.PROBATION, snapshot.key
            run.history.snapshots.append(snapshot)

    def begin_history(self) -> None:
        """Nothing goes back beyond the state as it is now, before this step's update."""
        run = self.run
        self.phases.end_trial(run.history)
        self.new_baseline()
        self.let_go_of_clips(Finding("new_baseline", "the model or its data was changed"))
        run.history.snapshots = []
        if base := run.new_snapshot(self.step.seen.step, run.budgets.updates):
            base.good, self.plan.base, run.history.snapshots = True, base.key, [base]
        run.next_snapshot = min(run.next_snapshot, run.budgets.updates + t.BLOCK)

    def within_reach(self, target: Snapshot) -> Snapshot | None:
        """It, or else the oldest snapshot that `max_rollback_steps` allows."""
        oldest = self.run.budgets.updates - self.step.config.max_rollback_steps
        nearer = (each for each in self.run.history.usable() if each.updates >= oldest)
        return target if target.updates >= oldest else next(nearer, None)

    def restore(self, snapshot: Snapshot) -> None:
        """Its weights come back, and its statistics with them."""
        run, plan = self.run, self.plan
        plan.restore, plan.update, plan.left_to_scaler, plan.clip = snapshot.key, False, False, None
        run.budgets.updates, run.progress = snapshot.updates, snapshot.progress.copy()
        run.progress.drift_without_progress = 0.0
        run.recents = {index: recent.copy() for index, recent in snapshot.recents.items()}
        run.next_snapshot = snapshot.updates + min(t.BLOCK, self.step.config.snapshot_interval)
        run.edit_size, run.weight_norm = 0.0, (0.0, 0)
        run.slopes = [slope for slope in run.slopes if slope is not None]
        run.trend, run.trend_evidence = None, 0.0
        run.history.forget_after(snapshot)
        self.phases.end_suspicion()

    def stop(self, finding: Finding, cause: str | None = None, spare_edit: bool = True) -> None:
        """`cause` is given where floats can tell it. An edit stays, unless it is at fault."""
        run, step, trial = self.run, self.step.seen.step, self.phases.trial
        best = None if run.edit_pending and spare_edit else run.history.best()
        if best is not None:  # beyond the limit only if nothing nearer is left
            best = self.within_reach(best) or best
        if trial and not trial.ahead and not run.edit_pending:
            best = run.history.pre_rollback_state or best
        share = len(run.budgets.recent_skips(step)) / min(step + 1, t.SKIP_WINDOW)
        facts: dict[str, Any] = {"lr": run.lr_cap.rate, "skip_share": share}
        if best is not None:
            facts["to_step"] = best.step
            facts["discarded_steps"] = max(run.budgets.updates - best.updates, 0)
        self.log("stop", finding.adding("; stopped the run"), **facts)
        tried, restored = messages.remedies(run.tried), best.step if best else None
        self.plan.stop = StopReport(finding.reason, finding.text, tried, cause, facts, restored)
        self.plan.update, self.plan.left_to_scaler = False, False
        self.plan.restore = best.key if best else None
        # Whoever resumes from the stop's checkpoint has mended something.
        self.start_afresh(best.updates if best else run.budgets.updates)

    def start_afresh(self, updates: int) -> None:
        run, phases = self.run, self.phases
        phases.end_trial(run.history)
        phases.end_suspicion()
        phases.at_risk, phases.divergence = {}, DivergenceCheck()
        phases.cooldown, run.budgets = Cooldown(), Budgets(updates=updates, furthest=updates)
        run.recents, run.progress, run.tried = {}, Progress(since=updates), {}
