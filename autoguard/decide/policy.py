"""The policy's one door. `decide` is the whole flow of a step."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide import edits, forecast, gate, loss_check, messages, rollback, stored
from autoguard.decide.actions import (
    Action,
    Finding,
    Log,
    LoosenClip,
    Rebaseline,
    notice,
)
from autoguard.decide.bounds import Bounds, bounds_after
from autoguard.decide.context import Evaluator, StepContext
from autoguard.decide.divergence import DivergenceCheck
from autoguard.decide.phases import Phases
from autoguard.decide.plan import Plan
from autoguard.decide.planner import Planner
from autoguard.decide.respond import respond
from autoguard.decide.run_state import RunState
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory
from autoguard.predict.observation import Observation
from autoguard.predict.progress import Block, per_rate
from autoguard.predict.recent import Recent, Step
from autoguard.record.types import Decision

HEAVY = frozenset({"lower_lr", "rollback", "stop"})


class Policy:
    """Gives a plan for each step.

    Args:
        config: The settings.
        saved: What `export` gave, to resume from.
    """

    def __init__(self, config: GuardConfig, saved: Mapping[str, Any] | None = None) -> None:
        self._config = config
        self.run, self.phases = (RunState(), Phases()) if saved is None else stored.load(saved)
        if config.mode == "stop" or config.clip_at_risk is None:  # perhaps only since the resume
            self.phases.at_risk.clear()
            if self.phases.trial is not None:
                self.phases.trial.at_risk.clear()
        self.run.dead &= config.mode == "observe"
        self._resumed = saved is not None
        self._failed_snapshots = 0
        self._rate_sums: list[float] = []  # over the updates of this block
        self._summed = 0
        self._last = self._between_steps(0)

    # What the engine asks at each step.

    def decide(self, seen: Observation, evaluator: Evaluator | None = None) -> Plan:
        """`evaluator` is only used during the call."""
        step = StepContext(self._config, self.run, seen, evaluator)
        self._last = planner = Planner(step, self.phases)
        if not math.isfinite(sum(seen.rates)):
            step.kind = Step.NON_FINITE
            planner.skip(Finding("non_finite_lr", "the learning rate was not finite"))
            return self._as_mode_allows(planner)
        edits.notice_new_stage(planner)
        self.run.lr_cap.follow(seen.rates, seen.has_scheduler)
        try:
            if not self.run.dead or seen.is_finite:
                self.run.dead = False
                self._answer(step, planner)
        finally:
            step.evaluator = None  # it holds the batch, and cannot be copied
        return self._as_mode_allows(planner)

    def bounds(self) -> Bounds | None:
        """Steps within them may be applied unasked. Give them to `accept` afterwards."""
        return bounds_after(self._last.step, self.phases)

    def accept(self, seen: Observation) -> list[Decision]:
        """As `decide`, for a step within the bounds. The gate would have nothing to say of it."""
        step = StepContext(self._config, self.run, seen)
        self._last = planner = Planner(step, self.phases)
        self.run.lr_cap.follow(seen.rates, seen.has_scheduler)
        if step.recent.age % t.STRIDE == 0 or step.recent.age % t.FEW == 0:
            self._ask_phases(step, planner)
        self._answer_risk(step, planner)
        self._advance(step, planner)
        return planner.plan.decisions and self._as_mode_allows(planner).decisions

    def retract(self, plan: Plan) -> None:
        """The update went non-finite while it ran, and the engine has taken it back."""
        planner = self._last
        planner.plan, planner.step.kind = plan, Step.NON_FINITE
        self.run.budgets.updates -= 1
        planner.skip(Finding("non_finite", "the update itself made a non-finite value"))

    @property
    def history(self) -> SnapshotHistory:
        return self.run.history

    @property
    def cut(self) -> float | None:
        """The least share of a scheduled rate that is in use, while a cut is in force."""
        return share if (share := min(self.run.lr_cap.scales, default=1.0)) < 1 else None

    @property
    def audit_due(self) -> bool:
        """The state is checked before a snapshot of it is trusted, and after an absurd step."""
        snapshot = self.run.history.on_probation()
        is_last_step = snapshot is not None and snapshot.probation == 1
        return is_last_step or self._last.step.kind is Step.ABSURD

    @property
    def relative_updates_due(self) -> bool:
        run = self.run
        return run.updates_left_in_block <= 0 or (run.budgets.updates > 0 and not run.update_per_lr)

    @property
    def may_probe(self) -> bool:
        """The coming step's loss may have its slope measured."""
        run, phases = self.run, self.phases
        if len(run.slopes) >= t.READINGS:
            return False
        in_doubt = phases.healthy.too_fast or phases.suspect or phases.cooldown.is_guess
        return bool(in_doubt or run.slopes) or run.expected_update > t.FAR

    @property
    def overflows_persist(self) -> bool:
        return any(each.unusable > t.LONGEST_STREAK // 2 for each in self.run.recents.values())

    # What it asks between steps.

    def begin(self, step: int, carried: tuple[int, int] | None = None) -> list[int]:
        """At a start or a resume. Returns the keys of a checkpoint's snapshot, and of the first.

        `carried` is the step and the count of updates of the former, if there is one.
        """
        run, phases = self.run, self.phases
        phases.end_suspicion()
        run.history, run.edit_size = SnapshotHistory(last_key=run.history.last_key), 0.0
        run.next_snapshot = run.next_snapshot or min(t.BLOCK, self._config.snapshot_interval)
        if phases.trial and carried:
            run.history.pre_rollback_state, carried = run.new_snapshot(*carried), None
        else:
            phases.end_trial(run.history)
        for place in filter(None, (carried, (step, run.budgets.updates))):
            snapshot = run.new_snapshot(*place)
            assert snapshot is not None
            snapshot.probation = t.PROBATION if run.history.snapshots else 0
            snapshot.good, snapshot.is_loaded = not snapshot.probation, place[0] == step > 0
            run.history.snapshots.append(snapshot)
        return sorted(run.history.keys())

    def adopt_cut(self, step: int, group: int, rate: float) -> None:
        """At a resume of which only that is known: this parameter group was cut to this rate."""
        self.run.lr_cap.adopt_cap(group, rate)
        self.phases.cooldown.begin(step)

    def note_edit(self, size: float = math.inf) -> None:
        """Something has written to the weights, by `size` times the last update."""
        self.run.edit_size = max(self.run.edit_size, size)

    def lose(self, keys: Collection[int], for_good: bool) -> None:
        """These snapshots were not taken. `for_good` says that no more than the rest will fit."""
        run = self.run
        run.history.lose(keys)
        if for_good:
            run.history.slots = len(run.history.keys())
        else:
            soon = run.budgets.updates + self._failed_snapshots**2
            run.next_snapshot = min(run.next_snapshot, soon)
            self._failed_snapshots += 1

    def halt(self, step: int, cause: str, situation: str) -> Plan:
        """Stops for a fault that the engine found by itself."""
        planner = self._between_steps(step)
        planner.stop(Finding(cause, situation))
        return planner.plan

    def expect_change(self, step: int, reason: str) -> Plan:
        planner, run = self._between_steps(step), self.run
        # The change may be in the weights already.
        rollback.cut_trial_short(planner, restore=False, event="your code changed the run")
        planner.begin_history()
        run.expects_change, run.slopes, run.cannot_judge = True, [], False
        self.phases.divergence = DivergenceCheck()
        message = f"a change was announced ({reason}); what follows is the new normal"
        respond(planner, [notice("expected_change", message, "rebaseline")])
        return self._as_mode_allows(planner)

    def lift_cut(self, step: int) -> Plan:
        planner, lr_cap = self._between_steps(step), self.run.lr_cap
        if lr_cap.cap is not None:
            before = lr_cap.rate
            lr_cap.lift()
            self.phases.cooldown.is_guess = False
            if self.phases.trial is not None:  # or losing it would bring an earlier cut back
                self.phases.trial.lr_cap.lift()
            lifted = Finding("by_request", "lifted the cut of the learning rate, as was asked")
            planner.log("relax", lifted, before)
        return planner.plan

    def finish(self, step: int, touched: bool) -> Plan:
        """Undoes proven damage, unless the weights were `touched` after the last step."""
        planner, better = self._between_steps(step), self._proven_better()
        rollback.cut_trial_short(planner, restore=not touched, event="the run ended")
        if better is not None and not (touched or planner.is_over):
            rollback.undo_at_end(planner, better)
        return self._as_mode_allows(planner)

    def give_up_trial(self, step: int, touched: bool) -> Plan:
        planner = self._between_steps(step)
        rollback.cut_trial_short(planner, restore=not touched, event="the script saved or ended")
        return self._as_mode_allows(planner)

    def best_known_snapshot(self) -> Snapshot | None:
        """One that is better than the live state just now. It changes nothing."""
        if (trial := self.phases.trial) and not trial.ahead:
            return self.history.pre_rollback_state
        return self._proven_better()

    def worth_carrying(self, sudden_update: bool = False) -> Snapshot | None:
        """In an incident, or at the first sign of one, the snapshot that a resume may need."""
        step, progress = self._last.step, self.run.progress
        loss = step.seen.loss or 0.0
        is_high = loss > self.phases.healthy.jumped_loss(step)
        is_absurd = step.kind is Step.ABSURD or loss > t.ABSURD * abs(step.recent.first or math.inf)
        rate_has_leapt = t.CUT * self.run.lr_cap.rate > progress.proven_rate > 0
        troubled = is_high or is_absurd or rate_has_leapt or sudden_update or self.phases.suspect
        return self.best_known_snapshot() or (self.history.best() if troubled else None)

    def export(self, as_best_known: bool = False) -> dict[str, Any]:
        """As builtins; as of the live state, or of the best known snapshot."""
        run, phases = self.run, self.phases
        if as_best_known and (better := self.best_known_snapshot()):
            budgets = replace(run.budgets, updates=better.updates)
            run = replace(run, recents=better.recents, progress=better.progress, budgets=budgets)
            if phases.trial and better is run.history.pre_rollback_state:
                run.lr_cap, cooldown = phases.trial.lr_cap, replace(phases.cooldown, is_guess=False)
                phases = replace(phases, at_risk=phases.trial.at_risk, cooldown=cooldown)
            phases = replace(phases, trial=None)
        return stored.dump(run, phases)

    # The flow of a step.

    def _answer(self, step: StepContext, planner: Planner) -> None:
        run, seen = self.run, step.seen
        respond(planner, self._take_in(step))
        respond(planner, gate.check_state(step))
        if not planner.is_over:
            respond(planner, gate.check_step(step, self.phases))
        if not planner.is_over and step.kind is not Step.NORMAL:
            respond(planner, gate.hold_back(step))
        if not planner.plan.update:
            return
        if (run.edit_pending or run.expects_change) and step.kind is not Step.ABSURD:
            edits.judge(planner)
        if seen.optimizer == run.lead and step.kind is not Step.NAN_LOSS:
            self._ask_phases(step, planner)
        if planner.plan.update:
            self._answer_risk(step, planner)
            self._advance(step, planner)

    def _take_in(self, step: StepContext) -> list[Action]:
        """What the user has changed, and what was measured of the weights."""
        run, seen, lr_cap = self.run, step.seen, self.run.lr_cap
        actions: list[Action] = []
        if self._resumed and lr_cap.cap is not None and self.cut:
            held = f"a cut from before the resume is in force: it has {messages.cut(lr_cap)}"
            actions.append(notice("cut_in_force", f"{held}. lift_cut() ends it"))
        self._resumed = False
        if (lowest := min(seen.rates, default=0.0)) < 0 and run.first_time("negative_lr"):
            what = f"the learning rate is negative ({lowest:.3g})"
            message = f"{what}, as when a decay is stepped past its end; held it at zero"
            actions.append(Log("warn", Finding("negative_lr", message)))
        if seen.loss is not None:
            run.last_turns[seen.optimizer] = seen.step
            if seen.step - run.last_turns.get(run.lead, -t.HISTORY) >= t.HISTORY:
                run.lead = seen.optimizer
        if seen.regrouped:
            actions.append(LoosenClip(Finding("regrouped", "more parameters are trained"), None))
            step.recent.forget_norms()
            run.weight_norm, run.progress.history_buckets = (0.0, 0), []
        if run.expects_change and seen.is_finite:
            # One batch of a converged run says little of how large a loss or a norm may be.
            first = max(step.untrained_loss, seen.loss or 0.0, key=abs) or None
            step.recent = Recent(step.recent.age, first, peak=step.recent.usual_norm)
            run.recents, run.weight_norm = {seen.optimizer: step.recent}, (0.0, 0)
        if seen.decay > t.DECAY_RISE * (seen.decay if run.decay is None else run.decay):
            actions.append(Rebaseline())  # more regularisation costs training loss, on purpose
            run.decay = seen.decay
        elif run.progress.best is None or run.decay is None:
            run.decay = seen.decay
        if not (run.update_per_lr or seen.corrupt) and max(seen.relative_updates, default=0) > 0:
            first_block = [t.FIRST_MOVE * size for size in seen.relative_updates]
            run.update_per_lr = per_rate(first_block, self._rate_sums)
        return actions

    def _ask_phases(self, step: StepContext, planner: Planner) -> None:
        """Each in turn, until one replaces the weights."""
        phases, recent = self.phases, step.recent
        if self.run.expected_update > t.FAR:
            loss_check.read_slope(step)  # before such a rate has ruined the weights
        if phases.healthy.too_fast:
            respond(planner, phases.healthy.answer_too_fast(step))
        if self.run.updates_left_in_block <= 0 and not planner.is_over:
            self._end_block(step, planner)
        if phases.trial is not None and not planner.is_over:
            respond(planner, phases.trial.review(step))
        if phases.cooldown.is_guess and not (phases.trial or phases.suspect or planner.is_over):
            respond(planner, phases.cooldown.test_cut(step))
        if recent.age % t.STRIDE == 0 and not planner.is_over:
            respond(planner, phases.divergence.review(step))
        if planner.is_over:
            return
        if recent.age % t.FEW == 0:
            forecast.measure_trend(step)
        is_due = recent.age % t.STRIDE == 0
        if is_due and phases.suspect is None:
            respond(planner, phases.healthy.check_loss(step))
            if phases.suspect is not None:
                edits.explain_high_loss(planner)
        # Rare batches may hold most of the loss, so none of those is passed over.
        if phases.suspect and (is_due or recent.spans(step.seen.loss or 0.0) > t.ABSURD):
            respond(planner, phases.suspect.review(step, phases.cooldown.allows_trial(step)))

    def _end_block(self, step: StepContext, planner: Planner) -> None:
        run, phases, progress = self.run, self.phases, self.run.progress
        recent, updates, sizes = step.recent, run.budgets.updates, step.seen.relative_updates
        rates = [total / max(self._summed, 1) for total in self._rate_sums] or run.lr_cap.rates
        self._rate_sums, self._summed = [], 0
        at_risk = phases.at_risk.get(step.seen.optimizer)
        run.slowdown = at_risk.slowdown(step) if at_risk else 1.0
        # A rate that worked under the clip has not worked. Beyond this share, the norm has grown.
        rates = [rate * max(1 / run.slowdown, t.TIGHTEST) for rate in rates]
        progress.add(Block(updates, recent.level, recent.noise, recent.norm, rates, sizes))
        if updates == t.BLOCK and sizes and "lower_lr" not in run.tried:
            run.update_per_lr = per_rate(sizes, rates)
        progress.note_drift(step.untrained_loss, run.slowdown)
        phases.healthy.note_block(step, is_suspect=phases.suspect is not None)
        if not (phases.suspect or phases.trial):
            is_calm = phases.cooldown.is_over(step.seen.step) and not phases.at_risk
            if is_calm and run.lr_cap.cap is None and not run.budgets.recent_skips(step.seen.step):
                run.tried = {}
            respond(planner, phases.cooldown.ease_cut(step))

    def _answer_risk(self, step: StepContext, planner: Planner) -> None:
        phases = self.phases
        respond(planner, forecast.assess(step, phases))
        if at_risk := phases.at_risk.get(step.seen.optimizer):
            is_calm = forecast.is_low(step) and phases.suspect is None
            respond(planner, at_risk.review(step, is_calm))

    def _advance(self, step: StepContext, planner: Planner) -> None:
        """An update goes ahead."""
        run, snapshot = self.run, self.run.history.on_probation()
        step.recent.accept(step.seen)
        run.budgets.advance()
        self._rate_sums = [
            a + b for a, b in zip_longest(self._rate_sums, run.lr_cap.rates, fillvalue=0.0)
        ]
        self._summed += 1
        if step.kind is Step.ABSURD:
            return
        if snapshot is not None:
            snapshot.probation -= 1
            best, snapshot.block = run.progress.best, next(reversed(run.progress.blocks), None)
            snapshot.good = not (snapshot.probation or self.phases.suspect) and (
                best is None or step.recent.latest <= best.loss + best.noise
            )
        elif run.budgets.updates >= run.next_snapshot:
            planner.take_snapshot()

    def _proven_better(self) -> Snapshot | None:
        suspect = self.phases.suspect
        if any(recent.blamed for recent in self.run.recents.values()):
            return self.phases.sound_snapshot(self.history)
        return self.history.best() if suspect and suspect.is_damage else None

    def _as_mode_allows(self, planner: Planner) -> Plan:
        """An observer cannot know how the run would have answered a remedy.

        So it reports each incident up to its first heavy one, and takes what follows as normal.
        """
        plan, run, seen = planner.plan, self.run, planner.step.seen
        if plan.restore is not None:
            self._rate_sums, self._summed = [], 0
        if self._config.mode != "observe":
            return plan
        if not plan.decisions:
            return Plan()
        if any(decision.action in HEAVY for decision in plan.decisions):
            cooldown, first = self.phases.cooldown, planner.step.recent.first
            planner.start_afresh(run.budgets.furthest)
            run.recents[seen.optimizer] = Recent(first=first)
            run.lr_cap.lift()
            run.dead, self.phases.cooldown = (
                not seen.is_finite,
                replace(cooldown, repeats=0, is_guess=False),
            )
            self.phases.cooldown.begin(seen.step, lost_at=run.lr_cap.rate)
            self.begin(seen.step + 1)
        return Plan(decisions=[replace(decision, applied=False) for decision in plan.decisions])

    def _between_steps(self, step: int) -> Planner:
        seen = Observation(step, None, None, optimizer=self.run.lead)
        return Planner(StepContext(self._config, self.run, seen), self.phases)
