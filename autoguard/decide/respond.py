"""Carries out what the gate and the phases ask for."""

from collections.abc import Iterable

from autoguard import thresholds as t
from autoguard.decide import actions as a
from autoguard.decide import rollback
from autoguard.decide.phases.suspect import Suspect
from autoguard.decide.planner import Planner


def respond(planner: Planner, actions: Iterable[a.Action]) -> None:
    run, phases, plan, now = planner.run, planner.phases, planner.plan, planner.step.seen.step
    for action in actions:
        match action:
            case a.Log(name, finding, evidence):
                planner.log(name, finding, **evidence)
            case a.Skip(finding):
                planner.skip(finding)
            case a.LeaveToScaler():
                plan.update, plan.left_to_scaler = False, True
            case a.TightenClip(limit):
                planner.tighten_clip(limit)
            case a.Clip(limit, finding, evidence):
                plan.clip = limit
                if finding is not None:
                    planner.log_clip(finding, limit, **evidence)
            case a.LoosenClip(finding, limit):
                planner.loosen_clip(finding, limit)
            case a.Stop(finding, cause):
                planner.stop(finding, cause)
            case a.Investigate():
                phases.suspect = Suspect(since=now)
            case a.DropSuspicion():
                phases.suspect = None
            case a.Rebaseline():
                planner.new_baseline()
            case a.AcceptRise():
                _accept_rise(planner, action)
            case a.UndoFault(finding, untested):
                rollback.undo_fault(planner, finding, untested)
            case a.UndoDivergence(finding, snapshot):
                rollback.undo_divergence(planner, finding, snapshot)
            case a.UndoDamage(finding):
                rollback.try_remedy(planner, finding, damaged=True)
            case a.TryLowerRate(finding, judge):
                rollback.try_remedy(planner, finding, damaged=False, judge=judge)
            case a.TryDeeperCut():
                rollback.try_deeper_cut(planner)
            case a.Restart(finding, has_learnt):
                rollback.restart(planner, finding, has_learnt)
            case a.KeepRemedy(won, settles):
                phases.cooldown.is_guess &= not settles
                phases.end_trial(run.history)
                if won:
                    phases.cooldown.begin(now)
            case a.UndoRemedy():
                rollback.undo_remedy(planner)
            case a.RaiseCap(early):
                _raise_cap(planner, early)


def _accept_rise(planner: Planner, rise: a.AcceptRise) -> None:
    run, phases = planner.run, planner.phases
    if not run.first_time("data_changed"):
        phases.healthy.tolerated_loss_rise = rise.size
    if not phases.divergence.is_runaway:  # that is no change of data, and has been said
        done = rise.finding.adding("; the guard takes the new loss as normal")
        planner.log("rebaseline", done, old_loss=rise.old_loss)
    if rise.finding.reason == "data_changed":
        if rise.size > t.ABSURD * abs(rise.old_loss):
            phases.divergence.take_as_data(planner.step)
        if (clip := phases.at_risk.get(run.lead)) and clip.dwarfed_by_new_data(planner.step):
            planner.loosen_clip(a.Finding("new_level", "the new data has a far larger norm"))
    planner.new_baseline()


def _raise_cap(planner: Planner, early: bool) -> None:
    lr_cap, cooldown = planner.run.lr_cap, planner.phases.cooldown
    before, why = (
        lr_cap.rate,
        a.Finding("calm", f"the run has been stable for {cooldown.wait} steps"),
    )
    if early:
        why = a.Finding("too_deep", "the still lower learning rate learnt far more slowly")
    lr_cap.double()
    cooldown.begin(planner.step.seen.step)
    done = "removed the cut" if lr_cap.cap is None else "eased the cut"
    moved = f"the learning rate goes from {before:.3g} to {lr_cap.rate:.3g}"
    planner.log("relax", why.adding(f"; {done}, so {moved}"), before)
