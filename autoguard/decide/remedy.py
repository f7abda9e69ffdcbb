"""The one remedy: go back, at a lower rate if that is the likely cause. Unless the fault is plain,
it is a trial, and what it replaced comes back if it does not clearly win."""

import math
from itertools import zip_longest

from autoguard import thresholds as t
from autoguard.decide import messages
from autoguard.decide.plan import LIVE, Asking
from autoguard.decide.run_state import RunState, Trial
from autoguard.decide.snapshot_history import Snapshot
from autoguard.decide.turn import Turn
from autoguard.predict.recent import Step
from autoguard.predict.stats import median


def for_fault(turn: Turn, untested: bool = False) -> None:
    """For what is not finite or absurd. If it is `untested`, the next batch is its trial."""
    run, seen = turn.run, turn.seen
    sound = run.sound_snapshot()
    blown_up = (
        turn.kind is Step.ABSURD or run.incident is not None or run.expected_move > t.FIRST_MOVE
    )
    # A non-finite value with a known birthplace, out of a calm run. No cut cures that.
    bug = seen.origin is not None and not (blown_up or run.ceiling.jumped)
    cut = not bug and _blames_rate(turn)
    cause = None if turn.kind is Step.NON_FINITE and not blown_up else "unknown"
    if turn.config.mode == "stop":
        turn.stop("learning_rate" if cut and cause else cause, spare_edit=False)
    elif bug and run.repeats >= t.STREAK - 1:
        turn.reason, turn.why = "fault_returns", f"{turn.why}, again after {run.repeats} rollbacks"
        turn.stop(spare_edit=False)
    else:
        lack = _go_back(turn, sound, cut, 0 if untested else None, ahead=not untested)
        if lack and (lack[0] != "no_snapshot" or seen.corrupt):
            turn.reason, turn.why = lack[0], f"{turn.why}, and {lack[1]}"
            turn.stop(cause, spare_edit=False)


def for_finite_trouble(turn: Turn, damaged: bool, tried: bool = True) -> None:
    """A run that is finite is never stopped for want of a remedy."""
    run, seen, best = turn.run, turn.seen, turn.run.history.best()
    cut = not damaged or _blames_rate(turn)
    if turn.config.mode == "stop":
        if damaged:
            turn.stop("learning_rate" if cut else "unknown")
    elif not run.backoff.allows_trial(seen.step, run.ceiling.rate):
        return
    elif lack := _go_back(turn, best, cut, t.SHORTEST_TRIAL if tried else None, ahead=damaged):
        if lack[0] == "too_late":
            if run.first_time("too_late"):
                turn.notice("too_late", f"{turn.why}, but {lack[1]}")
            return
        run.backoff.begin(seen.step, lost_at=run.ceiling.rate)
        turn.reason = "stood_down"
        until = f"at this rate, no remedy is tried for that until step {run.backoff.until}"
        turn.note("warn", f"{turn.why}, and {lack[1]}. The run is finite: {until}")


def for_collapse(turn: Turn) -> None:
    """The run has nothing to lose, and no snapshot but the first is known to be alive.

    Dead weights do not show how far too fast they were, so the cut is twice as deep.
    """
    run = turn.run
    if turn.config.mode == "stop":
        turn.stop("learning_rate")
    elif run.backoff.allows_trial(turn.seen.step, run.ceiling.rate):
        first = next(iter(run.history.usable()), None)
        _go_back(turn, first, True, t.SHORTEST_TRIAL, ahead=True, share=t.CUT**2)


