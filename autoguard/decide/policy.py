"""Turns each observation into findings, and answers each as the ladder says."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide import causes, messages, stored
from autoguard.decide.experiments import Hold
from autoguard.decide.ladder import IN_STOP_MODE, REMEDIES, Finding, Remedy, State
from autoguard.decide.plan import LIVE, Plan
from autoguard.decide.remedies import Remedies
from autoguard.decide.run_state import Alert, OptimizerState, RunState, Streak
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory
from autoguard.predict.assessment import Step
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor

HEAVY = frozenset({"lower_lr", "rollback", "stop"})
BAD_STEPS = (Step.WILD, Step.OUTLIER, Step.NON_FINITE)
BAD_STATE = (Step.CORRUPT, Step.LEAP, Step.FIRST_SPIKE)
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
        self._step = self._open(Observation(0, None, None))

    # What the engine asks at each step.

    def decide(self, seen: Observation) -> Plan:
        last = self._step.seen
        self._step = step = self._open(seen)
        if seen.optimizer != last.optimizer and last.loss is not None and seen.loss is not None:
            self.run.adversarial |= abs(seen.loss - last.loss) > 0
        if self.run.dead and not seen.is_finite:
            return step.plan
        self.run.dead = False
        self._remark()
        hold = self.run.hold
        self._findings = self._find_in_step() if hold is None else self._find_in_hold(hold)
        return self._answer()

    def hear(self, losses: Mapping[int, float] | None) -> Plan:
        """The batch's loss on each of `plan.compare`; None if it could not be had."""
        step, run = self._step, self.run
        old_key, step.plan.compare = step.plan.compare[-1], ()
        if losses is None:
            step.seen.can_compare = False
            finding = step.compare()
        elif (streak := step.own.streak).steps:
            streak.old_weights_pass = self._is_ordinary(losses[old_key])
            finding = Finding.DAMAGED if streak.old_weights_pass else None
        elif not math.isfinite(losses[LIVE] - losses[old_key]):
            finding = None
        elif run.trial is not None:
            run.trial.note(losses[LIVE], losses[old_key])
            finding = run.trial.weigh(step.seen.step)
        else:
            assert run.incident is not None
            run.incident.note(losses[LIVE], losses[old_key], step.now)
            finding = run.incident.weigh(step.seen.step, step.now)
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
        return max([each.predictor.assessment.risk for each in self.run.optimizers])

    @property
    def rate(self) -> float:
        """The effective rate of the optimizer that stepped last."""
        return self._step.own.ceiling.rate

    @property
    def clip_norm(self) -> float | None:
        return self._step.own.clip_norm

    @property
    def scales(self) -> list[float]:
        """What to multiply each of its groups' rates by; empty if there is no cut."""
        return self._step.own.ceiling.scales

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
    def overflows_persist(self) -> bool:
        return any(each.unusable > t.LONGEST_STREAK // 2 for each in self.run.optimizers)

    # What it asks between steps.

    def begin(self, step: int, optimizers: int = 1) -> int | None:
        """At a start or a resume. Returns the key of the first snapshot."""
        run = self.run
        self._optimizer(optimizers - 1)
        run.end_experiments()
        run.history = SnapshotHistory(last_key=run.history.last_key)
        run.next_snapshot = run.next_snapshot or min(
            2 * t.PROBATION, self._config.snapshot_interval
        )
        if (first := run.history.add(step, run.budgets.updates, run.predictors)) is None:
            return None
        run.history.snapshots.append(first)  # trusted at once, as there is nothing better
        return first.key

    def halt(self, step: int, cause: str, situation: str) -> Plan:
        """Stops for a fault that the engine found by itself."""
        remedies = self._between_steps(step, cause, situation)
        remedies.stop()
        return remedies.plan

    def expect_change(self, step: int, reason: str) -> Plan:
        remedies = self._between_steps(step, "expected_change", reason)
        self._settle_experiment(remedies)
        self.run.end_experiments()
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
            remedies.note("relax", "lifted the cut of the learning rate, as was asked")
        return remedies.plan

    def finish(self, step: int) -> Plan:
        """Leaves the best state in place, and says so if the run has not learnt."""
        remedies = self._between_steps(step, "run_ended", "the run ended with damaged weights")
        if not self._settle_experiment(remedies) and (better := self._better()) is not None:
            remedies.restore_for_good(better)
        now = self._lead.predictor.assessment
        judged = now.has_loss and now.age >= t.YOUNG and not (now.signed or self.run.adversarial)
        stuck = now.untrained - now.recent.loss < t.CLEAR_WIN * abs(now.untrained)
        if (
            judged
            and stuck
            and not now.has_learnt
            and not {"not_learning", "data_changed"} & set(self.run.said)
        ):
            self._explain(remedies, Finding.NOT_LEARNING)
            remedies.note("warn", remedies.why, notice=True)
            self.run.said.append("not_learning")
        return self._as_mode_allows(remedies)

    def vouched(self, for_validation: bool = False) -> int | None:
        """A snapshot that is better than the live state just now. It changes nothing."""
        better = self._set_aside() or (None if for_validation else self._better())
        return None if better is None else better.key

    def export(self) -> dict[str, Any]:
        """As builtins, and as of the state that is vouched for."""
        run, better = self.run, self._set_aside() or self._better()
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

    # From an observation to findings.

    def _find_in_step(self) -> list[Finding]:
        step, run = self._step, self.run
        seen, own, predictor = step.seen, step.own, step.own.predictor
        if run.expects_change and seen.is_finite and not seen.corrupt:
            self._begin_anew()
        step.kind = kind = predictor.screen(seen)
        if kind in BAD_STATE:
            return [Finding.CORRUPT]
        empty = kind is Step.NAN_LOSS and not seen.grad_norm
        if seen.overflow or empty or (own.unusable and kind is Step.NON_FINITE):
            own.unusable += 1
            if own.unusable > t.LONGEST_STREAK:
                return [self._give_up_on_unusable(empty)]
        else:
            own.unusable = 0
        own.nan_losses = own.nan_losses + 1 if kind is Step.NAN_LOSS else 0
        if kind in BAD_STEPS:
            return self._find_in_bad_step()
        if kind is Step.OVERFLOW:
            return [Finding.OVERFLOW]
        findings = [Finding.NAN_LOSS] if empty or own.nan_losses == 1 else []
        if own.streak.steps:
            own.streak = Streak()
        if seen.edited and self._is_deliberate_edit():
            return [*findings, Finding.EDITED]
        return findings + self._learn()

    def _find_in_bad_step(self) -> list[Finding]:
        step = self._step
        seen, streak, predictor = step.seen, step.own.streak, step.own.predictor
        streak.steps += 1
        streak.blown_up |= predictor.spans(seen.loss or 0.0) > 1 and seen.loss != math.inf
        if streak.old_weights_pass:  # in a hold; and the live ones fail again after it
            return [Finding.DAMAGED]
        findings = []
        if streak.steps == t.STREAK and seen.origin not in causes.BAD_DATA:
            findings.append(Finding.BAD_STREAK)
        if step.kind is not Step.NON_FINITE and streak.steps > t.WINDOW + t.PROBATION:
            return (
                [Finding.DATA_CHANGED, Finding.OVERFLOW]
                if seen.overflow
                else [Finding.DATA_CHANGED]
            )
        if step.kind is not Step.WILD:
            return [*findings, Finding.BAD_BATCH]
        if seen.overflow:
            return [*findings, Finding.OVERFLOW]
        return [*findings, Finding.SPIKE] if predictor.is_spike(seen.grad_norm) else findings

    def _find_in_hold(self, hold: Hold) -> list[Finding]:
        step = self._step
        seen, step.plan.update = step.seen, False
        if seen.corrupt:
            step.kind = Step.CORRUPT
            return [Finding.CORRUPT]
        if seen.edited:
            return [Finding.HELD_ENOUGH]
        if seen.optimizer != hold.optimizer:
            return []
        kind = step.own.predictor.judge(seen.loss, seen.grad_norm, seen.overflow)
        hold.steps -= 1
        hold.failed = kind in BAD_STEPS or not self._is_ordinary(seen.loss)
        if seen.loss is not None and math.isfinite(seen.loss):
            hold.losses.append(seen.loss)
        return [] if hold.steps else [Finding.HELD_ENOUGH]

    def _learn(self) -> list[Finding]:
        step = self._step
        seen, own = step.seen, step.own
        limit = own.clip_norm or math.inf
        findings = (
            [Finding.SPIKE] if step.kind is Step.SPIKE or (seen.grad_norm or 0) > limit else []
        )
        if own.predictor.accept(seen.loss, seen.grad_norm, own.ceiling.rate):
            findings += self._find_in_statistics()
        return findings

    def _find_in_statistics(self) -> Iterator[Finding]:
        run, own, now, at = self.run, self._step.own, self._step.now, self._step.seen.step
        if run.stood_down_until is not None and at >= run.stood_down_until:
            run.stood_down_until = None
            own.predictor.rebaseline()
        if own is not self._lead:
            return
        if self._is_cut_old(own):
            yield Finding.CALM
        if run.adversarial:
            return
        rematch = run.rematch and now.age >= t.WINDOW + t.PROBATION
        if at >= run.next_contest and (
            rematch or causes.is_too_fast(own, self._step.seen.proportional)
        ):
            yield Finding.TOO_FAST
        if (risk := self._find_in_risk()) is not None:
            yield risk
        if run.trial is not None:
            if run.trial.is_due(at):
                yield Finding.CHECK_DUE
        elif run.incident is None:
            if now.is_high and now.age > t.SHORT_WINDOW:
                yield Finding.HIGH_LOSS
        elif now.has_healed:
            yield Finding.HEALED
        elif run.incident.is_due(at, now):
            run.next_check = at + run.incident.patience // 2
            yield Finding.CHECK_DUE

    def _find_in_risk(self) -> Finding | None:
        own, now = self._step.own, self._step.now
        waited = self._step.seen.step - own.alert_since
        if own.alert is Alert.CALM:
            return Finding.RISK_RISING if now.risk >= t.WARN_RISK else None
        if now.risk < t.WARN_RISK / 2:
            return Finding.RISK_PASSED if waited >= t.WINDOW else None
        if now.age < 2 * t.WINDOW:
            return None  # the first steps of any run are rough
        if own.alert is Alert.WARNED:
            return (
                Finding.RISK_HIGH if waited >= t.PROBATION and now.risk >= t.TIGHTEN_RISK else None
            )
        due = waited >= t.STRIDE and self._step.seen.step >= self.run.next_contest
        if (
            not due
            or now.risk < t.CUT_RISK
            or (now.has_loss and not now.has_learnt and now.is_untrained)
        ):
            return None
        # A lower rate alone will do while the weights are still sound.
        sound = now.has_healed and now.update_size < t.FAST_UPDATE / 2
        return Finding.RISK_LASTING if sound or not now.update_size else Finding.TOO_FAST

    def _is_cut_old(self, own: OptimizerState) -> bool:
        """A deep cut is a guess, and is eased soon. Any cut is forgiven in time."""
        run, now, cap = self.run, own.predictor.assessment, own.ceiling.cap
        calm = self._step.seen.step - run.calm_since
        took = run.last_rollback.discarded if run.last_rollback else 0  # for the trouble to come
        forgiven = calm >= max(t.FORGIVE_STEPS, t.FORGIVE_SHARE * now.age, t.STREAK * took)
        if forgiven and run.tried and not run.budgets.recent_skips(self._step.seen.step):
            run.tried.clear()
        if cap is None or own.alert or not own.ceiling.scales:
            return False
        room = own.predictor.rate_for(t.SOUND_UPDATE) / (2 * cap)
        guessed = 2 * cap <= own.ceiling.limit and calm >= t.WINDOW and now.has_learnt
        return (guessed and 1 <= room < math.inf) or (forgiven and room >= 1 / 2)

    def _is_deliberate_edit(self) -> bool:
        """Edits that keep coming, such as a clamp, are part of the training."""
        run, seen, now = self.run, self._step.seen, self._step.now
        gap = math.inf if run.last_edit is None else seen.step - run.last_edit
        run.last_edit = seen.step
        jumped = (seen.loss or 0.0) - now.recent.loss > t.STREAK * now.recent.noise
        return gap > 2 * t.PROBATION or (jumped and gap > len(run.optimizers))

    def _is_ordinary(self, loss: float | None) -> bool:
        return loss is None or self._step.own.predictor.spans(loss) <= 1

    def _give_up_on_unusable(self, empty: bool) -> Finding:
        step = self._step
        step.own.streak = Streak()  # it holds only the last part of this run of steps
        self._explain(step, Finding.NAN_LOSS if empty else Finding.BAD_BATCH)
        why = f"{step.why} for {step.own.unusable} steps in a row"
        return step.give_up("no_usable_steps", why, "no_targets" if empty else None)

    # From findings to a plan.

    def _answer(self) -> Plan:
        step, findings = self._step, self._findings
        plan = step.plan
        while findings and not plan.compare:
            finding = findings.pop(0)
            if (remedy := self._remedy(finding)) is None:
                continue
            if finding not in ALREADY_EXPLAINED:
                self._explain(step, finding)
            if remedy is Remedy.STOP and finding is not Finding.FAULT_PERSISTS:
                step.cause = self._cause_in_stop_mode()
            found = getattr(step, remedy.value)()
            if plan.restore is not None or plan.stop is not None:
                findings.clear()  # they were about weights that are gone
            findings[:0] = [] if found is None else [found]
        if plan.compare:
            return plan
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
            for each in run.optimizers:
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
                now = self._lead.predictor.assessment
                run.history.trust(snapshot, good=run.adversarial or now.is_at_best)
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
        if ceiling.scales and min(ceiling.schedule) < 0 and "negative_lr" not in self.run.said:
            step.reason = "negative_lr"
            self.run.said.append(step.reason)
            what = f"the learning rate is negative ({min(ceiling.schedule):.3g})"
            step.note("warn", f"{what}, as when a decay is stepped past its end; held it at zero")

    def _begin_anew(self) -> None:
        """The announced change is here. No rollback goes back across it."""
        run, step = self.run, self._step
        run.expects_change, run.last_edit = False, step.seen.step
        run.history.go_back_to(None)
        for predictor in run.predictors:
            predictor.forget_levels()
        if (snapshot := step.take_snapshot()) is not None:
            snapshot.after_edit = True

    def _set_aside(self) -> Snapshot | None:
        """The live state that an experiment has replaced, for as long as it is the better one."""
        run, trial = self.run, self.run.trial
        if run.hold is not None:
            return None if run.hold.for_streak else run.history.stash
        return run.history.stash if trial and trial.is_contest and trial.lead <= 0 else None

    def _better(self) -> Snapshot | None:
        """A snapshot to go back to, where there is evidence of damage and no verdict yet."""
        run, own = self.run, self._step.own
        streak = own.streak
        if self._config.mode != "protect":
            return None
        if streak.blown_up and streak.steps > 1 and streak.old_weights_pass is not False:
            return causes.last_sound(run, 0, self._step.seen.step - streak.steps, None)
        own = self._lead
        shown = run.state is State.WATCHING and run.incident is not None
        if shown and run.incident.shows_damage(own.predictor.assessment):  # type: ignore[union-attr]
            return run.history.best() if causes.loss_measures_quality(run, own) else None
        return None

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

    def _explain(self, remedies: Remedies, finding: Finding) -> None:
        words = messages.explain(finding, remedies.kind, remedies.seen, self.run)
        remedies.reason, remedies.why = words

    def _between_steps(self, step: int, reason: str, why: str) -> Remedies:
        seen = Observation(step, None, None, optimizer=self.run.optimizers.index(self._lead))
        remedies = Remedies(self._config, self.run, seen)
        remedies.reason, remedies.why = reason, why
        return remedies

    def _open(self, seen: Observation) -> Remedies:
        own = self._optimizer(seen.optimizer)
        if seen.rates:
            own.ceiling.follow(seen.rates, seen.has_scheduler)
        return Remedies(self._config, self.run, seen)

    def _optimizer(self, index: int) -> OptimizerState:
        while len(self.run.optimizers) <= index:
            self.run.optimizers.append(OptimizerState(Predictor(self._caution)))
        return self.run.optimizers[index]

    @property
    def _lead(self) -> OptimizerState:
        """Where optimizers share one loss, the first that is given it speaks for all."""
        optimizers = self.run.optimizers
        return next((o for o in optimizers if o.predictor.assessment.has_loss), optimizers[0])
