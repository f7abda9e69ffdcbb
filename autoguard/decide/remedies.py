"""Each remedy of the ladder: what it changes in the state and the plan, and how it is reported."""

from typing import Any

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide import causes, cuts, messages
from autoguard.decide.budgets import Budgets
from autoguard.decide.ceiling import Ceiling
from autoguard.decide.experiments import Hold, Incident, Trial
from autoguard.decide.ladder import Finding
from autoguard.decide.plan import LIVE, Plan, Stop
from autoguard.decide.run_state import Alert, LastRollback, RunState, Streak
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict import stats
from autoguard.predict.assessment import BAD_STATE, BAD_STEPS, Assessment, Step
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor
from autoguard.record.text import count, number
from autoguard.record.types import Decision

PLAIN_FAULTS = BAD_STEPS + BAD_STATE


class Remedies:
    """Builds the plan of one step. A remedy returns a finding if it runs into one.

    Attributes:
        kind: What the step looks like.
        reason: Of the finding that is being answered, for programs.
        why: The same, for people.
        cause: For a stop, the cause as far as floats can tell.
        risk_left_behind: That of the weights which this step has replaced.
    """

    __slots__ = (
        "_before",
        "cause",
        "config",
        "kind",
        "own",
        "plan",
        "reason",
        "risk_left_behind",
        "run",
        "seen",
        "why",
    )

    def __init__(self, config: GuardConfig, run: RunState, seen: Observation) -> None:
        self.config, self.run, self.seen = config, run, seen
        self.own = own = run.optimizers[seen.optimizer]
        self.plan = Plan()
        self.kind = Step.NORMAL
        self.reason = self.why = ""
        self.cause: str | None = None
        self.risk_left_behind = 0.0
        self._before = own.ceiling.rate, own.clip_norm

    @property
    def now(self) -> Assessment:
        return self.own.predictor.assessment

    # For one step.

    def leave_to_scaler(self) -> None:
        self.plan.update, self.plan.left_to_scaler = False, True

    def warn(self) -> None:
        signals = self.now.signals if self.reason == "rising_risk" else {}
        if signals:
            self._set_alert(Alert.WARNED)
            self.run.next_snapshot = self.run.budgets.updates  # while the weights are still sound
        self.note("warn", self.why, **signals)

    def clip(self) -> None:
        limit = min(self.own.predictor.peak_norm, self.own.clip_norm or float("inf"))
        self.plan.clip = limit
        self.note("clip", f"{self.why}; clipped it to {number(limit)}", clipped_to=limit)

    def skip(self) -> Finding | None:
        budgets = self.run.budgets
        self.plan.update = False
        budgets.skip(self.seen.step)
        self.note("skip", f"{self.why}; skipped the step")
        if len(budgets.skips) <= int(self.config.max_skip_share * t.SKIP_WINDOW):
            return None
        why = f"{len(budgets.skips)} of the last {self._window} steps had to be skipped"
        cause = "outlying_batches" if self.kind is Step.OUTLIER else None
        return self.give_up("skip_budget", why, cause)

    # For a high loss.

    def watch(self) -> None:
        now, step, patience = self.now, self.seen.step, t.patience(self.now.age)
        sudden = now.has_jumped
        # A jump is looked at promptly, so that a checkpoint in the meantime gets the best weights.
        urgent = sudden or now.risk >= t.WARN_RISK
        first = max(step, self.run.next_check) if urgent else step + patience // 2
        self.run.incident = Incident(step, patience, first, sudden)

    def stop_watching(self) -> None:
        self.run.incident = None

    def compare(self) -> Finding | None:
        """Sets the live weights against older ones: on this batch, or else on the next few."""
        run, streak = self.run, self.own.streak
        testing = run.trial is not None and not streak.steps
        watching = run.trial is None and not streak.steps
        if watching and self.now.signed and not causes.loss_measures_quality(run, self.own):
            return Finding.DATA_CHANGED
        other = run.history.stash if testing else self._reference()
        if other is not None and self.seen.can_compare:
            self.plan.compare = (other.key,) if streak.steps else (LIVE, other.key)
            return None
        if run.trial is not None:
            if streak.steps:
                return Finding.DAMAGED  # the slot that a hold needs is taken
            run.trial.note(self.now.loss, run.trial.rival.loss)
            return run.trial.weigh(self.seen.step, self.now, self.own.ceiling.scheduled)
        if not streak.steps and (finding := self._needs_hold()) is not Finding.CHECK_DUE:
            return finding
        if other is not None and self.config.mode == "protect" and self._set_aside(other):
            self._hold(other)
            return None
        # With no experiment to be had, only a second sign tells damage from new data.
        if streak.steps:
            return None if other is None else Finding.DAMAGED
        return Finding.DAMAGED if causes.has_second_sign(run, self.own) else Finding.DATA_CHANGED

    def end_hold(self) -> Finding | None:
        run, hold, stash = self.run, self.run.hold, self.run.history.stash
        assert hold is not None
        run.hold = run.history.stash = None
        self.plan.restore = None if stash is None else stash.key
        if hold.steps:  # it was cut short, and says nothing
            return None
        if hold.for_streak or run.incident is None:
            self.own.streak.old_weights_pass = not hold.failed
            return None
        incident, now = run.incident, self.now
        held = stats.median(hold.losses or [now.recent.loss])
        damage = incident.note(now.recent.loss, held, now)
        incident.levels.clear()
        if incident.blames_data(damage, now) and not incident.may_be_junk(self.seen.step, now):
            run.familiar_loss = max(now.recent.loss, now.latest)
            return Finding.DATA_CHANGED
        if incident.exceeds(damage, now) and now.recent.loss - held > now.recent.noise:
            # The data may have eased just then, so the live weights are seen once more.
            incident.held, incident.next_check = held, self.seen.step + t.SHORT_WINDOW
        return None

    def rebaseline(self) -> None:
        run, now, streak = self.run, self.now, self.own.streak
        new = self.seen.loss if streak.steps else now.recent.loss
        if streak.steps:
            self.own.predictor.forget_levels(new or 0.0)
            run.history.leave_best_behind()
        else:
            self.own.predictor.rebaseline()
        run.history.note_new_data()
        run.incident, run.next_check = None, self.seen.step + t.patience(now.age)
        self.own.streak, run.budgets.skips = Streak(), []
        run.next_snapshot = run.budgets.updates
        moved = f"the loss moved from {number(now.best.loss)} to {number(new or 0.0)}"
        message = f"{moved}, and nothing shows the weights to be the cause; took that as normal"
        run.first_time("data_changed")
        self.reason = "data_changed"
        self.note("rebaseline", message, old_loss=now.best.loss)

    def accept_edit(self) -> None:
        """What the user did to the weights stays."""
        run, now, loss = self.run, self.now, self.seen.loss
        run.edit_pending, self.reason = False, Finding.EDITED.value
        if (hold := run.hold) is not None:
            self.why = "old weights were changed on purpose during their hold, so they stay"
            self.restore_for_good(hold.old)
            self.plan.restore = None
        self.own.predictor.forget_start()
        if run.trial is not None and run.trial.is_unproven_contest:
            self._uncut(run.trial.ceilings, "the weights were changed before the cut had won")
            run.next_contest = t.STREAK * self.seen.step
        if now.stands_out(loss):
            moved = f"the loss moved from {number(now.recent.loss)} to {number(loss or 0.0)}"
            message = f"the weights were changed outside the optimizer and {moved}; kept the change"
            self.reason = Finding.EDITED.value
            self.note("rebaseline", message, old_loss=now.best.loss, notice=True)
            self.own.predictor.forget_levels()
        self.begin_history()

    # For a rising risk.

    def tighten_clip(self) -> None:
        self._set_alert(Alert.TIGHTENED)
        if limit := t.TIGHT_CLIP * self.now.recent.norm:
            self.own.clip_norm = limit
            message = f"{self.why}; tightened the clip norm to {number(limit)}"
            self.note("tighten_clip", message, **self.now.signals)

    def lift_clip(self) -> None:
        self._set_alert(Alert.CALM)
        if self.own.clip_norm is not None:
            self.own.clip_norm, self.reason = None, "calm"
            self.note("relax", "the risk has passed; lifted the clip norm")

    def lower_rate(self) -> None:
        if self._can_cut:
            self._open_trial(None, is_contest=False)
            # With no trial to take it back, a cut stays mild.
            least = 0.0 if self.run.trial else t.DEEPEST_UNTRIED_CUT * self.own.ceiling.rate
            self._cut(max(cuts.rate_to_cut_to(self.own), least))

    def raise_rate(self) -> None:
        calm, self.run.calm_since = self.seen.step - self.run.calm_since, self.seen.step
        for each in self.run.optimizers:
            each.ceiling.raise_cap(2.0)
            each.predictor.forget_rates()
        ceiling = self.own.ceiling
        done = "lifted the cut" if ceiling.cap is None else "doubled the cap"
        moved = f"the learning rate goes from {self._before[0]:.3g} to {ceiling.rate:.3g}"
        self.note("relax", f"{calm} calm steps; {done}, so {moved}")

    # For damage.

    def roll_back(self) -> Finding | None:
        run, own, step = self.run, self.own, self.seen.step
        plain = self.kind in PLAIN_FAULTS
        if run.trial and run.trial.is_unproven_contest and run.history.stash:
            run.trial.leads.clear()  # the challenger has failed, and its rival is still there
            return Finding.REMEDY_LOST
        if not plain and run.stood_down_until is not None:
            return None
        if not plain and not causes.loss_measures_quality(run, own):
            return Finding.DATA_CHANGED
        bug, repeats = causes.is_bug(self.kind, self.seen, own), causes.repeats(run, step)
        last = causes.recent_rollback(run, step)
        futile = causes.cut_was_futile(run, own, step)
        cleared = futile or (last is not None and last.cuts_are_futile)
        # Only a jump in a run that was learning may be an accident.
        accident = run.incident is not None and run.incident.sudden and self.now.has_learnt
        rough_start = own.streak.blown_up and t.SHORT_WINDOW < self.now.age <= t.YOUNG
        too_fast = (
            not (plain or accident)
            or rough_start
            or last is not None
            or causes.rate_is_suspect(own)
        )
        cut = too_fast and not (bug or cleared) and self.kind is not Step.FIRST_SPIKE
        rate = cuts.rate_to_cut_to(own) if cut else None
        target = cuts.last_sound(run, self.seen.optimizer, self._onset(), rate)
        target = self._within_reach(target)
        if bug and repeats >= 2:
            return self.give_up("fault_returns", f"{self.why}, again after {repeats} rollbacks")
        if target is None:
            return self._without_snapshot(rate)
        if not self._can_roll_back:
            return self._exhausted("rollback_budget", f"{self.why}, and the rollbacks are spent")
        if rate is not None and not self._can_cut:
            return self._exhausted("cut_budget", f"{self.why}, and the rate cuts are spent")
        took = max(run.budgets.updates - target.updates, step - last.step if last else 0)
        uncut = ((last and last.uncut) or self._ceilings()) if cut else None
        run.end_experiments()
        if not plain and self.seen.can_compare:  # a hold has already been its test
            self._open_trial(target, is_contest=False)
        run.last_rollback = LastRollback(
            step, took, run.budgets.furthest, repeats + 1, uncut, cleared
        )
        if rate is not None:
            self._cut(rate, target, "the rate is the likely cause")
            return None
        self._restore(target)
        if futile and last is not None and last.uncut is not None:
            self._uncut(last.uncut, "the trouble came back as fast under the cut")
        return None

    def contest(self) -> Finding | None:
        """Sets the live state aside, and lets a lower rate compete from an earlier snapshot."""
        run, rate = self.run, cuts.rate_to_cut_to(self.own)
        if run.rematch:
            rate = t.CUT * self.own.ceiling.rate
        elif 2 * run.defended_rate < self.own.ceiling.rate:  # the last challenger was too slow
            rate = max(rate, t.CUT * run.defended_rate)
        sick_above = 0.0 if run.rematch else rate  # a rematch starts where the last one did
        target = cuts.last_sound(run, self.seen.optimizer, self._onset(), sick_above)
        target = self._within_reach(target)
        rematch, run.rematch, run.next_contest = run.rematch, False, self.seen.step + t.WINDOW // 2
        has_room = run.history.slots > 1  # the rival needs a slot
        if target is None or not (has_room and self._can_cut and self._can_roll_back):
            run.next_contest, run.defended_rate = 2 * self.seen.step, 0.0
            return None if self.now.has_learnt else Finding.NOT_LEARNING
        if run.trial is None or run.history.stash is None or run.trial.lead > 0:
            run.end_experiments()
            self._open_trial(target, is_contest=True)
            if run.trial is not None:
                run.trial.is_rematch = rematch
        else:  # the challenger is too fast too, and the next meets the same rival
            run.trial.ends += self.seen.step - run.trial.since
            run.trial.since, run.trial.leads = self.seen.step, []
        self._cut(rate, target, "a lower rate may do better")
        return None

    def keep(self) -> None:
        """A rate that has saved a run from not learning may have a still lower one to beat."""
        run, trial = self.run, self.run.trial
        assert trial is not None
        run.trial = run.history.stash = None
        unsettled = trial.is_rematch or not trial.rival.has_learnt
        clear = trial.lead > (t.REMATCH_WIN if trial.is_rematch else t.CLEAR_WIN)
        run.rematch = unsettled and clear

    def take_back(self) -> Finding | None:
        """The better weights stay, and the cut goes."""
        run, trial, stash = self.run, self.run.trial, self.run.history.stash
        assert trial is not None
        run.trial = run.history.stash = None
        run.next_contest, run.last_rollback = t.STREAK * self.seen.step, None
        run.defended_rate = trial.rival.recent.rate
        self.reason, why = "no_better", "the remedy did no better than what it replaced"
        if stash is not None and trial.lead <= 0:
            lost, regained = run.budgets.updates - trial.updates, stash.updates - trial.updates
            message = f"{why}; brought back the weights of step {stash.step}"
            self.note("undo_rollback", message, restored_steps=regained, discarded_steps=lost)
            run.history.bring_back(stash)
            self._load(stash)
        self._uncut(trial.ceilings, why)
        self.own.predictor.rebaseline()
        self._set_alert(Alert.CALM)
        return None if self.now.has_learnt or trial.is_rematch else Finding.NOT_LEARNING

    # When nothing helps.

    def stand_down(self) -> None:
        run, step = self.run, self.seen.step
        run.trial = run.history.stash = None
        run.stood_down_until, self.reason = step + max(step, t.FORGIVE_STEPS), "stood_down"
        until = f"until step {run.stood_down_until}, only absurd and non-finite steps are answered"
        self.note("warn", f"{self.why}. No remedy is left, but the run is finite: {until}")

    def stop(self) -> None:
        run, step, best = self.run, self.seen.step, self.run.history.best_ever()
        if run.edit_pending and self.kind not in BAD_STATE and not self.own.streak.blown_up:
            best = None  # what the user has just written is not at fault
        facts: dict[str, Any] = {"lr": self.own.ceiling.rate}
        facts["skip_share"] = len(run.budgets.recent_skips(step)) / self._window
        if best is not None:
            discarded = max(run.budgets.updates - best.updates, 0)
            facts |= {"to_step": best.step, "discarded_steps": discarded}
        self.note("stop", f"{self.why}; stopped the run", **facts)
        tried, restored = messages.remedies(run.tried), best.step if best else None
        self.plan.stop = Stop(self.reason, self.why, tried, self.cause, facts, restored)
        self.plan.update, self.plan.snapshot = False, None
        self.plan.restore = best.key if best else None
        # Whoever resumes from the stop's checkpoint has mended something, and gets a fresh start.
        self.start_afresh(best.updates if best else run.budgets.updates)
        for each in run.optimizers:
            each.predictor = Predictor(each.predictor.caution)

    # What the remedies share.

    def explain(self, finding: Finding) -> None:
        self.reason, self.why = messages.explain(finding, self.kind, self.seen, self.run)

    def give_up(self, reason: str, why: str, cause: str | None = None) -> Finding:
        self.reason, self.why, self.cause = reason, why, cause
        return Finding.FAULT_PERSISTS

    def start_afresh(self, updates: int) -> None:
        run = self.run
        run.end_experiments()
        run.budgets, run.tried = Budgets(updates=updates, furthest=updates), {}
        run.last_rollback, run.stood_down_until, run.calm_since = None, None, self.seen.step
        for each in run.optimizers:
            each.unusable, each.alert, each.clip_norm = 0, Alert.CALM, None

    def take_snapshot(self) -> Snapshot | None:
        """Of the state at the end of this step."""
        run, config, updates = self.run, self.config, self.run.budgets.updates + self.plan.update
        most = min(config.snapshot_interval, max(config.max_rollback_steps // 2, 1))
        run.next_snapshot = updates + min(max(updates, 2 * t.PROBATION), most)
        if (unproven := run.history.on_probation()) is not None:
            run.history.snapshots.remove(unproven)
        keep = None if self.now.is_at_best else run.history.best()
        snapshot = run.history.add(self.seen.step + 1, updates, run.predictors, keep)
        if snapshot is not None:
            snapshot.probation, self.plan.snapshot = t.PROBATION, snapshot.key
            run.history.snapshots.append(snapshot)
        return snapshot

    def begin_history(self) -> None:
        """Nothing goes back beyond the state as it is now, before this step's update."""
        run = self.run
        run.end_experiments()
        run.history.snapshots = []
        if base := run.history.add(self.seen.step, run.budgets.updates, run.predictors):
            base.good, self.plan.base, run.history.snapshots = True, base.key, [base]
        run.next_snapshot = min(run.next_snapshot, run.budgets.updates + 2 * t.PROBATION)

    def restore_for_good(self, target: Snapshot) -> None:
        self.run.end_experiments()
        self._restore(target)

    def note(self, action: str, message: str, **evidence: Any) -> None:
        own, (rate_before, clip_before) = self.own, self._before
        self._before = own.ceiling.rate, own.clip_norm
        self.run.tried[action] = self.run.tried.get(action, 0) + 1
        known_rate = bool(own.ceiling.groups)
        decision = Decision(
            step=self.seen.step,
            action=action,
            reason=self.reason,
            message=message,
            evidence={**evidence, **messages.evidence(self.seen, own)},
            lr_before=rate_before if known_rate else None,
            lr_after=own.ceiling.rate if known_rate else None,
            clip_before=clip_before,
            clip_after=evidence.get("clipped_to", own.clip_norm),
        )
        self.plan.decisions.append(decision)

    @property
    def _window(self) -> int:
        return min(self.seen.step + 1, t.SKIP_WINDOW)

    @property
    def _can_cut(self) -> bool:
        return self.run.budgets.cuts <= self.config.max_lr_cuts - 1

    @property
    def _can_roll_back(self) -> bool:
        return self.run.budgets.rollbacks <= self.config.max_rollbacks - 1

    def _reference(self) -> Snapshot | None:
        if self.own.streak.steps:
            return cuts.last_sound(self.run, self.seen.optimizer, self._onset(), None)
        return self.run.history.best()

    def _onset(self) -> int:
        """The last step at which the weights were sound."""
        run, best = self.run, self.run.history.best()
        sick = run.incident is not None and (
            self.kind not in PLAIN_FAULTS
            or run.incident.shows_damage(self.now)
            or causes.has_second_sign(run, self.own)
        )
        return best.step if sick and best else self.seen.step - self.own.streak.steps

    def _needs_hold(self) -> Finding | None:
        """A hold costs steps, so the loss must have been clearly high for longer."""
        incident, now, familiar = self.run.incident, self.now, self.run.familiar_loss
        assert incident is not None
        if incident.held is not None:
            damage, incident.held = (
                incident.note(now.latest - now.recent.noise / 2, incident.held, now),
                None,
            )
            # Unless they are still about as bad as before, it was the data that moved.
            still = incident.exceeds(damage, now) and damage > incident.damage[-2] / 2
            if not still:
                incident.damage.clear()
            return Finding.DAMAGED if still else None
        if not incident.is_lasting(now) or self.run.stood_down_until is not None:
            return None
        seen_before = familiar is not None and now.recent.loss <= familiar + abs(familiar) / 2
        harmless = seen_before and not causes.has_second_sign(self.run, self.own)
        if harmless or not causes.loss_measures_quality(self.run, self.own):
            return Finding.DATA_CHANGED
        return Finding.CHECK_DUE

    def _hold(self, old: Snapshot) -> None:
        for_streak = bool(self.own.streak.steps)
        steps = 1 if for_streak else t.HOLD_STEPS
        deadline = self.seen.step + t.PROBATION * steps * len(self.run.optimizers)
        self.run.hold = Hold(self.seen.optimizer, steps, deadline, old, for_streak)
        self.plan.restore, self.plan.update, self.plan.clip = old.key, False, None
        self.reason = "testing_weights"
        tried = f"trying the weights of step {old.step} for {count(steps, 'step')}"
        self.note("hold", f"{self.why}; {tried}, with no updates", steps=steps)

    def _set_aside(self, keep: Snapshot | None) -> bool:
        run = self.run
        stash = run.history.add(self.seen.step, run.budgets.updates, run.predictors, keep)
        run.history.stash, self.plan.stash = stash, None if stash is None else stash.key
        return stash is not None

    def _open_trial(self, target: Snapshot | None, is_contest: bool) -> None:
        """The remedy gets as many steps as it throws away, within a bound."""
        run, step = self.run, self.seen.step
        updates = run.budgets.updates if target is None else target.updates
        steps = max(
            t.WINDOW if is_contest else t.PATIENCE, min(run.budgets.updates - updates, 2 * t.YOUNG)
        )
        run.incident = None
        if self.now.has_loss and not (self.now.signed or run.adversarial):
            self._set_aside(target)
            first = step + t.WINDOW // 2
            run.trial = Trial(
                step, step + steps, first, updates, self.now, self._ceilings(), is_contest
            )

    def _within_reach(self, target: Snapshot | None) -> Snapshot | None:
        oldest = self.run.budgets.updates - self.config.max_rollback_steps
        if target is None or target.updates >= oldest:
            return target
        self.why += ", and its onset lies further back than max_rollback_steps allows"
        return next((s for s in self.run.history.usable() if s.updates >= oldest), None)

    def _without_snapshot(self, rate: float | None) -> Finding | None:
        if self.run.history.usable():
            return self._exhausted("rollback_too_far", self.why)
        self.why += ", and there is no snapshot to go back to"
        if self.kind in (Step.CORRUPT, Step.NON_FINITE):
            return self.give_up("no_snapshot", self.why)
        if rate is None or not self._can_cut:
            return Finding.NO_CURE
        self.run.incident = None
        self.own.predictor.rebaseline()
        self._cut(rate)
        return None

    def _exhausted(self, reason: str, why: str) -> Finding:
        """Only a fault that was seen ends a run."""
        non_finite = self.kind in (Step.NON_FINITE, Step.CORRUPT)
        cause = None if non_finite and not causes.is_blow_up(self.own) else "unknown"
        stop = self.give_up(reason, why, cause)
        return stop if self.kind in PLAIN_FAULTS else Finding.NO_CURE

    def _restore(self, target: Snapshot) -> None:
        run = self.run
        discarded = max(run.budgets.updates - target.updates, 0)
        message = f"{self.why}; rolled back to step {target.step}"
        self.note("rollback", message, to_step=target.step, discarded_steps=discarded)
        run.budgets.rollbacks += 1
        run.history.go_back_to(target)
        self._load(target)

    def _load(self, target: Snapshot) -> None:
        run = self.run
        self.plan.restore, self.plan.update, self.plan.clip = target.key, False, None
        self.plan.snapshot, self.risk_left_behind = None, self.now.risk
        run.budgets.updates, run.calm_since = target.updates, self.seen.step
        run.edit_pending = False
        run.next_snapshot = target.updates + min(2 * t.PROBATION, self.config.snapshot_interval)
        for index, each in enumerate(run.optimizers):
            known = index < len(target.predictors)
            fresh = Predictor(each.predictor.caution)
            each.predictor = target.predictors[index].copy() if known else fresh
            each.predictor.forget_rates()
            each.alert, each.clip_norm, each.streak = Alert.CALM, None, Streak()

    def _cut(self, to: float, back_to: Snapshot | None = None, why: str | None = None) -> None:
        run, own = self.run, self.own
        rates = cuts.rates_of_all(run, own, to)  # before a restore forgets their update sizes
        if back_to is not None:
            self._restore(back_to)
        run.budgets.cuts, run.defended_rate = run.budgets.cuts + 1, 0.0
        run.calm_since = own.alert_since = self.seen.step
        for each, rate in zip(run.optimizers, rates, strict=True):
            if each.ceiling.rate:
                each.ceiling.cut(rate)
        self.note("lower_lr", f"{why or self.why}; {messages.cut(own.ceiling)}")

    def _uncut(self, earlier: list[Ceiling], why: str) -> None:
        before = self.own.ceiling.rate
        for each, ceiling in zip(self.run.optimizers, earlier, strict=False):
            each.ceiling.go_back_to(ceiling)
            each.predictor.forget_rates()
        if (rate := self.own.ceiling.rate) != before:
            self.reason = "no_better"
            self.note("relax", f"{why}; took the cut back, so the learning rate is {rate:.3g}")

    def _ceilings(self) -> list[Ceiling]:
        return [each.ceiling.copy() for each in self.run.optimizers]

    def _set_alert(self, alert: Alert) -> None:
        self.own.alert, self.own.alert_since = alert, self.seen.step
