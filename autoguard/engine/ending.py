"""The end of a run: a stop with its diagnosis and its files, or just the summary."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any, NoReturn

from autoguard.act import interrupts
from autoguard.act.rates import adam_settings
from autoguard.act.salvage import Files, Salvage
from autoguard.act.tree import size_of
from autoguard.decide.plan import Plan
from autoguard.diagnose import stopping
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import explain
from autoguard.engine import checkpoint, evidence, fast_path, saved_rates, snapshots
from autoguard.engine.run import KeptWeights, Run
from autoguard.record.text import describe_error

AS_GOOD = 0.25  # of a loss; within that, newer weights are preferred
IN_A_TRIAL = (
    "the run ended before the last rollback had shown a gain, so the weights from before it may "
    "have been better"
)


def halt(run: Run, fault: Fault, situation: str) -> None:
    """Collective. Stops for a fault that no remedy can touch. An observer only says so."""
    if run.config.mode == "observe":
        run.notice(fault.cause, explain(fault, situation, []).seen)
        return
    with run.boundary:
        run.inspector.keep_batch()
    plan = run.policy.halt(run.step, fault.cause, situation)
    snapshots.carry_out(run, plan, corrupt=True)
    run.publish(plan)
    stop(run, plan, fault)


def stop(run: Run, plan: Plan, found: Fault | None) -> NoReturn:
    """Collective. The weights are already restored. `found` is the cause, if it is certain."""
    report, decision, error = plan.stop, plan.decisions[-1], run.window.error
    assert report is not None
    run.store = None  # so that saving the checkpoint sets off no second rollback
    try:
        past = run.recorder.decisions, run.step, run.recorder.clipped
        fault = stopping.fault_behind(report, found, run.inspector, *past)
        diagnosis = stopping.diagnose(report, fault, error, run.scale.pushed_down)
        facts = {**decision.evidence, "diagnosis": asdict(diagnosis)}
        run.log(replace(decision, evidence=facts, rank=fault.details.get("rank", decision.rank)))
        files: Files = None, None
        if fault.cause != "initial_state" and not evidence.find_bad_state(run, "stored_state"):
            writer = salvage(run, decision.step, fault.details.get("rank", 0))
            with saved_rates.in_use(run):
                files = writer.write(run.save_checkpoint)
        raise stopping.error_for(diagnosis, decision.step, report.restored_step, files) from error
    finally:
        finish(run, "stopped")


def salvage(run: Run, step: int, rank_with_batch: int | None = None) -> Salvage:
    writer, ranks = run.recorder.writer, run.ranks
    batch = run.inspector.offending_batch if rank_with_batch in (None, ranks.rank) else None
    folder = run.folder or (None if writer is None else writer.path.parent)
    guard = partial(checkpoint.dump, run)
    return Salvage(folder, step, run.state, ranks, guard, run.scale.scaler, batch)


def finish(run: Run, outcome: str, error: BaseException | None = None) -> None:
    """Writes the summary and removes the hooks. Not collective. A later step starts anew.

    `error` is the exception that is ending the program, if one is.
    """
    fast_path.catch_up(run)
    if run.ranks.size == 1 and run.first_step is not None and run.boundary.unreported:
        snapshots.share_setbacks(run)
    let_go_of_model(run)
    outcome, ended_by = (outcome, {}) if outcome == "stopped" else how_it_ended(outcome, error)
    trial = run.policy.phases.trial
    if outcome == "finished" and run.first_step is not None and trial and not trial.ahead:
        run.notice("too_late", IN_A_TRIAL)
    write_summary(run, outcome, ended_by)
    run.weights_before_rise = None
    run.first_step = run.bounds = run.store = run.before_update = run.comparison = None


def let_go_of_model(run: Run) -> None:
    run.inspector.close()
    run.backward.remove()
    run.ids.remove()
    run.save_hooks.close()
    interrupts.release()


def write_summary(run: Run, outcome: str, ended_by: dict[str, Any]) -> None:
    known, of_adam = run.policy.run, adam_settings(run.state.optimizers)
    groups = zip(run.state.places(), of_adam, known.lr_cap.groups, strict=False)
    rates: list[dict[str, Any]] = [
        {**place, **adam, "peak_lr": group.top, "cap": group.cap, "factor": group.scale}
        | {"final_lr": max(group.scheduled, 0.0) * group.scale}
        for place, adam, group in groups
    ]
    for group_rates, size in zip(rates, known.update_per_lr, strict=False):
        group_rates["update_at_peak"] = size * group_rates["peak_lr"]
    facts = {"rates": rates, "several_losses": known.has_several_losses(run.step)}
    facts |= {"ended_by": ended_by} if ended_by else {}
    run.recorder.finish(run.step, outcome, facts, partial(_save_weights_before_rise, run))


def keep_weights_before_rise(run: Run, old_loss: float) -> None:
    """A higher loss has been taken as normal. If it stays, the user may want these weights."""
    kept, best, store = run.weights_before_rise, run.policy.history.best(), run.store
    if store is None or best is None or run.recorder.writer is None:
        return
    is_as_good = kept is None or old_loss - kept.loss <= abs(kept.loss) * AS_GOOD
    if is_as_good and store.nbytes + sum(map(size_of, run.state.weights)) <= store.budget:
        run.weights_before_rise = None  # freed first
        if values := store.model_on_host(best.key):
            run.weights_before_rise = KeptWeights(best.step, old_loss, values)


def _save_weights_before_rise(run: Run) -> dict[str, Any] | None:
    if (kept := run.weights_before_rise) is None or not run.recorder.leads:
        return None
    path = salvage(run, kept.step).write_weights(kept.values)
    return {"step": kept.step, "path": path} if path else None


def how_it_ended(outcome: str, error: BaseException | None) -> tuple[str, dict[str, Any]]:
    """The outcome, and the exception, the signal or the exit status behind it."""
    cause = dict(interrupts.order_to_end())
    if isinstance(error, SystemExit):
        cause["exit_status"] = error.code
    elif isinstance(error, KeyboardInterrupt):
        cause["signal"] = "SIGINT"
    elif error is not None:
        cause["exception"] = describe_error(error)
    if status := cause.pop("exit_status", None):
        cause["exit_status"] = status if isinstance(status, int) else 1
    return "interrupted" if cause else outcome, cause
