"""What the guard does outside a step, when the user or a trainer asks. All is collective."""

from collections.abc import Callable
from typing import Any

from autoguard.decide.plan import Plan
from autoguard.diagnose.diagnosis import Fault
from autoguard.engine import ending, evidence, fast_path, snapshots
from autoguard.engine.run import Run
from autoguard.predict.observation import Observation


def bring_up_to_date(run: Run) -> None:
    """The policy has heard of every step, and the next one takes the slow path."""
    fast_path.catch_up(run)
    run.recorder.announce()
    run.bounds = None
    snapshots.make_whole(run)


def ask(run: Run, question: Callable[..., Plan], *arguments: Any) -> None:
    """Calls this method of the policy, and carries out its answer."""
    if run.first_step is None:
        run.requests.append((question, *arguments))
    elif not run.replaying:
        with run, run.collective_boundary:
            bring_up_to_date(run)
            snapshots.take_in_edits(run)
            carry_out(run, question(run.policy, run.step, *arguments))


def ensure_finite(run: Run, cause: str = "stored_state") -> bool:
    """Rolls back now if the state is not finite. Returns whether it did."""
    if run.store is None or run.lent is not None:
        return False
    with run, run.collective_boundary:
        bring_up_to_date(run)
        with run.boundary:
            run.state.buffers.restore(only_spoiled=True)
        if (fault := evidence.find_bad_state(run, cause)) is not None:
            snapshots.share_setbacks(run)
            snapshots.take_in_edits(run)
            seen = Observation(run.step, None, None, origin=fault.cause, corrupt=True)
            carry_out(run, run.policy.decide(seen), fault)
            return True
    return False


def check_update(run: Run, index: int) -> None:
    """Straight after this optimizer's update, if that may have gone wrong."""
    if not run.groups.is_mid_step() and ensure_finite(run, "optimizer_update"):
        run.stale = set(range(len(run.state.optimizers))) - {index}


def carry_out(run: Run, plan: Plan, fault: Fault | None = None) -> None:
    snapshots.carry_out(run, plan, corrupt=fault is not None)
    run.publish(plan)
    if plan.stop is not None:
        ending.stop(run, plan, fault)