def judge_trial(turn: Turn) -> Asking[None]:
    """At equal age, on the same batches if they can be evaluated again."""
    run, recent, trial, rival = turn.run, turn.recent, turn.run.trial, turn.run.history.rival
    assert trial is not None
    left, theirs = trial.ends - run.budgets.updates, rival and rival.recents.get(run.lead)
    if rival is None or not theirs or trial.ends == trial.began or run.cannot_judge:
        run.end_trial()  # there is nothing to go back to, or these weights take what it could not
        return
    if left >= t.FEW and (trial.ahead or left % t.BLOCK):
        return
    losses = None
    if turn.seen.can_compare:
        turn.plan.compare = LIVE, rival.key
        losses = yield
    lead = theirs.level - recent.latest if losses is None else losses[rival.key] - losses[LIVE]
    gain = (recent.first or 0.0) - min(theirs.level, recent.level)
    needed = t.CLEAR_WIN * abs(gain)
    if left >= t.FEW:
        trial.ahead = lead > max(needed, recent.noise)
        return
    trial.leads.append(lead if not math.isnan(lead) else math.inf)
    if left <= 0 and (median(trial.leads) if losses else theirs.level - recent.level) > needed:
        run.end_trial()
        run.backoff.begin(turn.seen.step)
    elif left <= 0:
        take_back(turn)


def take_back(turn: Turn, restore: bool = True) -> None:
    run, trial, rival = turn.run, turn.run.trial, turn.run.history.rival
    assert trial is not None
    turn.reason, why = "no_better", "the remedy did no better than what it replaced"
    run.end_trial()
    if rival is not None and restore:
        lost, regained = run.budgets.updates - trial.began, rival.updates - trial.began
        message = f"{why}; brought back the weights of step {rival.step}"
        turn.note("undo_rollback", message, restored_steps=regained, discarded_steps=lost)
        streak = turn.recent.streak and t.STREAK + 1
        turn.load(rival)
        run.history.snapshots.append(rival)
        rival.good, run.edit_pending = not streak, trial.edited
        if streak:  # the bad batches go on, and have had their test
            run.recents.setdefault(turn.seen.optimizer, turn.recent).streak = streak
        else:
            turn.new_baseline()
    before = run.ceiling.rate
    run.ceiling.go_back_to(trial.ceiling)
    run.backoff.begin(turn.seen.step, lost_at=run.ceiling.rate)
    if (rate := run.ceiling.rate) != before:
        turn.note("relax", f"{why}; took the cut back, so the learning rate is {rate:.3g}", before)


def let_rate_rise(turn: Turn) -> None:
    """After a calm back-off, if the weights would still move no further than was aimed at."""
    run, ceiling = turn.run, turn.run.ceiling
    block = run.progress.blocks[-1]
    uses = zip(ceiling.groups, block.rates, block.moves, strict=False)
    if all(move * (group.cap or 0.0) <= t.AIM / 2 * rate for group, rate, move in uses):
        before, calm, turn.reason = ceiling.rate, run.backoff.wait, "calm"
        ceiling.double()
        run.backoff.begin(turn.seen.step)
        done = "lifted the cut" if ceiling.cap is None else "doubled the cap"
        moved = f"the learning rate goes from {before:.3g} to {ceiling.rate:.3g}"
        turn.note("relax", f"{calm} calm steps; {done}, so {moved}", before)


def _blames_rate(turn: Turn) -> bool:
    """Only what comes out of the blue, at a rate that has worked, gets a retry with no cut."""
    run, best = turn.run, turn.run.progress.best
    if (turn.seen.step < run.backoff.until and run.backoff.lost_at is None) or run.ceiling.jumped:
        return True
    risen = run.ceiling.rate > t.RISE * run.progress.proven_rate
    return best is None or risen or (run.incident is not None and not run.incident.sudden)


