"""Turns each observation into findings, and answers each as the ladder says."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide import causes, cuts, findings, messages, stored
from autoguard.decide.ladder import IN_STOP_MODE, REMEDIES, Finding, Remedy
from autoguard.decide.plan import Plan
from autoguard.decide.remedies import Remedies
from autoguard.decide.run_state import OptimizerState, RunState
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory
from autoguard.predict.assessment import BAD_STATE, Step
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor

HEAVY = frozenset({"lower_lr", "rollback", "stop"})
# These come with their words, from the remedy that ran into them.
ALREADY_EXPLAINED = (Finding.FAULT_PERSISTS, Finding.NO_CURE)


class Policy:
    """For each step call `decide`, and then `hear` for as long as the plan asks for a comparison.

    Args:
        config: The settings.
        saved: What `export` gave, to resume from.
    """

    def __init__(self, config: GuardConfig, saved: Mapping[str, Any] | None = None) -> None:
        self._config = config
        self._caution = config.sensitivity**-0.5
        self.run = RunState() if saved is None else stored.load(saved, self._caution)
        self._resumed = saved is not None
        self._findings: list[Finding] = []
        self._carried: list[Snapshot] = []
        self._failed_snapshots = 0
        self._step = self._open(Observation(0, None, None))

    # What the engine asks at each step.

    def decide(self, seen: Observation) -> Plan:
        last = self._step.seen
        self._step = step = self._open(seen)
        if self.run.adversarial is None and seen.optimizer != last.optimizer:
            known = all(each.loss is not None and each.is_finite for each in (seen, last))
            self.run.adversarial = seen.loss != last.loss if known else None
        if self.run.dead and not seen.is_finite:
            return step.plan
        self.run.dead = False
        self._remark()
        hold = self.run.hold
        self._findings = findings.in_step(step) if hold is None else findings.in_hold(step, hold)
        return self._answer()

    def hear(self, losses: Mapping[int, float] | None) -> Plan:
        """The batch's loss on each of `plan.compare`; None if it could not be had."""
        step = self._step
        old_key, step.plan.compare = step.plan.compare[-1], ()
        if losses is None:
            step.seen.can_compare = False
            finding = step.compare()
        else:
            finding = findings.in_comparison(step, losses, old_key)
        self._findings[:0] = [] if finding is None else [finding]
        return self._answer()

    def retract(self, seen: Observation, plan: Plan) -> Plan:
        """The update went non-finite while it ran, and the engine has taken it back."""
        step = self._step
        step.plan, step.kind, step.reason = plan, Step.NON_FINITE, "non_finite"
        step.why = "the update itself made a non-finite value"
        self.run.budgets.updates -= 1
        if self._config.mode == "stop" or step.skip() is not None:
            step.stop()
        return plan

    @property
    def history(self) -> SnapshotHistory:
        return self.run.history

    @property
    def risk(self) -> float:
        """After a rollback, that of the step which led to it, until the next."""
        now = [each.predictor.assessment.risk for each in self.run.optimizers]
        return max(self._step.risk_left_behind, *now)

    @property
    def rate(self) -> float:
        """The effective rate of the optimizer that stepped last."""
        return self._step.own.ceiling.rate

    @property
    def clip_norm(self) -> float | None:
        return self._step.own.clip_norm

    def scales_of(self, optimizer: int) -> list[float]:
        """What to multiply each of its groups' rates by; empty if there is no cut."""
        return self._optimizer(optimizer).ceiling.scales

    @property
    def cut(self) -> float | None:
        """The least share of a scheduled rate that is in use, while a cut is in force."""
        return min((s for each in self.run.optimizers for s in each.ceiling.scales), default=None)

    @property
    def audit_due(self) -> bool:
        """The state is checked before a snapshot of it is trusted, and after a wild step."""
        snapshot = self.run.history.on_probation()
        wild = self._step.kind is Step.WILD or self._step.kind is Step.OUTLIER
        return wild or (snapshot is not None and snapshot.probation == 1)

    @property
    def sample_due(self) -> bool:
        return self._step.own.predictor.sample_due

    @property
    def edit_pending(self) -> bool:
        return self.run.edit_pending

    @property
    def overflows_persist(self) -> bool:
        return any(each.unusable > t.LONGEST_STREAK // 2 for each in self.run.optimizers)

    # What it asks between steps.

    def begin(self, step: int, optimizers: int = 1) -> int | None:
        """At a start or a resume. Returns the key of the first snapshot."""
        run = self.run
        self._optimizer(optimizers - 1)
        run.end_experiments()
        run.history = SnapshotHistory(snapshots=self._carried, last_key=run.history.last_key)
        run.edit_pending, self._carried = False, []
        run.next_snapshot = run.next_snapshot or min(
            2 * t.PROBATION, self._config.snapshot_interval
        )
        if (first := run.history.add(step, run.budgets.updates, run.predictors)) is None:
            return None
        first.probation = t.PROBATION if run.history.snapshots else 0  # if there is a better one
        run.history.snapshots.append(first)
        return first.key

    def carry_over(self, step: int, updates: int) -> int | None:
        """Before `begin`, at a resume: the checkpoint holds an older snapshot. Returns its key."""
        carried = self.run.history.add(step, updates, self.run.predictors)
        if carried is not None:
            carried.good, self._carried = True, [carried]
        return carried.key if carried else None

    def note_edit(self) -> None:
        self.run.edit_pending = True

    def lose(self, keys: Collection[int], for_good: bool) -> None:
        """These snapshots were not taken. `for_good` says that no more than the rest will fit."""
        history = self.run.history
        history.lose(keys)
        if for_good:
            history.slots = len(history.keys())
        else:
            soon = self.run.budgets.updates + self._failed_snapshots**2
            self.run.next_snapshot = min(self.run.next_snapshot, soon)
            self._failed_snapshots += 1

    def halt(self, step: int, cause: str, situation: str) -> Plan:
        """Stops for a fault that the engine found by itself."""
        remedies = self._between_steps(step, cause, situation)
        remedies.stop()
        return remedies.plan

    def expect_change(self, step: int, reason: str) -> Plan:
        remedies = self._between_steps(step, "expected_change", reason)
        if not self.run.edit_pending:
            self._settle_experiment(remedies)
        remedies.begin_history()
        self.run.expects_change = True
        remedies.reason = "expected_change"
        message = f"a change was announced ({reason}); what follows is the new normal"
        remedies.note("rebaseline", message, notice=True)
        return self._as_mode_allows(remedies)

    def lift_cut(self, step: int) -> Plan:
        remedies = self._between_steps(step, "by_request", "")
        if any(each.ceiling.cap is not None for each in self.run.optimizers):
            for each in self.run.optimizers:
                each.ceiling.lift()
                each.predictor.forget_rates()
            remedies.note("relax", "lifted the cut of the learning rate, as was asked")
        return remedies.plan

    def finish(self, step: int, touched: bool) -> Plan:
        """Undoes proven damage, unless the weights were `touched` after the last step."""
        remedies = self._between_steps(step, "run_ended", "the run ended with damaged weights")
        proven = self._step.own.streak.old_weights_pass or self.run.stood_down_until is not None
        better = self._better() if proven else None
        if not (touched or self._settle_experiment(remedies)) and better is not None:
            remedies.restore_for_good(better)
        now = self.run.lead.predictor.assessment
        judged = now.has_loss and now.age >= t.YOUNG and not (now.signed or self.run.adversarial)
        stuck = now.untrained - now.recent.loss < t.CLEAR_WIN * abs(now.untrained)
        comparable = "data_changed" not in self.run.said and not now.has_learnt
        if judged and stuck and comparable and self.run.first_time(Finding.NOT_LEARNING.value):
            remedies.explain(Finding.NOT_LEARNING)
            remedies.note("warn", remedies.why, notice=True)
        return self._as_mode_allows(remedies)

    def vouched(self) -> Snapshot | None:
        """A snapshot that is better than the live state just now. It changes nothing."""
        return self._set_aside() or self._better()

    def worth_carrying(self) -> Snapshot | None:
        """In an incident, the snapshot that a resumed run may want to go back to."""
        run = self.run
        troubled = run.incident is not None or self._step.own.streak.blown_up
        return self._set_aside() or (run.history.best() if troubled else None)

    def export(self, as_vouched: bool = False) -> dict[str, Any]:
        """As builtins; as of the live state, or of the one that is vouched for."""
        run, better = self.run, self.vouched() if as_vouched else None
        if better is None:
            return stored.dump(run)
        optimizers = []
        for index, each in enumerate(run.optimizers):
            ceiling = each.ceiling.copy()
            if run.trial is not None and better is run.history.stash:
                ceiling.go_back_to(run.trial.ceilings[index])
            predictor = better.predictors[index] if index < len(better.predictors) else Predictor()
            optimizers.append(OptimizerState(predictor, ceiling))
        budgets = replace(run.budgets, updates=better.updates)
        return stored.dump(replace(run, optimizers=optimizers, budgets=budgets))

    # From findings to a plan.

    def _answer(self) -> Plan:
        step, queue = self._step, self._findings
        plan = step.plan
        while queue and not plan.compare:
            finding = queue.pop(0)
            if (remedy := self._remedy(finding)) is None:
                continue
            if finding not in ALREADY_EXPLAINED:
                step.explain(finding)
            if remedy is Remedy.STOP and finding is not Finding.FAULT_PERSISTS:
                step.cause = self._cause_in_stop_mode()
            found = getattr(step, remedy.value)()
            if plan.restore is not None or plan.stop is not None:
                queue.clear()  # they were about weights that are gone
            queue[:0] = [] if found is None else [found]
        if plan.compare:
            return plan
        if plan.update and not math.isfinite(step.seen.grad_norm or 0.0) and step.kind in BAD_STATE:
            step.kind, self._findings = Step.NON_FINITE, [Finding.BAD_BATCH]  # no rollback took it
            return self._answer()
        if plan.update:
            self._advance()
        return self._as_mode_allows(step)

    def _remedy(self, finding: Finding) -> Remedy | None:
        remedy = REMEDIES.get((self.run.state, finding))
        if remedy is not None and self._config.mode == "stop":
            return IN_STOP_MODE.get(remedy, remedy)
        return remedy

    def _as_mode_allows(self, step: Remedies) -> Plan:
        """An observer cannot know how the run would have answered a remedy.

        So it reports each incident up to its first heavy one, and takes what follows as normal.
        """
        plan, run = step.plan, self.run
        if self._config.mode != "observe":
            return plan
        if any(decision.action in HEAVY for decision in plan.decisions):
            step.start_afresh(run.budgets.furthest)
            run.dead = not step.seen.is_finite
            if plan.decisions[-1].reason == Finding.TOO_FAST.value:
                run.next_contest = t.STREAK * step.seen.step
            for each in run.optimizers:
                each.predictor.forget_levels()
                each.ceiling.lift()
            self.begin(step.seen.step + 1)
        return Plan(decisions=[replace(decision, applied=False) for decision in plan.decisions])

    def _advance(self) -> None:
        """An update goes ahead."""
        step, run = self._step, self.run
        sound, snapshot = step.kind is not Step.WILD, run.history.on_probation()
        if sound and snapshot is not None and step.plan.snapshot is None:
            snapshot.probation -= 1
            if not snapshot.probation:
                now = self.run.lead.predictor.assessment
                run.history.trust(snapshot, good=bool(run.adversarial) or now.is_at_best)
        elif sound and snapshot is None and run.budgets.updates + 1 >= run.next_snapshot:
            step.take_snapshot()
        run.budgets.advance()

    def _remark(self) -> None:
        """Says once what is odd about the rate."""
        step = self._step
        ceiling = step.own.ceiling
        if self._resumed and ceiling.cap is not None and ceiling.scales:
            step.reason = "cut_in_force"
            held = f"a cut from before the resume is in force: it has {messages.cut(ceiling)}"
            step.note("warn", f"{held}. lift_cut() ends it", notice=True)
        self._resumed = False
        if ceiling.scales and min(ceiling.schedule) < 0 and self.run.first_time("negative_lr"):
            step.reason = "negative_lr"
            what = f"the learning rate is negative ({min(ceiling.schedule):.3g})"
            step.note("warn", f"{what}, as when a decay is stepped past its end; held it at zero")

    def _set_aside(self) -> Snapshot | None:
        """The live state that an experiment has replaced, for as long as it is the better one."""
        run, trial = self.run, self.run.trial
        if run.hold is not None:
            return None if run.hold.for_streak else run.history.stash
        return run.history.stash if trial and trial.is_unproven_contest else None

    def _better(self) -> Snapshot | None:
        """A snapshot to go back to, where there is evidence of damage and no verdict yet."""
        run, own = self.run, self._step.own
        streak = own.streak
        if self._config.mode != "protect":
            return None
        if streak.blown_up and streak.old_weights_pass:
            return cuts.last_sound(run, 0, self._step.seen.step - streak.steps, None)
        if run.incident is None or not run.incident.shows_damage(run.lead.predictor.assessment):
            return None
        return run.history.best() if causes.loss_measures_quality(run, run.lead) else None

    def _settle_experiment(self, remedies: Remedies) -> bool:
        if self._set_aside() is None:
            return False
        if self.run.hold is not None:
            self.run.incident = None
            remedies.end_hold()
        else:
            remedies.take_back()
        return True

    def _cause_in_stop_mode(self) -> str | None:
        own, kind = self._step.own, self._step.kind
        if kind in (Step.NON_FINITE, Step.CORRUPT) and not causes.is_blow_up(own):
            return None
        if causes.rate_is_suspect(own):
            return "learning_rate"
        return "outlying_batches" if kind is Step.OUTLIER else "unknown"

    def _between_steps(self, step: int, reason: str, why: str) -> Remedies:
        seen = Observation(step, None, None, optimizer=self.run.optimizers.index(self.run.lead))
        remedies = Remedies(self._config, self.run, seen)
        remedies.reason, remedies.why = reason, why
        return remedies

    def _open(self, seen: Observation) -> Remedies:
        own = self._optimizer(seen.optimizer)
        if seen.rates:
            own.ceiling.follow(seen.rates, seen.has_scheduler)
        for index, rates in seen.partners.items():
            self._optimizer(index).ceiling.follow(rates, seen.has_scheduler)
        return Remedies(self._config, self.run, seen)

    def _optimizer(self, index: int) -> OptimizerState:
        while len(self.run.optimizers) <= index:
            self.run.optimizers.append(OptimizerState(Predictor(self._caution)))
        return self.run.optimizers[index]
