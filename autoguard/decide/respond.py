"""Carries out what the gate and the phases ask for."""

from collections.abc import Iterable

from autoguard.decide import actions as a
from autoguard.decide import rollback
from autoguard.decide.phases.suspect import Suspect
from autoguard.decide.planner import Planner
from autoguard.record.text import number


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
            case a.Clip(finding, limit):
                plan.clip = limit
                done = finding.adding(f"; clipped it to {number(limit)}")
                planner.log("clip", done, clipped_to=limit)
            case a.Stop(finding, cause):
                planner.stop(finding, cause)
            case a.Investigate():
                phases.suspect = Suspect(since=now)
            case a.DropSuspicion():
                phases.suspect = None
            case a.Rebaseline():
                planner.new_baseline()
            case a.AcceptRise(finding, old_loss, size):
                if not run.first_time("data_changed"):
                    phases.healthy.tolerated_loss_rise = size
                done = finding.adding("; took that as normal")
                planner.log("rebaseline", done, old_loss=old_loss)
                planner.new_baseline()
            case a.UndoFault(finding, untested):
                rollback.undo_fault(planner, finding, untested)
            case a.UndoDamage(finding):
                rollback.try_remedy(planner, finding, damaged=True)
            case a.TryLowerRate(finding, judge):
                rollback.try_remedy(planner, finding, damaged=False, judge=judge)
            case a.Restart(finding):
                rollback.restart(planner, finding)
            case a.KeepRemedy(won):
                phases.end_trial(run.history)
                if won:
                    phases.cooldown.begin(now)
            case a.UndoRemedy():
                rollback.undo_remedy(planner)
            case a.RaiseCap():
                _raise_cap(planner)


def _raise_cap(planner: Planner) -> None:
    lr_cap, cooldown = planner.run.lr_cap, planner.phases.cooldown
    before, calm = lr_cap.rate, cooldown.wait
    lr_cap.double()
    cooldown.begin(planner.step.seen.step)
    done = "lifted the cut" if lr_cap.cap is None else "doubled the cap"
    moved = f"the learning rate goes from {before:.3g} to {lr_cap.rate:.3g}"
    planner.log("relax", a.Finding("calm", f"{calm} calm steps; {done}, so {moved}"), before)