def _go_back(
    turn: Turn,
    sound: Snapshot | None,
    cut: bool,
    shortest: int | None,
    ahead: bool,
    share: float | None = None,
) -> tuple[str, str] | None:
    """A trial of at least `shortest` steps, if that is given. Returns whatever it lacks."""
    run, config, budgets = turn.run, turn.config, turn.run.budgets
    if sound is None:
        return "no_snapshot", "there is no snapshot to go back to"
    target, rates = (
        _aim(run, sound, share or t.CUT) if cut and run.ceiling.rate > 0 else (sound, None)
    )
    within = [
        s for s in run.history.usable() if budgets.updates - s.updates <= config.max_rollback_steps
    ]
    if target not in within:
        turn.why += ", and its onset lies further back than max_rollback_steps allows"
        if not within:
            return "rollback_too_far", "no snapshot is nearer"
        target = within[0]
    if budgets.rollbacks > config.max_rollbacks - 1:
        return "rollback_budget", "the rollbacks are spent"
    if rates and budgets.cuts > config.max_lr_cuts - 1:
        return "cut_budget", "the rate cuts are spent"
    discarded = budgets.updates - target.updates
    if shortest is not None:
        length = shortest and min(max(discarded, shortest), t.LONGEST_TRIAL)
        if length and not ahead and turn.seen.remaining < discarded + length:
            return "too_late", "too few steps are left to repay a trial"
        if not (_open_trial(turn, target, length, ahead) or ahead or not length):
            return "no_room", "there is no room to set the live weights aside"
    elif run.trial is not None:  # the challenger begins again
        run.trial.began, run.trial.leads = min(run.trial.began, target.updates), []
    message = f"{turn.why}; rolled back to step {target.step}"
    turn.note("rollback", message, to_step=target.step, discarded_steps=max(discarded, 0))
    stuck = turn.seen.step < run.backoff.until and discarded <= 2 * t.PROBATION
    budgets.rollbacks, run.repeats = budgets.rollbacks + 1, run.repeats + 1 if stuck else 1
    run.backoff.begin(turn.seen.step)
    if rates:
        before, budgets.cuts = run.ceiling.rate, budgets.cuts + 1
        run.ceiling.cut(rates)
        run.ceiling.jumped = False
        why = "the rate is the likely cause" if ahead else "a lower rate may do better"
        turn.note("lower_lr", f"{why}; {messages.cut(run.ceiling)}", before)
    turn.load(target)
    return None


def _open_trial(turn: Turn, target: Snapshot, length: int, ahead: bool) -> bool:
    """If one is running, its challenger has failed, and the next meets the same rival."""
    run = turn.run
    if run.trial is not None:
        if length:
            run.trial = Trial(
                target.updates, target.updates + length, run.trial.ceiling, run.trial.ahead
            )
    elif rival := run.new_snapshot(turn.seen.step, run.budgets.updates, keep=target):
        run.history.rival, turn.plan.stash = rival, rival.key
        turn.plan.is_test = not ahead
        run.trial = Trial(target.updates, target.updates + length, run.ceiling.copy(), ahead)
        run.trial.edited = run.edit_pending
    return run.trial is not None


def _aim(run: RunState, sound: Snapshot, share: float) -> tuple[Snapshot, list[float]]:
    """Where to go back to, and at which rates: `share` at most, and less if the weights move far.

    Damage comes before the loss shows it. So weights that were moving far are passed over, back to
    a steady rate that has been left, if there is one.
    """
    rates, best = run.ceiling.rates, run.progress.best
    mildest = share * min(run.progress.worked_rate / max(rates) or 1.0, 1.0)
    seen = [
        [t.SETTLED * each for each in run.mobility],
        *(b.mobility for b in run.progress.blocks[-t.STREAK :]),
    ]
    mobility = [max(group) for _, *group in zip_longest(rates, *seen, fillvalue=0.0)]
    first = run.recents[run.lead].first if run.lead in run.recents else None
    left = run.progress.left(best.loss, first or 0.0) if best else 1.0
    aims = [t.AIM / left / (each or max(mobility) or math.ulp(1.0)) for each in mobility]
    lower = [min(mildest * rate, aim) for rate, aim in zip(rates, aims, strict=False)]
    usable = [snapshot for snapshot in run.history.usable() if snapshot.step <= sound.step]
    for snapshot in reversed(usable):
        block, worked = snapshot.block, snapshot.progress.worked_rate
        if worked and snapshot.progress.is_steady and 2 * worked < max(rates):
            return snapshot, [rate * worked / max(rates) for rate in rates]
        calm = block is None or block.rate <= 2 * max(lower) or block.move <= 2 * t.AIM
        if calm or (snapshot.progress.is_steady and snapshot.updates >= t.WAIT):
            return snapshot, lower
    return usable[0], lower
