"""The ladder: the lightest remedy that fits the evidence, then a heavier one if it fails."""

import math

from autoguard.decide import blame, wording
from autoguard.decide.plan import Plan
from autoguard.decide.remedies import Remedies
from autoguard.decide.state import Alert
from autoguard.decide.trial import Trial, Verdict
from autoguard.predict.baseline import WINDOW
from autoguard.predict.damage import FAR_SPANS, GARBAGE_SPANS, WILD_STREAK
from autoguard.predict.findings import Finding
from autoguard.predict.heat import COOL, HOT
from autoguard.predict.observation import Observation

CALM_RISK, WARN_RISK, TIGHTEN_RISK, CUT_RISK = 0.25, 0.5, 0.7, 0.85
TIGHT_CLIP = 3.0  # times the recent median norm
RELAX_STEPS, RELAX_FACTOR = 150, 1.5
# Wild batches are skipped for this long. A bad shard ends; a lasting change must be learnt.
PATIENCE = 14
LONG_PATIENCE = 32  # for garbage
# No change of data explains these, so they need no trial.
PLAINLY_WEIGHTS = (Finding.CORRUPT, Finding.LEAP, Finding.FREAK, Finding.OVERHEATED)
BAD_DATA = ("bad_input", "ids_out_of_range")
SAME_BUG = 2  # rollbacks after which a fault with a known birthplace is taken for a bug
RISING_SHIFTS = 4  # re-baselines, with no recovery between them, that make a divergence
RISEN = 3.0  # and by this factor in all
SAME_LEVEL = 0.5  # of the loss
MOST_UNUSABLE = 40  # steps in a row


