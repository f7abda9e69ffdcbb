"""From an observation to the findings that the ladder answers."""

import math
from collections.abc import Iterator, Mapping

from autoguard import thresholds as t
from autoguard.decide import causes, triggers
from autoguard.decide.experiments import Hold, tolerance
from autoguard.decide.ladder import Finding
from autoguard.decide.plan import LIVE
from autoguard.decide.remedies import Remedies
from autoguard.decide.run_state import Alert, OptimizerState, Streak
from autoguard.predict.assessment import BAD_STATE, BAD_STEPS, Step


def in_step(step: Remedies) -> list[Finding]:
    run = step.run
    seen, own, predictor = step.seen, step.own, step.own.predictor
    if run.expects_change and seen.is_finite and not seen.corrupt:
        _begin_anew(step)
    step.kind = kind = predictor.screen(seen)
    if kind in BAD_STATE:
        return [Finding.CORRUPT]
    empty = kind is Step.NAN_LOSS and not seen.grad_norm
    if seen.overflow or empty or (own.unusable and kind is Step.NON_FINITE):
        own.unusable += 1
        if own.unusable > t.LONGEST_STREAK:
            return [_give_up_on_unusable(step, empty)]
    else:
        own.unusable = 0
    own.nan_losses = own.nan_losses + 1 if kind is Step.NAN_LOSS else 0
    if kind in BAD_STEPS:
        return _in_bad_step(step)
    if kind is Step.OVERFLOW:
        return [Finding.OVERFLOW]
    findings = [Finding.NAN_LOSS] if empty or own.nan_losses == 1 else []
    if own.streak.steps:
        own.streak = Streak()
    if run.edit_pending:
        return [*findings, Finding.EDITED]
    return findings + _learn(step)


def in_comparison(step: Remedies, losses: Mapping[int, float], old_key: int) -> Finding | None:
    run, streak, old = step.run, step.own.streak, losses[old_key]
    if streak.steps:
        streak.old_weights_pass = _is_ordinary(step, old)
        return Finding.DAMAGED if streak.old_weights_pass and streak.steps > 1 else None
    if run.trial is not None:
        run.trial.note(losses[LIVE], old)
        return run.trial.weigh(step.seen.step, step.now, step.own.ceiling.scheduled)
    if run.incident is None or not math.isfinite(losses[LIVE] - old):
        return None
    run.incident.note(losses[LIVE], old, step.now)
    return run.incident.weigh(step.seen.step, step.now)


def _in_bad_step(step: Remedies) -> list[Finding]:
    seen, streak, predictor = step.seen, step.own.streak, step.own.predictor
    streak.steps += 1
    streak.blown_up |= predictor.spans(seen.loss or 0.0) > 1 and seen.loss != math.inf
    if streak.old_weights_pass:  # in a hold; and the live ones fail again after it
        return [Finding.DAMAGED]
    findings = []
    # Asked again before the level is taken as normal, as wild data may have wrecked the weights.
    # And at once where that costs no step, so that a run which ends now has its proof.
    at_once = streak.steps == 1 and streak.blown_up and seen.can_compare and not step.run.trial
    if (at_once or streak.steps in (t.STREAK, t.WILD_STEPS)) and seen.origin not in causes.BAD_DATA:
        findings.append(Finding.BAD_STREAK)
    if step.kind is not Step.NON_FINITE and streak.steps > t.WILD_STEPS:
        return [Finding.DATA_CHANGED, Finding.OVERFLOW] if seen.overflow else [Finding.DATA_CHANGED]
    if step.kind is not Step.WILD:
        return [*findings, Finding.BAD_BATCH]
    if seen.overflow:
        return [*findings, Finding.OVERFLOW]
    return [*findings, Finding.SPIKE] if predictor.is_spike(seen.grad_norm) else findings


def in_hold(step: Remedies, hold: Hold) -> list[Finding]:
    seen, step.plan.update = step.seen, False
    if seen.corrupt:
        step.kind = Step.CORRUPT
        return [Finding.CORRUPT]
    if seen.edited:
        return [Finding.EDITED]
    if seen.optimizer != hold.optimizer:
        return [Finding.HELD_ENOUGH] if seen.step >= hold.deadline else []
    kind = step.own.predictor.judge(seen.loss, seen.grad_norm, seen.overflow)
    hold.steps -= 1
    hold.failed = kind in BAD_STEPS or not _is_ordinary(step, seen.loss)
    if seen.loss is not None and math.isfinite(seen.loss):
        hold.losses.append(seen.loss)
    return [] if hold.steps else [Finding.HELD_ENOUGH]


def _learn(step: Remedies) -> list[Finding]:
    seen, own = step.seen, step.own
    limit = own.clip_norm or math.inf
    findings = [Finding.SPIKE] if step.kind is Step.SPIKE or (seen.grad_norm or 0) > limit else []
    if own.predictor.accept(seen.loss, seen.grad_norm, own.ceiling.rate):
        findings += _in_statistics(step)
    return findings


