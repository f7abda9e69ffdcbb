"""The policy's one door. `_answer` is the whole flow of a step."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide import evidence, gate, messages, remedy, stored
from autoguard.decide.plan import Asking, Plan
from autoguard.decide.run_state import RunState
from autoguard.decide.snapshot_history import Snapshot, SnapshotHistory
from autoguard.decide.turn import Turn
from autoguard.predict import risk, trend
from autoguard.predict.observation import Observation
from autoguard.predict.progress import Block, per_rate
from autoguard.predict.recent import Recent, Step
from autoguard.record.text import number

HEAVY = frozenset({"lower_lr", "rollback", "stop"})


class Policy:
    """For each step call `decide`, and then `hear` for as long as the plan asks for a measurement.

    Args:
        config: The settings.
        saved: What `export` gave, to resume from.
    """

    def __init__(self, config: GuardConfig, saved: Mapping[str, Any] | None = None) -> None:
        self._config = config
        self.run = RunState() if saved is None else stored.load(saved)
        self._resumed, self._warned = saved is not None, False
        self.trend: trend.Trend | None = None  # what the risk was last estimated from
        self._failed_snapshots = 0
        self._rate_sums: list[float] = []  # over the updates of this block
        self._summed = 0
        self._turn = self._between_steps(0)
        self._flow: Asking[None] | None = None

    # What the engine asks at each step.

    def decide(self, seen: Observation) -> Plan:
        self.run.ceiling.follow(seen.rates, seen.has_scheduler)
        self._turn = Turn(self._config, self.run, seen)
        self._flow = self._answer(self._turn)
        return self.hear(None)

    def hear(self, answer: Mapping[int, float] | float | None) -> Plan:
        """The batch's loss on each of `plan.compare`, or the slope. None if it could not be had."""
        plan, flow, self._flow = self._turn.plan, self._flow, None
        plan.compare, plan.probe = (), None
        assert flow is not None
        try:
            flow.send(answer)
        except StopIteration:
            return self._as_mode_allows(self._turn)
        self._flow = flow
        return plan

    def retract(self, plan: Plan) -> None:
        """The update went non-finite while it ran, and the engine has taken it back."""
        turn = self._turn
        turn.plan, turn.kind, turn.reason = plan, Step.NON_FINITE, "non_finite"
        turn.why = "the update itself made a non-finite value"
        self.run.budgets.updates -= 1
        gate.skip(turn)

    @property
    def history(self) -> SnapshotHistory:
        return self.run.history

    @property
    def cut(self) -> float | None:
        """The least share of a scheduled rate that is in use, while a cut is in force."""
        return share if (share := min(self.run.ceiling.scales, default=1.0)) < 1 else None

    @property
    def audit_due(self) -> bool:
        """The state is checked before a snapshot of it is trusted, and after an absurd step."""
        snapshot = self.run.history.on_probation()
        return self._turn.kind is Step.ABSURD or (snapshot is not None and snapshot.probation == 1)

    @property
    def moves_due(self) -> bool:
        return self._is_block_over() or (self.run.budgets.updates > 0 and not self.run.mobility)

    @property
    def may_probe(self) -> bool:
        """The coming step's loss may have its slope measured."""
        run = self.run
        if len(run.slopes) >= t.READINGS:
            return False
        return bool(run.too_fast or run.incident or run.slopes) or run.expected_move > t.FAR

    @property
    def overflows_persist(self) -> bool:
        return any(each.unusable > t.LONGEST_STREAK // 2 for each in self.run.recents.values())

    # What it asks between steps.

    def begin(self, step: int, carried: tuple[int, int] | None = None) -> list[int]:
        """At a start or a resume. Returns the keys of a checkpoint's snapshot, and of the first.

        `carried` is the step and the count of updates of the former, if there is one.
        """
        run = self.run
        run.end_suspicion()
        run.history, run.edit_pending = SnapshotHistory(last_key=run.history.last_key), False
        run.next_snapshot = run.next_snapshot or min(t.BLOCK, self._config.snapshot_interval)
        if run.trial and carried:
            run.history.rival, carried = run.new_snapshot(*carried), None
        else:
            run.end_trial()
        for place in filter(None, (carried, (step, run.budgets.updates))):
            snapshot = run.new_snapshot(*place)
            assert snapshot is not None
            snapshot.probation = t.PROBATION if run.history.snapshots else 0
            snapshot.good = not snapshot.probation
            run.history.snapshots.append(snapshot)
        return sorted(run.history.keys())

    def note_edit(self) -> None:
        self.run.edit_pending = True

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
        turn = self._between_steps(step)
        turn.reason, turn.why = cause, situation
        turn.stop()
        return turn.plan

    def expect_change(self, step: int, reason: str) -> Plan:
        turn, run = self._between_steps(step), self.run
        self._end_trial(turn, restore=False)  # the change may be in the weights already
        turn.begin_history()
        run.expects_change, run.slopes, run.cannot_judge = True, [], False
        message = f"a change was announced ({reason}); what follows is the new normal"
        turn.notice("expected_change", message, "rebaseline")
        return self._as_mode_allows(turn)

    def lift_cut(self, step: int) -> Plan:
        turn, ceiling = self._between_steps(step), self.run.ceiling
        if ceiling.cap is not None:
            before, turn.reason = ceiling.rate, "by_request"
            ceiling.lift()
            turn.note("relax", "lifted the cut of the learning rate, as was asked", before)
        return turn.plan

    def finish(self, step: int, touched: bool) -> Plan:
        """Undoes proven damage, unless the weights were `touched` after the last step."""
        turn, run = self._between_steps(step), self.run
        better = self._proven_better()
        self._end_trial(turn, restore=not touched)
        if better is not None and not (touched or turn.is_over):
            turn.reason, lost = "run_ended", run.budgets.updates - better.updates
            message = f"the run ended with damaged weights; rolled back to step {better.step}"
            turn.note("rollback", message, to_step=better.step, discarded_steps=lost)
            turn.load(better)
        return self._as_mode_allows(turn)

    def vouched(self) -> Snapshot | None:
        """A snapshot that is better than the live state just now. It changes nothing."""
        trial = self.run.trial
        return self.history.rival if trial and not trial.ahead else self._proven_better()

    def worth_carrying(self) -> Snapshot | None:
        """In an incident, the snapshot that a resumed run may want to go back to."""
        turn = self._turn
        high = (turn.seen.loss or 0.0) > t.ABSURD * abs(turn.recent.first or math.inf)
        troubled = high or self.run.incident is not None or turn.kind is Step.ABSURD
        return self.vouched() or (self.history.best() if troubled else None)

    def export(self, as_vouched: bool = False) -> dict[str, Any]:
        """As builtins; as of the live state, or of the one that is vouched for."""
        run = self.run
        if as_vouched and (better := self.vouched()):
            budgets = replace(run.budgets, updates=better.updates)
            ceiling = (run.trial if run.trial and better is run.history.rival else run).ceiling
            run = replace(run, recents=better.recents, progress=better.progress, trial=None)
            run.budgets, run.ceiling = budgets, ceiling
        return stored.dump(run)

    # The flow of a step.

    def _answer(self, turn: Turn) -> Asking[None]:
        run, seen = self.run, turn.seen
        if run.dead and not seen.is_finite:
            return
        run.dead = False
        self._take_in(turn)
        gate.check_state(turn)
        if not turn.is_over:
            yield from gate.check_step(turn)
        if not turn.plan.update:
            return
        if (run.edit_pending or run.expects_change) and turn.kind is not Step.ABSURD:
            self._accept_edit(turn)
        if seen.optimizer == run.lead and turn.kind is not Step.NAN_LOSS:
            yield from self._look_at_progress(turn)
        if turn.plan.update:
            self._advance(turn)

    def _take_in(self, turn: Turn) -> None:
        """What the user has changed, and what was measured of the weights."""
        run, seen, ceiling = self.run, turn.seen, self.run.ceiling
        if self._resumed and ceiling.cap is not None and self.cut:
            held = f"a cut from before the resume is in force: it has {messages.cut(ceiling)}"
            turn.notice("cut_in_force", f"{held}. lift_cut() ends it")
        self._resumed = False
        if (lowest := min(seen.rates, default=0.0)) < 0 and run.first_time("negative_lr"):
            turn.reason, what = "negative_lr", f"the learning rate is negative ({lowest:.3g})"
            turn.note("warn", f"{what}, as when a decay is stepped past its end; held it at zero")
        if seen.loss is not None:
            run.last_turns[seen.optimizer] = seen.step
            if seen.step - run.last_turns.get(run.lead, -t.HISTORY) >= t.HISTORY:
                run.lead = seen.optimizer
        if seen.regrouped:
            turn.recent.forget_norms()
            run.weight_norm, run.progress.eras = (0.0, 0), []
        if run.expects_change and seen.is_finite:
            # One batch of a converged run says little of how large a loss or a norm may be.
            first = max(turn.recent.first or 0.0, seen.loss or 0.0, key=abs) or None
            turn.recent = Recent(turn.recent.age, first, peak=turn.recent.usual_norm)
            run.recents, run.weight_norm = {seen.optimizer: turn.recent}, (0.0, 0)
        if seen.decay > t.RISE * (seen.decay if run.decay is None else run.decay):
            turn.new_baseline()  # more regularisation costs training loss, on purpose
        run.decay = seen.decay if run.progress.best is None or run.decay is None else run.decay
        if seen.moves and not run.mobility and max(seen.moves) > 0 and not seen.corrupt:
            run.mobility = per_rate([t.FIRST_MOVE * move for move in seen.moves], self._rate_sums)

    def _accept_edit(self, turn: Turn) -> None:
        run, recent, loss = self.run, turn.recent, turn.seen.loss
        rose = loss is not None and (loss - recent.level) > t.STEEP * recent.noise > 0
        self._end_trial(turn, restore=False)
        if rose and not run.expects_change:
            moved = f"the loss moved from {number(recent.level)} to {number(loss or 0.0)}"
            message = f"the weights were changed outside the optimizer and {moved}; kept the change"
            turn.notice("weights_edited", message, "rebaseline", old_loss=recent.level)
        run.edit_pending = run.expects_change = False
        turn.begin_history()

    def _look_at_progress(self, turn: Turn) -> Asking[None]:
        run, recent, seen = self.run, turn.recent, turn.seen
        if len(run.slopes) < t.READINGS and seen.can_compare and run.expected_move > t.FAR:
            yield from evidence.read_slope(turn)  # before such a rate has ruined the weights
        if run.too_fast:
            yield from evidence.answer_too_fast(turn)
        if self._is_block_over() and not turn.is_over:
            self._end_block(turn)
        if run.trial is not None and not turn.is_over:
            yield from remedy.judge_trial(turn)
        if recent.age % t.FEW == 0 and not turn.is_over:
            self._assess_risk(turn)
        if recent.age % t.STRIDE == 0 and not turn.is_over:
            yield from evidence.watch(turn)
        elif run.incident and not turn.is_over and recent.spans(seen.loss or 0.0) > t.ABSURD:
            yield from evidence.watch(turn)  # rare batches may hold most of the loss

    def _end_block(self, turn: Turn) -> None:
        run, recent, seen, updates = self.run, turn.recent, turn.seen, self.run.budgets.updates
        rates = [total / max(self._summed, 1) for total in self._rate_sums] or run.ceiling.rates
        self._rate_sums, self._summed = [], 0
        moves = seen.moves
        run.progress.add(Block(updates, recent.level, recent.noise, recent.norm, rates, moves))
        if updates == t.BLOCK and moves and "lower_lr" not in run.tried:
            run.mobility = per_rate(moves, rates)
        run.progress.note_waste(recent.first or 0.0)
        settled = (t.RISE * b.rate >= run.ceiling.rate for b in run.progress.blocks[-t.STREAK :])
        if run.progress.best is run.progress.blocks[-1] and all(settled):
            run.ceiling.jumped = False  # the run has shown that it can take that rate
        run.swing *= 0.5 ** (t.BLOCK / updates)
        # A loss that has risen is for the comparison to explain, and one block says little.
        if max(moves, default=0.0) > t.WILD or (run.incident is None and updates > t.BLOCK):
            run.too_fast |= bool(recent.losses) and run.progress.waste > turn.caution * t.FAR
        run.too_fast |= run.progress.has_collapsed(run.mobility, recent.first or 0.0)
        if seen.step >= run.backoff.until and not (run.incident or run.trial):
            if run.ceiling.cap is not None:
                remedy.let_rate_rise(turn)
            elif not run.budgets.recent_skips(seen.step):
                run.tried = {}

    def _assess_risk(self, turn: Turn) -> None:
        run, recent, progress = self.run, turn.recent, self.run.progress
        self.trend = None
        if progress.eras and not run.cannot_judge:
            age, pace = run.budgets.updates - progress.since, progress.blocks[-1]
            now = recent.level, recent.noise, recent.norm, pace.rate, pace.move
            era = trend.Era(age - t.BLOCK, age, *now)
            self.trend = trend.measure(progress.eras, era, recent.first or 0.0)
        run.risk = risk.estimate(self.trend, turn.caution)
        if self.trend and run.risk >= t.WARN_RISK and not self._warned:
            message, numbers = messages.about_risk(self.trend, run.risk)
            turn.reason = "rising_risk"
            turn.note("warn", message, None, **numbers)
        self._warned = run.risk >= (t.WARN_RISK / 2 if self._warned else t.WARN_RISK)

    def _advance(self, turn: Turn) -> None:
        """An update goes ahead."""
        run, snapshot = self.run, self.run.history.on_probation()
        turn.recent.accept(turn.seen)
        run.budgets.advance()
        self._rate_sums = [
            a + b for a, b in zip_longest(self._rate_sums, run.ceiling.rates, fillvalue=0.0)
        ]
        self._summed += 1
        if turn.kind is Step.ABSURD:
            return
        if snapshot is not None:
            snapshot.probation -= 1
            best, snapshot.block = run.progress.best, next(reversed(run.progress.blocks), None)
            snapshot.good = not (snapshot.probation or run.incident) and (
                best is None or turn.recent.latest <= best.loss + best.noise
            )
        elif run.budgets.updates >= run.next_snapshot:
            turn.take_snapshot()

    def _is_block_over(self) -> bool:
        blocks = self.run.progress.blocks
        return self.run.budgets.updates - (blocks[-1].age if blocks else 0) >= t.BLOCK

    def _proven_better(self) -> Snapshot | None:
        incident = self.run.incident
        if any(recent.blamed for recent in self.run.recents.values()):
            return self.run.sound_snapshot()
        return self.history.best() if incident and incident.is_damage else None

    def _end_trial(self, turn: Turn, restore: bool) -> None:
        """Before its time, so a remedy that has not shown itself to be better goes."""
        if self.run.trial is not None and not self.run.trial.ahead:
            remedy.take_back(turn, restore)

    def _as_mode_allows(self, turn: Turn) -> Plan:
        """An observer cannot know how the run would have answered a remedy.

        So it reports each incident up to its first heavy one, and takes what follows as normal.
        """
        plan, run = turn.plan, self.run
        if plan.restore is not None:
            self._rate_sums, self._summed = [], 0
        if self._config.mode != "observe":
            return plan
        if not plan.decisions:
            return Plan()
        if any(decision.action in HEAVY for decision in plan.decisions):
            backoff, first = run.backoff, turn.recent.first
            turn.start_afresh(run.budgets.furthest)
            run.recents[turn.seen.optimizer] = Recent(first=first)
            run.ceiling.lift()
            run.dead, run.backoff = not turn.seen.is_finite, backoff
            backoff.begin(turn.seen.step, lost_at=run.ceiling.rate)
            self.begin(turn.seen.step + 1)
        return Plan(decisions=[replace(decision, applied=False) for decision in plan.decisions])

    def _between_steps(self, step: int) -> Turn:
        return Turn(self._config, self.run, Observation(step, None, None, optimizer=self.run.lead))
