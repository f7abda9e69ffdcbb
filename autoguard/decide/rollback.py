"""The heavy remedy: go back to a snapshot, at a lower learning rate if that is the likely cause.

Unless the fault is plain it is a trial, and what it replaced comes back if it does not clearly win.
"""

import math
from copy import deepcopy
from dataclasses import replace

from autoguard import thresholds as t
from autoguard.decide import cut, messages
from autoguard.decide.actions import Finding
from autoguard.decide.context import StepContext
from autoguard.decide.phases.at_risk import AtRisk
from autoguard.decide.phases.trial import Trial
from autoguard.decide.planner import Planner
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict.recent import Step


def undo_fault(planner: Planner, finding: Finding, untested: bool) -> None:
    step, run, phases = planner.step, planner.run, planner.phases
    blown_up = (
        step.kind is Step.ABSURD or phases.suspect is not None or run.expected_update > t.FIRST_MOVE
    )
    # A non-finite value with a known origin, out of a calm run. No cut cures that.
    bug = step.seen.origin is not None and not blown_up
    share = t.CUT if not bug and _blames_rate(planner) else None
    cause = None if step.kind is Step.NON_FINITE and not blown_up else "unknown"
    if step.config.mode == "stop":
        planner.stop(finding, "learning_rate" if share and cause else cause, spare_edit=False)
    elif bug and (repeats := phases.cooldown.repeats) >= t.BUG_REPEATS:
        finding = finding.adding(f", again after {repeats} rollbacks", "fault_returns")
        planner.stop(finding, spare_edit=False)
    else:
        sound = phases.sound_snapshot(run.history)
        lack = _go_back(planner, finding, sound, share, 0 if untested else None, not untested)
        if lack and (lack.reason != "no_snapshot" or step.seen.corrupt):
            planner.stop(lack, cause, spare_edit=False)


def undo_divergence(planner: Planner, finding: Finding, snapshot: Snapshot) -> None:
    if planner.step.config.mode == "stop":
        planner.stop(finding, "learning_rate")
    elif lack := _go_back(planner, finding, snapshot, t.CUT, None, ahead=True):
        planner.phases.divergence.is_runaway = True
        planner.log("warn", Finding("runaway", f"the run is diverging: {lack.text}"))


def try_remedy(planner: Planner, finding: Finding, damaged: bool, judge: bool = True) -> None:
    """A run that is finite is never stopped for want of a remedy."""
    step, run, cooldown = planner.step, planner.run, planner.phases.cooldown
    share = t.CUT if not damaged or _blames_rate(planner) else None
    if step.config.mode == "stop":
        if damaged:
            planner.stop(finding, "learning_rate" if share else "unknown")
        return
    if not cooldown.allows_trial(step):
        return
    clip = _clip_to_try(planner) if damaged else None
    shortest, best = t.SHORTEST_TRIAL if judge else None, run.history.best()
    lack = _go_back(planner, finding, best, None if clip else share, shortest, damaged)
    if lack is None:
        if clip is not None:
            _tighten_for_trial(planner, clip)
        return
    if lack.reason != "too_late":
        cooldown.begin(step.seen.step, lost_at=run.lr_cap.rate)
        planner.log("warn", lack.adding("; the run goes on as it is", "stood_down"))
    elif run.first_time("too_late"):
        planner.log("warn", lack, notice=True)


def try_deeper_cut(planner: Planner) -> None:
    """From the first weights, where a short trial favours the higher rate. So a win is no accident.

    Later on, any cut lowers the loss for a while.
    """
    run, phases = planner.run, planner.phases
    first = next(iter(run.history.usable()), None)
    if first is None or first.updates > t.HISTORY or planner.step.config.mode == "stop":
        return
    reach = min(t.LONGEST_TRIAL, planner.step.config.max_rollback_steps)
    if run.budgets.updates - first.updates > reach:
        return
    finding = Finding(
        "deeper_cut",
        "the run is stable now, so the guard tests whether it learns better at a still lower "
        "learning rate, and will bring the present weights back if it does not",
    )
    if _go_back(planner, finding, first, t.CUT, t.SHORTEST_TRIAL, ahead=False) is None:
        assert phases.trial is not None
        phases.trial.is_deeper_cut = True


def restart(planner: Planner, finding: Finding, has_learnt: bool) -> None:
    """No snapshot but the first is known to be alive.

    Dead weights do not show how far too fast they were, so the cut is twice as deep.
    """
    if planner.step.config.mode == "stop":
        planner.stop(finding, "learning_rate")
    elif planner.phases.cooldown.allows_trial(planner.step):
        first = next(iter(planner.run.history.usable()), None)
        _go_back(planner, finding, first, t.CUT**2, t.SHORTEST_TRIAL, ahead=not has_learnt)