def _in_statistics(step: Remedies) -> Iterator[Finding]:
    run, own, now, at = step.run, step.own, step.now, step.seen.step
    if run.stood_down_until is not None and at >= run.stood_down_until:
        run.stood_down_until = None
    if own is not run.lead:
        return
    if _is_cut_old(step, own):
        yield Finding.CALM
    if run.adversarial:
        if now.steady_rate and not now.climb:
            own.predictor.vouch_for_rate()
        if (risk := _in_risk(step)) is not None:
            yield risk
        return
    rematch = run.rematch and now.age >= t.WINDOW + t.PROBATION
    if run.may_contest(at) and (rematch or triggers.is_too_fast(own)):
        yield Finding.TOO_FAST
    if (risk := _in_risk(step)) is not None:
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


def _in_risk(step: Remedies) -> Finding | None:
    run, own, now = step.run, step.own, step.now
    waited = step.seen.step - own.alert_since
    # A GAN's norms drift as its players gain on each other, so only its rate is judged.
    risk = 0.0 if run.adversarial and not now.climb else now.risk
    if own.alert is Alert.CALM:
        # In the first steps of a warm-up, a few batches can make any loss seem to stall.
        needed = t.CUT_RISK if now.age < t.WINDOW and now.climb else t.WARN_RISK
        return Finding.RISK_RISING if risk >= needed else None
    if risk < t.WARN_RISK / 2:
        return Finding.RISK_PASSED if waited >= t.WINDOW else None
    # The first steps of any run are rough, and new data raises the risk too.
    can_test = step.config.mode == "protect"
    if now.age < 2 * t.WINDOW or causes.data_may_explain(run, own, can_test):
        return None
    if can_test and tolerance(now) == t.DAMAGE_AT_RESTART:
        return None  # so does a warm restart, and this rate has worked before
    if own.alert is Alert.WARNED:
        return Finding.RISK_HIGH if waited >= t.PROBATION and risk >= t.TIGHTEN_RISK else None
    return _under_tight_clip(step, waited)


def _under_tight_clip(step: Remedies, waited: int) -> Finding | None:
    run, now = step.run, step.now
    # A climb must outlast one step up from a steady rate, as in a warm-up by epochs.
    if waited < (t.CLIMB if now.past_steady else t.STRIDE) or not run.may_contest(step.seen.step):
        return None
    persists = waited >= t.WINDOW and not triggers.loss_says_nothing(run, now)
    needed = (t.WARN_RISK if now.climb else t.TIGHTEN_RISK) if persists else t.CUT_RISK
    if now.risk < needed or not triggers.risk_is_backed(run, now):
        return None
    if run.adversarial or now.signed or not now.update_size:
        return Finding.RISK_LASTING  # nothing could judge a contest, or show the need for one
    # A lower rate alone will do while the weights are still sound.
    overshot = now.climb and not 0 < t.CUT * now.past_steady <= 1
    sound = now.has_healed and not overshot and now.update_size < t.FAST_UPDATE / 2
    return Finding.RISK_LASTING if sound else Finding.TOO_FAST


def _is_cut_old(step: Remedies, own: OptimizerState) -> bool:
    """A cut is forgiven in time, for as long as the updates stay of a sound size."""
    run, now, cap = step.run, own.predictor.assessment, own.ceiling.cap
    calm = step.seen.step - run.calm_since
    took = run.last_rollback.took if run.last_rollback else 0
    forgiven = calm >= max(t.FORGIVE_STEPS, t.FORGIVE_SHARE * now.age, t.STREAK * took)
    if forgiven and run.tried and not run.budgets.recent_skips(step.seen.step):
        run.tried.clear()
    if cap is None or own.alert:
        return False
    return forgiven and own.ceiling.rate <= own.predictor.rate_for(t.SOUND_UPDATE)


def _is_ordinary(step: Remedies, loss: float | None) -> bool:
    return loss is None or step.own.predictor.spans(loss) <= 1


def _give_up_on_unusable(step: Remedies, empty: bool) -> Finding:
    step.own.streak = Streak()  # it holds only the last part of this run of steps
    step.explain(Finding.NAN_LOSS if empty else Finding.BAD_BATCH)
    why = f"{step.why} for {step.own.unusable} steps in a row"
    return step.give_up("no_usable_steps", why, "no_targets" if empty else None)


def _begin_anew(step: Remedies) -> None:
    """The announced change is here. No rollback goes back across it."""
    run = step.run
    run.expects_change = run.edit_pending = False
    run.next_contest = max(run.next_contest, step.seen.step + t.WINDOW)
    for predictor in run.predictors:
        predictor.forget_levels()
        predictor.forget_start()
    step.begin_history()
