"""Answers what is not finite, or absurd, at once and in any phase. No loss need judge that."""

import math

from autoguard import thresholds as t
from autoguard.decide import messages
from autoguard.decide.actions import (
    Action,
    Finding,
    LeaveToScaler,
    Log,
    Skip,
    Stop,
    UndoFault,
    UndoRemedy,
)
from autoguard.decide.context import StepContext
from autoguard.decide.phases import Phases
from autoguard.predict.recent import Step
from autoguard.record.text import number

BAD_DATA = ("bad_input", "ids_out_of_range")  # origins that the weights cannot explain


def check_state(step: StepContext) -> list[Action]:
    """One huge weight may spoil only the few batches that use it, so their size is checked too."""
    run, size, (before, then) = step.run, step.seen.weight_norm, step.run.weight_norm
    young = run.budgets.updates <= 2 * then + t.HISTORY
    loaded = run.edit_pending and step.recent.spans(step.seen.loss or 0.0) <= t.ABSURD
    leap = t.OUTLIER if loaded else t.LEAP  # the user's weights may be of another scale
    if step.seen.corrupt:
        text = "the weights or the optimizer state held a non-finite value"
        step.kind, finding = Step.NON_FINITE, Finding("non_finite_state", text)
    elif size and young and 0 < step.caution * leap * before < size:
        text = f"the weights grew {number(size / before)}x at once"
        step.kind, finding = Step.ABSURD, Finding("weights_leapt", text)
    else:
        if size and run.budgets.updates >= t.BLOCK:  # weights near zero grow by any factor
            run.weight_norm = size, run.budgets.updates
        return []
    run.weight_norm = 0.0, 0
    return [UndoFault(finding)]


def check_step(step: StepContext, phases: Phases) -> list[Action]:
    """Whether a bad step calls for more than holding it back."""
    seen, recent = step.seen, step.recent
    step.kind = kind = recent.screen(seen, step.caution, 2 * step.run.hard_data_loss)
    if kind is Step.NORMAL:
        recent.streak, recent.unusable, recent.blamed = 0, 0, False
        return []
    empty = kind is Step.NAN_LOSS and not seen.grad_norm
    unusable = seen.overflow or empty or (recent.unusable and kind is Step.NON_FINITE)
    recent.unusable = recent.unusable + 1 if unusable else 0
    if kind in (Step.ABSURD, Step.NON_FINITE):
        recent.streak += 1
    elif kind is not Step.OVERFLOW:
        recent.streak, recent.blamed = 0, False
    finding = messages.about_step(kind, seen, recent)
    if recent.unusable > t.LONGEST_STREAK:
        finding = finding.adding(f", {recent.unusable} times in a row", "no_usable_steps")
        return [Stop(finding, "no_targets" if empty else None)]
    if kind is Step.NAN_LOSS:
        return [Log("warn", finding)] if empty or step.run.first_time("non_finite_loss") else []
    if recent.streak and kind is not Step.OVERFLOW:
        return _ask_older_weights(step, phases, finding)
    return []


def hold_back(step: StepContext) -> list[Action]:
    """What is left for a bad step that led to no rollback."""
    run, seen, recent, kind = step.run, step.seen, step.recent, step.kind
    finding = messages.about_step(kind, seen, recent)
    actions: list[Action] = []
    if kind is Step.ABSURD and (spans := recent.spans(seen.loss or 0.0)) > step.caution * t.OUTLIER:
        run.outliers = [*(s for s in run.outliers if seen.step - s < t.SKIP_WINDOW), seen.step]
        # Beside the very largest, the other batches would be lost in the rounding.
        if (recent.streak if spans > t.OUTLIER**2 else len(run.outliers)) <= t.RARE:
            return [Skip(finding)]
        if not seen.overflow:
            recent.peak = max(recent.peak, seen.grad_norm or 0.0)
            normal = "; such batches keep coming, so took them as normal"
            actions.append(Log("rebaseline", finding.adding(normal, "unexplained")))
    if seen.overflow:
        actions.append(LeaveToScaler())
    elif kind is Step.NON_FINITE:
        actions.append(Skip(finding))
    return actions


def _ask_older_weights(step: StepContext, phases: Phases, finding: Finding) -> list[Action]:
    """A batch that they find as hard is data."""
    run, recent, streak = step.run, step.recent, step.recent.streak
    older = phases.sound_snapshot(run.history)
    if phases.trial and phases.trial.is_one_batch:
        _note_hard_data(step)
        return [UndoRemedy()]  # these are the older weights, and they do no better
    if older is None and step.config.mode != "observe":
        return []
    if step.seen.origin in BAD_DATA or (streak > t.BAD_STREAK and streak % t.FEW):
        return []
    stops, too_fast = step.config.mode == "stop", run.expected_update > t.FIRST_MOVE
    if older is None or (losses := step.losses_on(older.key)) is None:
        is_due = streak in (t.BAD_STREAK, t.BAD_STREAK * t.FEW) or (stops and too_fast)
        return [UndoFault(finding, untested=True)] if is_due else []
    usual = older.recents.get(step.seen.optimizer)
    spans = (usual if usual and usual.losses else recent).spans(loss := losses[older.key])
    passed = math.isfinite(loss) and spans <= 1
    again = recent.blamed and (step.kind is Step.ABSURD or streak >= t.BAD_STREAK)
    recent.blamed = passed
    if not passed and streak >= t.BAD_STREAK and t.ABSURD * loss > (step.seen.loss or 0.0):
        _note_hard_data(step)
    return [UndoFault(finding)] if passed and (again or too_fast or stops) else []


def _note_hard_data(step: StepContext) -> None:
    """So that a hard source is not taken for damage when its turn comes again."""
    loss = step.seen.loss or 0.0
    if step.kind is Step.ABSURD and step.recent.spans(loss) < t.OUTLIER:
        step.run.hard_data_loss = max(step.run.hard_data_loss, loss)
