"""Each remedy: what it changes in the state and the plan, and the decision that reports it."""

from typing import Any

from autoguard.config import GuardConfig
from autoguard.decide import blame, history, wording
from autoguard.decide.budgets import SKIP_WINDOW, Budgets
from autoguard.decide.ledger import PROBATION, Entry, Ledger
from autoguard.decide.plan import Plan, Stop
from autoguard.decide.state import Alert, Channel, PolicyState, Relapse
from autoguard.decide.trial import Trial
from autoguard.predict import heat
from autoguard.predict.findings import Finding
from autoguard.predict.observation import Observation
from autoguard.predict.predictor import Predictor
from autoguard.record.text import count, number
from autoguard.record.types import Decision

PERSISTENT_OVERFLOWS = 20  # in a row; a scaler needs fewer to come down from its first scale


class Remedies:
    """`seen`, `channel` and `plan` belong to the step that is being decided."""

    def __init__(self, config: GuardConfig, state: PolicyState | None = None) -> None:
        self.config = config
        self.state = state or PolicyState()
        self.ledger = Ledger(config.max_rollback_steps)
        self.interval = min(config.snapshot_interval, max(config.max_rollback_steps // 2, 1))
        self.caution = config.sensitivity**-0.5
        self.skip_budget = int(config.max_skip_share * SKIP_WINDOW)
        self.seen, self.channel, self.plan = Observation(0, None, None), Channel(), Plan()
        self._before: tuple[float, float | None] = 0.0, None
        for channel in self.state.channels:
            channel.predictor.caution = self.caution

    # What the engine asks.

    def begin(self, step: int, channels: int = 1) -> int | None:
        """At a start or a resume. Returns the key of the first snapshot."""
        self._channel(channels - 1)
        self.ledger = Ledger(self.config.max_rollback_steps)
        due = self.state.next_snapshot
        key = history.anchor(self.state, self.ledger, step, self.interval)
        self.state.next_snapshot = due or self.state.next_snapshot
        return key

    def halt(self, step: int, cause: str, situation: str) -> Plan:
        """Stops for a fault that the engine found by itself."""
        plan = self._open(Observation(step, None, None))
        self.stop(cause, situation, None)
        return plan

    @property
    def risk(self) -> float:
        return max([channel.predictor.risk for channel in self.state.channels], default=0.0)

    @property
    def audit_due(self) -> bool:
        """The state is checked before a snapshot of it is trusted, and after a wild step."""
        entry = history.on_probation(self.ledger)
        ending = entry is not None and entry.calm == PROBATION - 1
        return ending or any(
            decision.reason == Finding.WILD.value for decision in self.plan.decisions
        )

    @property
    def overflows_persist(self) -> bool:
        return any(channel.unusable > PERSISTENT_OVERFLOWS for channel in self.state.channels)

    @property
    def sample_due(self) -> bool:
        return heat.sample_due(self.channel.predictor.baseline.count)

    @property
    def scales(self) -> list[float]:
        """What to multiply each group's rate by; empty if there is no cut."""
        ceiling = self.channel.ceiling
        return [group.scale for group in ceiling.groups] if ceiling.is_cut else []

    # The light remedies.

    def skip(self, finding: Finding, why: str) -> None:
        self.plan.update = False
        self.state.budgets.skip(self.seen.step)
        if self.config.mode == "stop":
            self.stop(
                finding.value, why, self._cause_of_wild_step() if finding is Finding.WILD else None
            )
        else:
            self.note("skip", finding.value, f"{why}; skipped the step")

    def clip(self, limit: float, finding: Finding) -> None:
        reason, why = finding.value, f"the gradient norm was {number(self.seen.grad_norm or 0.0)}"
        why = self.describe(finding) if finding is Finding.SPIKE else why
        if self.config.mode == "stop":
            self.note("warn", reason, why)
            return
        self.plan.clip = limit
        reason = reason if finding is Finding.SPIKE else "tightened_clip"
        self.note("clip", reason, f"{why}; clipped it to {number(limit)}", clipped_to=limit)

    def warn(self) -> None:
        self._move_to(Alert.WARNED)
        predictor = self.channel.predictor
        self.note("warn", "rising_risk", wording.describe_risk(predictor), **predictor.signals)

    def tighten_clip(self, limit: float) -> None:
        if self.config.mode == "stop":
            return
        self._move_to(Alert.TIGHTENED)
        self.channel.clip_norm, predictor = limit, self.channel.predictor
        message = f"{wording.describe_risk(predictor)}; tightened the clip norm to {number(limit)}"
        self.note("tighten_clip", "rising_risk", message, **predictor.signals)

    def stand_down(self) -> None:
        self._move_to(Alert.CALM)
        if self.channel.clip_norm is not None:
            self.channel.clip_norm = None
            self.note("relax", "calm", "the risk has passed; lifted the clip norm")

    def settle(self) -> None:
        """The norm has found a new level and stays there, with no harm to the loss."""
        self._move_to(Alert.CALM)
        base = self.channel.predictor.baseline
        base.best.norm, base.best.high_norm = base.recent.norm, base.recent.high_norm
        base.best.noise, self.channel.predictor.risk = base.recent.noise, 0.0
        self.channel.clip_norm = None
        self.note("relax", "new_level", "the run is steady at a new level; lifted the clip norm")

    def lower_rate(self, to: float, reason: str, why: str) -> None:
        state, channel = self.state, self.channel
        if state.budgets.cuts > self.config.max_lr_cuts - 1:
            self.stop("cut_budget", f"{why}, but the learning-rate cuts are spent", "unknown")
            return
        state.budgets.cuts += 1
        state.calm_since = channel.alert_since = self.seen.step
        factor = to / channel.ceiling.rate if channel.ceiling.rate else 1.0
        # Optimizers under one guard are cut together, to keep the balance between them.
        for other in state.channels:
            if other.ceiling.rate:
                share = factor if other is channel else max(factor, blame.RELAPSE_CUT)
                other.ceiling.cut(other.ceiling.rate * share)
        self.note("lower_lr", reason, f"{why}; {wording.describe_cut(channel)}")

    def relax_rate(self, factor: float, largest_update: float) -> None:
        state = self.state
        calm, state.calm_since = self.seen.step - state.calm_since, self.seen.step
        cool = (c for c in state.channels if c.predictor.heat.size * factor <= largest_update)
        if sum(channel.ceiling.relax(factor) for channel in cool):
            message = (
                f"{calm} calm steps; raised the learning rate to {self.channel.ceiling.rate:.3g}"
            )
            self.note("relax", "calm", message)

    # The heavy ones.

    def roll_back(
        self, target: Entry, finding: Finding, why: str, trial: Trial | None = None
    ) -> None:
        state, ledger, step = self.state, self.ledger, self.seen.step
        discarded = state.budgets.depth - target.depth
        message = f"{why}; rolled back to step {target.step}"
        self.note(
            "rollback", finding.value, message, to_step=target.step, discarded_steps=discarded
        )
        ledger.drop_after(target)
        if trial is not None:
            trial.depth = state.budgets.depth
            trial.predictors = [channel.predictor for channel in state.channels]
            self.plan.stash = ledger.stash = ledger.new_key(step, keep=target)
            state.trial = trial
            message = f"holding the restored weights still for {trial.steps} batches, to test them"
            self.note("hold", "testing_weights", message, steps=trial.steps)
        self.plan.restore, self.plan.update = target.key, False
        state.budgets.rollbacks += 1
        self._set_depth(target.depth)
        for index, channel in enumerate(state.channels):
            known = index < len(target.predictors)
            channel.predictor = target.predictors[index].copy() if known else self._predictor()
            channel.predictor.last_good = max(channel.predictor.last_good, target.step)
            channel.alert, channel.clip_norm = Alert.CALM, None

    def uphold(self, to_step: int, cut_to: float | None, reason: str, why: str) -> None:
        """The rollback stands."""
        state, step = self.state, self.seen.step
        state.relapse = Relapse(
            step, to_step, blame.relapses(state, step) + 1, state.budgets.furthest
        )
        state.calm_since = step
        if cut_to is not None:
            self.lower_rate(min(cut_to, self.channel.ceiling.rate), reason, why)

    def undo_rollback(self, trial: Trial, held: float | None) -> None:
        state, stash = self.state, self.ledger.stash
        state.trial = self.ledger.stash = None
        state.budgets.rollbacks = max(state.budgets.rollbacks - 1, 0.0)
        if stash is None:  # there was no memory for it, or the run was resumed since
            return
        self.plan.restore, restored = stash, trial.depth - state.budgets.depth
        self._set_depth(trial.depth)
        for channel, predictor in zip(state.channels, trial.predictors, strict=False):
            channel.predictor = predictor
        message = (
            f"the step was as bad on trusted weights (loss {number(held or 0.0)}), so they were "
            f"not the cause; brought back {count(restored, 'step')} of work"
        )
        self.note("undo_rollback", "data_changed", message, restored_steps=restored)

    def rebaseline(self, loss: float) -> None:
        state, old = self.state, self.channel.predictor.baseline
        self.start_afresh()
        if old.top_norm and not self.channel.predictor.adversarial:
            # The first gradients of new data can be large enough to kill a network.
            self._move_to(Alert.TIGHTENED)
            # An adaptive optimizer loses no speed to a tight clip, and keeps its moments fresh.
            self.channel.clip_norm = old.top_norm if self.seen.proportional else old.peak_norm / 2
        moved = f"the loss moved from {number(old.best.loss)} to {number(loss)} for good"
        self.note(
            "rebaseline", "data_changed", f"{moved}; took that as normal", old_loss=old.best.loss
        )
        self.plan.update = False
        state.anchor_depth = state.budgets.depth
        self.plan.snapshot = history.anchor(state, self.ledger, self.seen.step + 1, self.interval)

    def start_afresh(self) -> None:
        for channel in self.state.channels:
            channel.predictor, channel.waited = self._predictor(), None
            channel.predictor.last_good = self.seen.step
            channel.alert, channel.clip_norm = Alert.CALM, None

    def stop(self, reason: str, situation: str, cause: str | None) -> None:
        state, best = self.state, self.ledger.best()
        facts: dict[str, Any] = {"lr": self.channel.ceiling.rate}
        facts["skip_share"] = len(state.budgets.recent_skips(self.seen.step)) / self.window
        if best is not None:
            facts |= {"to_step": best.step, "discarded_steps": state.budgets.depth - best.depth}
        self.note("stop", reason, f"{situation}; stopped the run", **facts)
        tried = wording.remedies(state.tried)
        self.plan.stop = Stop(reason, situation, tried, cause, facts, best.step if best else None)
        self.plan.update, self.plan.snapshot = False, None
        self.plan.restore = best.key if best else None
        # Whoever resumes from the stop's checkpoint has mended something, and gets a fresh start.
        depth = best.depth if best else state.budgets.depth
        self.start_afresh()
        for channel in state.channels:
            channel.unusable = 0
        self.state = PolicyState(state.channels, Budgets(depth=depth, furthest=depth))
        self.state.calm_since = self.seen.step

    # Book-keeping.

    def advance(self, calm: bool) -> None:
        """An update goes ahead."""
        state = self.state
        state.budgets.advance()
        history.note_step(state, self.ledger, self.seen, calm)
        if (
            calm
            and state.budgets.depth >= state.next_snapshot
            and not history.on_probation(self.ledger)
        ):
            self.plan.snapshot = history.record(
                state, self.ledger, self.seen.step + 1, self.interval
            )

    @property
    def window(self) -> int:
        return min(self.seen.step + 1, SKIP_WINDOW)

    def describe(self, finding: Finding) -> str:
        return wording.describe(finding, self.seen, self.channel.predictor)

    def note(self, action: str, reason: str, message: str, **evidence: Any) -> None:
        channel, (rate_before, clip_before) = self.channel, self._before
        self._before = channel.ceiling.rate, channel.clip_norm
        self.state.tried[action] = self.state.tried.get(action, 0) + 1
        known_rate = bool(channel.ceiling.groups)
        decision = Decision(
            step=self.seen.step,
            action=action,
            reason=reason,
            message=message,
            evidence={**evidence, **wording.evidence(self.seen, channel.predictor)},
            lr_before=rate_before if known_rate else None,
            lr_after=channel.ceiling.rate if known_rate else None,
            clip_before=clip_before,
            clip_after=evidence.get("clipped_to", channel.clip_norm),
        )
        self.plan.decisions.append(decision)

    def _open(self, seen: Observation) -> Plan:
        self.seen, self.plan = seen, Plan()
        self.channel = channel = self._channel(seen.channel)
        channel.ceiling.follow(seen.rates)
        self._before = channel.ceiling.rate, channel.clip_norm
        return self.plan

    def _channel(self, index: int) -> Channel:
        channels = self.state.channels
        while len(channels) <= index:
            channels.append(Channel(self._predictor()))
            for channel in channels:
                channel.predictor.adversarial = len(channels) > 1
        return channels[index]

    def _predictor(self) -> Predictor:
        return Predictor(self.caution, adversarial=len(self.state.channels) > 1)

    def _move_to(self, alert: Alert) -> None:
        self.channel.alert, self.channel.alert_since = alert, self.seen.step

    def _set_depth(self, depth: int) -> None:
        state = self.state
        state.budgets.depth = depth
        state.next_snapshot = depth + min(history.FIRST_INTERVAL, self.interval)

    def _cause_of_wild_step(self) -> str:
        channel = self.channel
        too_fast = channel.predictor.heat.since is not None or blame.rate_jumped(channel)
        return "learning_rate" if too_fast else "outlying_batches"