class Policy(Remedies):
    """Turns each observation into a plan. `Remedies` carries out the choices made here."""

    def decide(self, seen: Observation) -> Plan:
        plan = self._open(seen)
        channel = self.channel
        if self.state.trial is not None:
            self._judge(self.state.trial)
            return plan
        finding = channel.predictor.assess(seen, channel.ceiling.rate)
        if channel.waited is not None and finding is Finding.JUMP:
            finding = Finding.WILD  # the milder batches of a wild stretch
        elif self._is_familiar(finding):
            finding = Finding.NORMAL
        if finding is Finding.NORMAL or finding is Finding.SPIKE:
            self._train(finding)
        elif finding is Finding.OVERFLOW or finding is Finding.EMPTY:
            self._tolerate(finding)
        elif finding is Finding.NON_FINITE or finding is Finding.WILD:
            self._reject(finding)
        else:
            self._damaged(finding)
        return plan

    def retract(self, seen: Observation, plan: Plan) -> Plan:
        """The update went non-finite while it ran, and the engine has taken it back."""
        self.plan, plan.update = plan, False
        self.state.budgets.depth -= 1
        self._skip(Finding.NON_FINITE, "the update itself made a non-finite value")
        return plan

    def _train(self, finding: Finding) -> None:
        channel, norm = self.channel, self.seen.grad_norm
        predictor = channel.predictor
        channel.waited, channel.unusable = None, 0
        limit = predictor.baseline.peak_norm if finding is Finding.SPIKE else math.inf
        slow = predictor.accept(self.seen, channel.ceiling.rate)
        if slow is not Finding.NORMAL and not self._is_familiar(slow):
            self._damaged(slow)
            return
        calm = self.seen.step - self.state.calm_since
        if channel.alert or predictor.risk >= WARN_RISK:
            self._answer_risk()
        elif calm >= RELAX_STEPS:
            if not self.state.budgets.recent_skips(self.seen.step):
                self.state.tried.clear()
            self.relax_rate(RELAX_FACTOR, COOL / 2)
        elif calm >= WINDOW and blame.cut_overshot(self.state, channel):
            self.relax_rate(RELAX_FACTOR, HOT)
        limit = min(limit, channel.clip_norm or math.inf)
        if norm is not None and norm > limit:
            self.clip(limit, finding)
        if self.plan.stop is None:
            self.advance(calm=not predictor.streak and predictor.risk < TIGHTEN_RISK)

    def _answer_risk(self) -> None:
        """Warn, tighten the clip, then lower the rate; each gets time to work."""
        channel = self.channel
        predictor, waited = channel.predictor, self.seen.step - channel.alert_since
        if channel.alert is Alert.CALM:
            self.warn()
            if blame.cut_fell_short(channel):
                why = "the updates are still large at the capped rate"
                self.lower_rate(blame.MILD_CUT * channel.ceiling.rate, "rising_risk", why)
        elif predictor.risk < CALM_RISK:
            if waited >= WINDOW:
                self.stand_down()
        elif channel.alert is Alert.WARNED:
            if predictor.risk >= TIGHTEN_RISK and predictor.baseline.norms and not predictor.streak:
                self.tighten_clip(TIGHT_CLIP * predictor.baseline.recent.norm)
        elif waited >= WINDOW and predictor.risk >= CUT_RISK and predictor.is_worsening:
            why = wording.describe_risk(predictor)
            self.lower_rate(blame.MILD_CUT * channel.ceiling.rate, "rising_risk", why)
        elif waited >= RELAX_STEPS and not predictor.is_worsening:
            self.settle()

    def _tolerate(self, finding: Finding) -> None:
        """An overflow is the scaler's business, and a zero gradient does no harm."""
        self.channel.unusable += 1
        self.plan.update = finding is Finding.EMPTY
        if self.channel.unusable > MOST_UNUSABLE:
            self._give_up_on_unusable(finding)
        elif finding is Finding.EMPTY:
            self.note("warn", finding.value, f"{self.describe(finding)}; left the step alone")

    def _give_up_on_unusable(self, finding: Finding) -> None:
        self.channel.predictor.streak.clear()  # it holds only the last part of this run of steps
        situation = f"{self.describe(finding)} for {self.channel.unusable} steps in a row"
        self.stop("no_usable_steps", situation, "no_targets" if finding is Finding.EMPTY else None)

    def _reject(self, finding: Finding) -> None:
        """One bad batch is skipped. Several put the weights under suspicion."""
        channel = self.channel
        if channel.unusable:  # overflows that went on until the scale could fall no further
            channel.unusable += 1
            if channel.unusable > MOST_UNUSABLE:
                self._give_up_on_unusable(finding)
                return
        if channel.waited is not None:
            channel.waited += 1
            loss = self.seen.loss or 0.0
            patience = LONG_PATIENCE if loss > channel.predictor.line(GARBAGE_SPANS) else PATIENCE
            if finding is Finding.WILD and channel.waited >= patience:
                self._accept_shift(loss)
                return
        elif channel.predictor.bad_steps >= WILD_STREAK and self.seen.origin not in BAD_DATA:
            self._damaged(finding)
            return
        self._skip(finding, self.describe(finding))

    def _skip(self, finding: Finding, why: str) -> None:
        self.skip(finding, why)
        skipped = len(self.state.budgets.skips)
        if skipped > self.skip_budget and self.plan.stop is None:
            situation = f"{skipped} of the last {self.window} steps had to be skipped"
            self.stop(
                "skip_budget", situation, "outlying_batches" if finding is Finding.WILD else None
            )

    def _damaged(self, finding: Finding) -> None:
        """Rolls back to before the onset; on trial, unless the cause is plain."""
        state, channel, seen = self.state, self.channel, self.seen
        why, relapsed = self.describe(finding), blame.relapses(state, seen.step)
        onset = blame.onset(state, channel, finding, seen.step)
        target = self.ledger.before(onset, seen.step)
        bug = blame.is_sudden_fault(channel, finding, seen)
        too_fast = not bug and blame.implicates_rate(state, channel, finding, seen.step)
        cut_to = blame.cut_for(state, channel, finding, seen) if too_fast else None
        non_finite = finding in (Finding.NON_FINITE, Finding.CORRUPT)
        cause = None if non_finite and not blame.is_blow_up(channel) else "unknown"
        if self.config.mode == "stop":
            suspect = "learning_rate" if too_fast or not channel.ceiling.proven else "unknown"
            self.stop(finding.value, why, cause and suspect)
        elif bug and relapsed >= SAME_BUG:
            self.stop("fault_returns", f"{why}, again after {relapsed} rollbacks", None)
        elif target is None:
            self._without_snapshot(finding, why, cut_to, cause)
        elif seen.step - target.step > self.config.max_rollback_steps:
            situation = f"{why}, and the last good snapshot is past max_rollback_steps"
            self.stop("rollback_too_far", situation, cause)
        elif state.budgets.rollbacks > self.config.max_rollbacks - 1:
            self.stop("rollback_budget", f"{why}, and the rollbacks are spent", cause)
        elif finding in PLAINLY_WEIGHTS or (seen.loss is None and not non_finite):
            self.roll_back(target, finding, why)
            self.uphold(target.step, cut_to, finding.value, "the rate is the likely cause")
        else:
            trial = Trial.open(seen.channel, finding, channel.predictor, target.loss(seen.channel))
            trial.cut_to = cut_to
            self.roll_back(target, finding, why, trial)

    def _judge(self, trial: Trial) -> None:
        seen, ledger = self.seen, self.ledger
        self.plan.update = False
        if seen.corrupt:  # the snapshot itself is bad
            self.state.trial = ledger.stash = None
            del ledger.entries[-1:]
            self._damaged(Finding.CORRUPT)
            return
        match trial.hear(seen, trial.predictors[trial.channel].line(FAR_SPANS)):
            case Verdict.BAD_BATCH:
                self._skip(Finding.NON_FINITE, self.describe(Finding.NON_FINITE))
            case Verdict.BAD_STRETCH:
                self.undo_rollback(trial, seen.loss)
                self.channel.waited = WILD_STREAK + len(trial.losses)
            case Verdict.NEW_DATA:
                self.undo_rollback(trial, trial.held)
                self._accept_shift(trial.held)
            case Verdict.BAD_WEIGHTS:
                self.state.trial = ledger.stash = None
                why = "the restored weights did well on fresh batches"
                to_step = ledger.entries[-1].step if ledger.entries else seen.step
                self.uphold(to_step, trial.cut_to, trial.reason, why)

    def _is_familiar(self, finding: Finding) -> bool:
        """Data that alternates between easy and hard is not put on trial every time."""
        limit, loss = self.channel.familiar_loss, self.seen.loss
        if finding not in (Finding.JUMP, Finding.DRIFT) or limit is None or loss is None:
            return False
        return loss <= limit and not blame.rate_jumped(self.channel)

    def _accept_shift(self, loss: float) -> None:
        """A new level is a change of data. One after another, with no fall between, is not."""
        state, base = self.state, self.channel.predictor.baseline
        last = state.shifts[-1] if state.shifts else math.nan
        recovered = base.gain > abs(last) / 4
        if recovered and abs(loss - last) <= SAME_LEVEL * abs(last):
            self.channel.familiar_loss = max(loss, last) + SAME_LEVEL * abs(last)
        earlier = [] if recovered else state.shifts[:1] + state.shifts[1:][2 - RISING_SHIFTS :]
        state.shifts = [*earlier, loss]
        if len(state.shifts) >= RISING_SHIFTS and loss > RISEN * abs(state.shifts[0]):
            situation = "the loss rose to a new level again and again, on trusted weights too"
            self.stop("rebaseline_budget", situation, "unknown")
        else:
            self.rebaseline(loss)

    def _without_snapshot(
        self, finding: Finding, why: str, cut_to: float | None, cause: str | None
    ) -> None:
        if finding in (Finding.CORRUPT, Finding.NON_FINITE, Finding.WILD):
            if finding is Finding.CORRUPT:
                self.stop("no_snapshot", f"{why}, and there is no snapshot to go back to", cause)
            else:  # only time can tell whether the batches are to blame
                self.channel.waited = WILD_STREAK
                self._skip(finding, why)
            return
        if cut_to is not None:
            self.lower_rate(cut_to, finding.value, why)
        if self.plan.stop is None:
            self._accept_shift(self.seen.loss or 0.0)
