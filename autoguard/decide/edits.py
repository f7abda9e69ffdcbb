"""What the user changes between steps. A change that moves the loss begins a new history.

Any other write to the weights is a part of the training, as a clamp is, and costs no snapshot.
"""

import math

from autoguard import thresholds as t
from autoguard.decide import rollback
from autoguard.decide.actions import Finding
from autoguard.decide.planner import Planner
from autoguard.predict.stats import median
from autoguard.record.text import number


def judge(planner: Planner) -> None:
    """At the first usable step after a write, or after an announced change."""
    run, recent, loss = planner.run, planner.step.recent, planner.step.seen.loss
    size, run.edit_size = run.edit_size, 0.0
    since_baseline = max(run.budgets.updates - run.progress.since, 1)
    before = median(recent.losses[-min(t.FEW, since_baseline) :])
    if run.expects_change:
        _begin_history(planner)
    elif size <= 1:  # it did less than the update before it
        _note_harmless(planner, size)
    elif loss is None:  # there is no telling, but a write that keeps coming becomes routine
        _note_harmless(planner, size)
        _begin_history(planner)
    elif len(recent.losses) < t.FEW:  # there is no telling yet, and next to no history to lose
        _begin_history(planner)
    elif min(abs(loss - before), abs(loss - recent.losses[-1])) > t.NOISES * recent.noise:
        _keep(planner, before, loss)
    else:
        _note_harmless(planner, size)
        run.last_write = planner.step.seen.step, before


def notice_new_stage(planner: Planner) -> None:
    """The loss has jumped, and the learning rate leaps or drops on the same step.

    No update has been made at the new rate yet, so the script has changed the task too. That cannot
    be told from a log, whose rows may lie many steps apart, nor across a resume.
    """
    step, run = planner.step, planner.run
    old, new = run.lr_cap.scheduled, max(step.seen.rates, default=0.0)
    leaps, drops = new > t.NEW_STAGE * old, old > t.NEW_STAGE * new
    if not (step.evaluator and step.seen.rates and (leaps or drops)) or run.lr_cap.resumed:
        return
    loss, jumped = step.seen.loss or 0.0, planner.phases.healthy.jumped_loss(step)
    was_calm = max(step.recent.losses[-2:], default=math.inf) < jumped
    # Someone may lower the rate in answer to a high loss, but nobody raises it for that.
    is_deliberate = was_calm or (leaps and old <= t.LR_RISE * run.progress.proven_rate)
    if is_deliberate and loss > jumped and step.recent.spans(loss) <= t.ABSURD:
        message = (
            f"the learning rate changed along with the loss, so a new stage has begun; "
            f"took a loss of {number(loss)} as normal"
        )
        planner.log("rebaseline", Finding("new_stage", message), notice=True)
        run.expects_change = True


def explain_high_loss(planner: Planner) -> None:
    """The loss has just come to count as high. One batch may have hidden what a write did."""
    run = planner.run
    if run.last_write and planner.step.seen.step - run.last_write[0] <= t.FEW + t.STRIDE:
        _, before = run.last_write
        if run.lr_cap.rate <= t.LR_RISE * run.progress.proven_rate:
            del run.harmless_writes[-1:]
            _keep(planner, before, planner.step.recent.latest)


def _keep(planner: Planner, old_loss: float, new_loss: float) -> None:
    message = (
        f"the weights were changed outside the optimizer, and the loss moved from "
        f"{number(old_loss)} to {number(new_loss)}; no rollback will go back beyond this step"
    )
    planner.log("rebaseline", Finding("weights_edited", message), notice=True, old_loss=old_loss)
    _begin_history(planner)


def _begin_history(planner: Planner) -> None:
    rollback.cut_trial_short(planner, restore=False, event="your code changed the run")
    planner.run.expects_change, planner.run.last_write = False, None
    planner.begin_history()


def _note_harmless(planner: Planner, size: float) -> None:
    if size < math.inf:
        planner.run.harmless_writes = [*planner.run.harmless_writes[1 - t.ROUTINE_WRITES :], size]
