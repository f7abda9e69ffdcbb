"""Answers what is not finite, or absurd. It needs no patience, and no loss that can judge."""

import math

from autoguard import thresholds as t
from autoguard.decide import messages, remedy
from autoguard.decide.plan import Asking
from autoguard.decide.turn import Turn
from autoguard.predict.recent import Step
from autoguard.record.text import number

BAD_DATA = ("bad_input", "ids_out_of_range")  # birthplaces that the weights cannot explain


def check_state(turn: Turn) -> None:
    """One huge weight may spoil only the few batches that use it, so their size is checked too."""
    run, size, (before, then) = turn.run, turn.seen.weight_norm, turn.run.weight_norm
    young = run.budgets.updates <= 2 * then + t.HISTORY
    loaded = run.edit_pending and turn.recent.spans(turn.seen.loss or 0.0) <= t.ABSURD
    leap = t.OUTLIER if loaded else t.LEAP  # the user's weights may be of another scale
    if turn.seen.corrupt:
        turn.kind, turn.reason = Step.NON_FINITE, "non_finite_state"
        turn.why = "the weights or the optimizer state held a non-finite value"
    elif size and young and 0 < turn.caution * leap * before < size:
        turn.kind, turn.reason = Step.ABSURD, "weights_leapt"
        turn.why = f"the weights grew {number(size / before)}x at once"
    else:
        if size and run.budgets.updates >= t.BLOCK:  # weights near zero grow by any factor
            run.weight_norm = size, run.budgets.updates
        return
    remedy.for_fault(turn)
    run.weight_norm = 0.0, 0


def check_step(turn: Turn) -> Asking[None]:
    seen, recent = turn.seen, turn.recent
    turn.kind = kind = recent.screen(seen, turn.caution)
    if kind is Step.NORMAL:
        recent.streak, recent.unusable, recent.blamed = 0, 0, False
        return
    empty = kind is Step.NAN_LOSS and not seen.grad_norm
    unusable = seen.overflow or empty or (recent.unusable and kind is Step.NON_FINITE)
    recent.unusable = recent.unusable + 1 if unusable else 0
    if kind in (Step.ABSURD, Step.NON_FINITE):
        recent.streak += 1
    elif kind is not Step.OVERFLOW:
        recent.streak, recent.blamed = 0, False
    turn.reason, turn.why = messages.about_step(kind, seen, recent)
    if recent.unusable > t.LONGEST_STREAK:
        turn.reason, turn.why = "no_usable_steps", f"{turn.why}, {recent.unusable} times in a row"
        turn.stop("no_targets" if empty else None)
    elif kind is Step.NAN_LOSS:
        if empty or turn.run.first_time("non_finite_loss"):
            turn.note("warn", turn.why)
    elif recent.streak and kind is not Step.OVERFLOW:
        yield from _ask_older_weights(turn)
    if not turn.is_over:
        _hold_back(turn)


def skip(turn: Turn) -> None:
    if turn.config.mode == "stop":
        turn.stop("outlying_batches" if turn.kind is Step.ABSURD else None)
        return
    budgets, turn.plan.update = turn.run.budgets, False
    budgets.skip(turn.seen.step)
    turn.note("skip", f"{turn.why}; skipped the step")
    if len(budgets.skips) > int(turn.config.max_skip_share * t.SKIP_WINDOW):
        window = min(turn.seen.step + 1, t.SKIP_WINDOW)
        turn.reason = "skip_budget"
        turn.why = f"{len(budgets.skips)} of the last {window} steps had to be skipped"
        turn.stop("outlying_batches" if turn.kind is Step.ABSURD else None)


def _ask_older_weights(turn: Turn) -> Asking[None]:
    """A batch that they find as hard is data."""
    run, streak = turn.run, turn.recent.streak
    older = run.sound_snapshot()
    if run.trial and run.trial.ends == run.trial.began:
        remedy.take_back(turn)  # these are the older weights, and they do no better
        return
    if older is None and turn.config.mode != "observe":
        return
    if turn.seen.origin in BAD_DATA or (streak > t.STREAK and streak % t.FEW):
        return
    losses, stops, too_fast = None, turn.config.mode == "stop", run.expected_move > t.FIRST_MOVE
    if turn.seen.can_compare and older is not None:
        turn.plan.compare = (older.key,)
        losses = yield
    if losses is None:
        if streak in (t.STREAK, t.STREAK * t.FEW) or (stops and too_fast):
            remedy.for_fault(turn, untested=True)
        return
    assert older is not None
    usual = older.recents.get(turn.seen.optimizer)
    spans = (usual if usual and usual.losses else turn.recent).spans(loss := losses[older.key])
    passed = math.isfinite(loss) and spans <= 1
    again = turn.recent.blamed and (turn.kind is Step.ABSURD or streak >= t.STREAK)
    turn.recent.blamed = passed
    if passed and (again or too_fast or stops):
        remedy.for_fault(turn)


def _hold_back(turn: Turn) -> None:
    """What is left for the step itself."""
    run, seen, recent, kind = turn.run, turn.seen, turn.recent, turn.kind
    if kind is Step.ABSURD and (spans := recent.spans(seen.loss or 0.0)) > turn.caution * t.OUTLIER:
        run.outliers = [*(s for s in run.outliers if seen.step - s < t.SKIP_WINDOW), seen.step]
        # Beside the very largest, the other batches would be lost in the rounding.
        if (recent.streak if spans > t.OUTLIER**2 else len(run.outliers)) <= t.RARE:
            skip(turn)
            return
        if not seen.overflow:
            recent.peak, turn.reason = max(recent.peak, seen.grad_norm or 0.0), "unexplained"
            turn.note("rebaseline", f"{turn.why}; such batches keep coming, so took them as normal")
    if seen.overflow:
        turn.plan.update, turn.plan.left_to_scaler = False, True
    elif kind is Step.NON_FINITE:
        skip(turn)
    elif (seen.grad_norm or 0.0) > turn.caution * t.SPIKE * (limit := recent.usual_norm) > 0:
        turn.reason, turn.why = messages.about_step(Step.SPIKE, seen, recent)
        if turn.config.mode == "stop":
            turn.note("warn", turn.why)
        else:
            turn.plan.clip = limit
            turn.note("clip", f"{turn.why}; clipped it to {number(limit)}", clipped_to=limit)