def undo_remedy(planner: Planner, restore: bool = True, cut_short_by: str = "") -> None:
    """Ends a lost trial. The weights that it replaced come back if `restore`; the rate, always."""
    step, run, phases = planner.step, planner.run, planner.phases
    trial, replaced = phases.trial, run.history.pre_rollback_state
    assert trial is not None
    lost = Finding("no_better", "since the rollback the run has done no better than before it")
    if trial.is_deeper_cut:
        lost = Finding("deep_enough", "the still lower learning rate did no better")
    if cut_short_by:
        lost = Finding(lost.reason, f"{cut_short_by} before the last rollback had proved better")
    phases.end_trial(run.history)
    if replaced is not None and restore:
        planner.log(
            "undo_rollback",
            lost.adding(
                f"; undid the rollback, and brought back the weights of step {replaced.step}"
            ),
            restored_steps=replaced.updates - trial.began,
            discarded_steps=run.budgets.updates - trial.began,
        )
        streak = step.recent.streak and t.BAD_STREAK + 1
        planner.restore(replaced)
        run.history.snapshots.append(replaced)
        replaced.good, run.edit_size = not streak, trial.edit_size
        planner.put_back_clips(trial.at_risk, lost)
        if streak:  # the bad batches go on, and have had their test
            run.recents.setdefault(step.seen.optimizer, step.recent).streak = streak
        elif not trial.is_deeper_cut:
            planner.new_baseline()
    before = run.lr_cap.rate
    run.lr_cap.go_back_to(trial.lr_cap)
    phases.cooldown.is_guess = False
    if not trial.is_deeper_cut:
        phases.cooldown.begin(step.seen.step, lost_at=run.lr_cap.rate)
    if (rate := run.lr_cap.rate) != before:
        done = f"; the learning rate goes back to {rate:.3g}"
        planner.log("relax", lost.adding(done), before)


def cut_trial_short(planner: Planner, restore: bool, event: str) -> None:
    """A remedy that has not yet shown itself to be better goes."""
    if planner.phases.trial is not None and not planner.phases.trial.ahead:
        undo_remedy(planner, restore, cut_short_by=event)


def undo_at_end(planner: Planner, better: Snapshot) -> None:
    """The run is over, and its weights are known to be damaged."""
    budgets, target = planner.run.budgets, planner.within_reach(better)
    if target is not better or budgets.rollbacks > planner.step.config.max_rollbacks - 1:
        limit = "max_rollbacks" if target is better else "max_rollback_steps"
        message = f"the run ended with damaged weights, and {limit} allows no rollback"
        planner.log("warn", Finding("stood_down", message))
        return
    message = f"the run ended with damaged weights; rolled back to step {better.step}"
    lost = budgets.updates - better.updates
    planner.log(
        "rollback", Finding("run_ended", message), to_step=better.step, discarded_steps=lost
    )
    planner.restore(better)


def _blames_rate(planner: Planner) -> bool:
    """Only what comes out of the blue, at a rate that has worked, gets a retry with no cut."""
    suspect, cooldown = planner.phases.suspect, planner.phases.cooldown
    returned = not cooldown.is_over(planner.step.seen.step) and cooldown.lost_at is None
    crept = suspect is not None and not suspect.sudden
    moved_far = any(b.relative_update > t.WILD_IF_WORSE for b in planner.run.progress.blocks[-1:])
    return returned or crept or moved_far or _is_rate_unproven(planner)


def _is_rate_unproven(planner: Planner) -> bool:
    lr_cap, progress = planner.run.lr_cap, planner.run.progress
    return progress.best is None or lr_cap.rate > t.LR_RISE * progress.proven_rate


def _clip_to_try(planner: Planner) -> AtRisk | None:
    """After a spike, at a rate that has worked, a tighter clip is milder than a cut."""
    at_risk = planner.phases.at_risk.get(planner.run.lead)
    if at_risk is None or at_risk.logged is None or at_risk.had_trial:
        return None
    return None if _is_rate_unproven(planner) else at_risk


def _tighten_for_trial(planner: Planner, at_risk: AtRisk) -> None:
    """To half of the limit, or to the median norm of the weights that have come back."""
    then = planner.run.recents.get(planner.run.lead)
    at_risk.limit = min(at_risk.limit / 2, (then and then.norm) or at_risk.limit)
    at_risk.had_trial = at_risk.is_tight = True
    at_risk.calm_since = planner.step.seen.step
    planner.log_clip(Finding("gradient_spike", "the damage came with a spike"), at_risk.limit)


