"""For finite trouble, statistics raise suspicion, and two measurements decide."""

import math
from statistics import fmean

from autoguard import thresholds as t
from autoguard.decide import remedy
from autoguard.decide.plan import LIVE, Asking
from autoguard.decide.run_state import Incident
from autoguard.decide.turn import Turn
from autoguard.predict.progress import Block
from autoguard.predict.stats import median
from autoguard.record.text import number


def read_slope(turn: Turn) -> Asking[None]:
    """One reading of the loss's slope along the gradient, over the gradient's norm."""
    run = turn.run
    if turn.config.loss_judges is not None or len(run.slopes) >= t.READINGS:
        return
    change = min(t.PROBE * abs(turn.seen.loss or 0.0), turn.recent.noise or math.inf)
    turn.plan.probe = change
    slope = yield
    if slope is not None and abs(slope - 1) > t.SLOPE_WITHIN:
        turn.plan.probe = change / t.NEARER  # around wrecked weights the loss is rugged
        nearer = yield
        slope = nearer if nearer is not None and abs(nearer - 1) <= t.SLOPE_WITHIN else slope
    run.slopes.append(slope)


def can_loss_judge(turn: Turn) -> Asking[bool | None]:
    """Whether the loss is the function whose gradient is followed. None until that is known."""
    run, first = turn.run, turn.recent.first or 0.0
    if turn.config.loss_judges is not None:
        return turn.config.loss_judges
    if run.has_several_losses(turn.seen.step):
        return _say(turn, False, "the weights follow several losses in turn")
    if not turn.seen.can_compare:  # with no measurement, only a loss that began well above zero
        return turn.recent.level > -first < 0
    yield from read_slope(turn)
    if len(run.slopes) < t.READINGS:
        return None
    # A surrogate gives clean readings. Dropout and wrecked weights often give none.
    if not (clean := [slope for slope in run.slopes if slope is not None]):
        return _say(turn, True, "its slope along the gradient could not be measured")
    # The same reading on every batch is a constant factor, as of a summed accumulation.
    steady = len(clean) == t.READINGS and max(clean) < (1 + t.PROBE) * min(clean)
    judges = steady or abs(median(clean) - 1) <= t.SLOPE_WITHIN
    return _say(turn, judges, f"its slope along the gradient is {median(clean):.2f} of the norm")


def _say(turn: Turn, judges: bool, why: str) -> bool:
    turn.run.cannot_judge = not judges
    if judges and turn.run.first_time("loss_judges"):
        turn.notice("loss_judges", f"the loss is taken to tell better weights from worse: {why}")
    elif not judges and turn.run.first_time("loss_cannot_judge"):
        left = "only absurd and non-finite steps are answered"
        turn.notice("loss_cannot_judge", f"the loss cannot judge the weights, as {why}; {left}")
    return judges


def answer_too_fast(turn: Turn) -> Asking[None]:
    run = turn.run
    if (judges := (yield from can_loss_judge(turn))) is None:
        return
    run.too_fast, block = False, run.progress.blocks[-1]
    if judges and run.progress.has_collapsed(run.mobility, turn.recent.first or 0.0):
        turn.reason = "collapse"
        turn.why = f"the weights have stopped moving, with the loss still at {number(block.loss)}"
        remedy.for_collapse(turn)
    elif judges or block.move > t.WILD:
        moved = (
            f"the weights moved by {number(block.move)} times their first size in {t.BLOCK} steps"
        )
        turn.reason, turn.why = "contest", f"{moved}, and the loss stayed at {number(block.loss)}"
        remedy.for_finite_trouble(turn, damaged=False, tried=judges)


def watch(turn: Turn) -> Asking[None]:
    """Is it damage? While the loss is high, the best snapshot meets the same batches."""
    run, recent, best, step = turn.run, turn.recent, turn.run.progress.best, turn.seen.step
    if best is None or not recent.losses:
        return
    margin, rise = run.progress.margin(recent.first or 0.0), recent.latest - best.loss
    if rise <= (max(margin, t.RISE * run.swing) if run.incident is None else margin / 2):
        run.incident = None
        return
    risen = run.ceiling.rate > t.RISE * best.rate
    if risen and run.ceiling.rate <= t.RISE * run.progress.proven_rate:
        turn.new_baseline()  # a warm restart gives back what annealing won, on purpose
        return
    if run.incident is None:
        run.incident = Incident(step)
    incident, old, losses = run.incident, run.history.best(), None
    incident.sudden |= step - incident.since <= t.FEW and rise > 2 * margin
    incident.peak = max(incident.peak, rise)
    if incident.is_damage and not run.backoff.allows_trial(step, run.ceiling.rate):
        return
    if old is not None and turn.seen.can_compare:
        turn.plan.compare = LIVE, old.key
        losses = yield
    gap = rise if losses is None or old is None else losses[LIVE] - losses[old.key]
    looks = max(t.PATIENCE // t.STRIDE, 2)
    incident.gaps = gaps = [*incident.gaps[1 - looks :], gap if math.isfinite(gap) else 0.0]
    early, late = median(gaps[: looks // 2]), median(gaps[-looks // 2 :])
    if losses and len(gaps) >= looks // 2 and min(late, fmean(gaps)) < t.DATA * min(margin, rise):
        _accept(turn, best, incident, measured=True)
    elif losses and late > margin and len(gaps) >= looks // 2:
        judges = yield from can_loss_judge(turn)
        lasting = len(gaps) == looks and late > t.HEALING * early
        # A policy's loss can creep up as it learns, and be lower on older weights.
        backed = incident.sudden or risen or recent.norm > t.RISE * best.norm
        if judges is False or (lasting and not (backed or _has_second_sign(turn, incident))):
            turn.new_baseline()
        elif judges and lasting:
            _undo(turn, best, incident, "; older weights did better on the same data")
    elif not losses and len(gaps) == looks and late > t.HEALING * early:
        suspect = late > margin and _has_second_sign(turn, incident)
        if suspect and (yield from can_loss_judge(turn)):
            _undo(turn, best, incident, "")
        elif step - incident.since >= t.WAIT or not (suspect or risen):
            _accept(turn, best, incident, measured=False)


def _has_second_sign(turn: Turn, incident: Incident) -> bool:
    """The norm and the risk are none: a loss that rises as the run learns takes them with it."""
    blocks = turn.run.progress.blocks[-2 - (turn.seen.step - incident.since) // t.BLOCK :]
    return turn.run.ceiling.jumped or max(block.move for block in blocks) > t.FAR


def _undo(turn: Turn, best: Block, incident: Incident, proof: str) -> None:
    rose = f"the loss rose from {number(best.loss)} to {number(turn.recent.latest)}"
    turn.reason = "loss_jump" if incident.sudden else "loss_drift"
    turn.why = f"{rose} and had not healed in {turn.seen.step - incident.since} steps{proof}"
    incident.is_damage = bool(proof)
    remedy.for_finite_trouble(turn, damaged=True)


def _accept(turn: Turn, best: Block, incident: Incident, measured: bool) -> None:
    moved = f"the loss moved from {number(best.loss)} to {number(turn.recent.latest)}"
    why = "older weights do as badly" if measured else "no older weights could be tried on it"
    turn.reason = "data_changed" if measured else "unexplained"
    if not turn.run.first_time("data_changed"):
        turn.run.swing = incident.peak
    turn.note("rebaseline", f"{moved}, and {why}; took that as normal", old_loss=best.loss)
    turn.new_baseline()