def _go_back(
    planner: Planner,
    finding: Finding,
    sound: Snapshot | None,
    share: float | None,
    shortest: int | None,
    ahead: bool,
) -> Finding | None:
    """Returns the finding with whatever is lacking for a rollback, or None if one is made.

    Args:
        planner: Of this step.
        finding: What is being answered.
        sound: The newest snapshot that may be gone back to.
        share: The most of the learning rate that is left. None for no cut.
        shortest: The fewest steps of the trial. None for no trial.
        ahead: The snapshot is known to be better than the live weights.
    """
    step, run, phases = planner.step, planner.run, planner.phases
    config, budgets, cooldown = step.config, run.budgets, phases.cooldown
    if sound is None:
        return finding.adding(", and there is no snapshot to go back to", "no_snapshot")
    target, rates = cut.aim(run, sound, share) if share and run.lr_cap.rate > 0 else (sound, None)
    if (allowed := planner.within_reach(target)) is not target:
        finding = finding.adding(", and it began further back than max_rollback_steps allows")
        if allowed is None:
            return finding.adding(", and no snapshot is nearer", "rollback_too_far")
        target = allowed
    if budgets.rollbacks > config.max_rollbacks - 1:
        return finding.adding(", and max_rollbacks allows no more rollbacks", "rollback_budget")
    if rates and budgets.cuts > config.max_lr_cuts - 1:
        return finding.adding(
            ", and max_lr_cuts allows no more cuts of the learning rate", "cut_budget"
        )
    discarded = budgets.updates - target.updates
    if not ahead and shortest != 0 and _could_end_worse(step, target):
        unknown = (
            ", but the guard cannot tell if enough steps are left to try a lower learning rate"
        )
        return finding.adding(unknown, "too_late")
    if shortest is not None:
        longest = min(t.LONGEST_TRIAL, config.max_rollback_steps)  # losing it discards as many
        length = shortest and min(max(discarded, shortest), longest)
        if length and not ahead and step.seen.remaining < discarded + length:
            return finding.adding(
                ", but too few steps are left to try a lower learning rate", "too_late"
            )
        if not (_open_trial(planner, target, length, ahead) or ahead or not length):
            return finding.adding(", and there is no room to set the live weights aside", "no_room")
    elif phases.trial is not None:  # the challenger begins again
        phases.trial.began, phases.trial.leads = min(phases.trial.began, target.updates), []
    done = finding.adding(f"; rolled back to step {target.step}")
    planner.log("rollback", done, to_step=target.step, discarded_steps=max(discarded, 0))
    stuck = not cooldown.is_over(step.seen.step) and discarded <= 2 * t.PROBATION
    budgets.rollbacks, cooldown.repeats = budgets.rollbacks + 1, cooldown.repeats * stuck + 1
    cooldown.begin(step.seen.step)
    if rates:
        before, budgets.cuts = run.lr_cap.rate, budgets.cuts + 1
        run.lr_cap.cut(rates)
        why = (
            "too high a learning rate is the likely cause"
            if ahead
            else "a lower learning rate may do better"
        )
        planner.log(
            "lower_lr", Finding(finding.reason, f"{why}; {messages.cut(run.lr_cap)}"), before
        )
        planner.let_go_of_clips(
            Finding(finding.reason, "the lower learning rate makes the clip unnecessary")
        )
        cooldown.is_guess = target.updates <= t.HISTORY and not target.progress.is_steady
    planner.restore(target)
    return None


def _could_end_worse(step: StepContext, target: Snapshot) -> bool:
    """The run may end at any step, unseen, and the live weights are the better ones for now."""
    then = target.recents.get(step.seen.optimizer)
    older_loss = then.level if then and then.losses else step.untrained_loss
    is_open_ended = step.seen.may_end_unseen and step.seen.remaining == math.inf
    return is_open_ended and step.recent.latest < older_loss - step.recent.noise


def _open_trial(planner: Planner, target: Snapshot, length: int, ahead: bool) -> bool:
    """If one is running, its challenger has failed, and the next meets the same replaced state."""
    run, phases, ends = planner.run, planner.phases, target.updates + length
    if phases.trial is not None:
        if length:
            phases.trial = replace(
                phases.trial, began=target.updates, ends=ends, leads=[], is_deeper_cut=False
            )
    elif replaced := run.new_snapshot(planner.step.seen.step, run.budgets.updates, keep=target):
        run.history.pre_rollback_state, planner.plan.stash = replaced, replaced.key
        planner.plan.is_test = not ahead
        phases.trial = Trial(target.updates, ends, run.lr_cap.copy(), ahead, run.edit_size)
        phases.trial.at_risk = deepcopy(phases.at_risk)
    return phases.trial is not None
