"""Errors that the forward pass raises: which count as a bad step, and what the others leave."""

import math
from functools import partial

import torch
from torch import Tensor

from autoguard.act.comparison import Recompute
from autoguard.act.salvage import Files
from autoguard.diagnose import stopping
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.exceptions import CHECKS, NEVER
from autoguard.diagnose.explain import explain
from autoguard.engine import between_steps, ending, evidence, fast_path
from autoguard.engine.boundary import is_device_assert
from autoguard.engine.run import Run
from autoguard.measure import shards

LOST_DEVICE = (
    "A kernel's check of its input failed, and nothing more can run on that device. Most often an "
    "id or a label is out of range, or a probability is NaN. Resume from your last checkpoint with "
    "CUDA_LAUNCH_BLOCKING=1 to see which call it is."
)


@torch.compiler.disable
def is_bad_step(run: Run, error: Exception, again: Recompute | None, may_cut_off: bool) -> bool:
    """Whether the run goes on from this error. A numerical one that must rise gets a note."""
    if run.busy:
        return False
    run.join_ranks()
    fast_path.catch_up(run)
    if is_device_assert(error):
        explain_lost_device(run, error)
        return False
    with run.boundary:
        fault = run.inspector.inspect_error(error)
        # The other ranks wait in a collective, and FSDP is left in the middle of its pass.
        unsafe = run.ranks.size > 1 or shards.is_sharded(run.state.optimized())
        if not unsafe and may_cut_off and run.config.mode != "observe":
            return fault is not None or _only_live_weights_raise(run, error, again)
        if fault is not None:
            _explain_before_it_rises(run, error, fault)
    return False


def _only_live_weights_raise(run: Run, error: Exception, again: Recompute | None) -> bool:
    older, comparison = run.policy.history.newest(), run.comparison
    is_check = isinstance(error, CHECKS) and not isinstance(error, NEVER)
    if not (is_check and older and again and comparison):
        return False
    run.inspector.pause()
    with run:
        between_steps.bring_up_to_date(run)
        weights = partial(evidence.weights_of, run, older.key)
        can_compare = run.config.recompute and comparison.available
        return can_compare and comparison.only_live_weights_raise(again, weights, type(error))


def _explain_before_it_rises(run: Run, error: Exception, fault: Fault) -> None:
    """No collective, since the other ranks know nothing of it."""
    files: Files = None, None
    if run.store is not None:
        run.inspector.keep_batch()
        run.state.buffers.restore()
        files = ending.salvage(run, run.step).write_alone(fault.cause != "stored_state")
    situation = "the forward pass raised an error that the guard cannot go on from"
    stopping.add_note(error, run.step, str(explain(fault, situation, [])), files)


def explain_lost_device(run: Run, error: BaseException) -> None:
    """After a device-side assert only the host can be read, so a snapshot's weights are saved."""
    words, path, history = LOST_DEVICE, None, run.policy.history
    # The best may still have been on its way to the host.
    for each in filter(None, (history.best(), *reversed(history.usable()))):
        if run.store is not None and (values := run.store.model_on_host(each.key)):
            if path := ending.salvage(run, run.step).write_weights(values):
                words += (
                    f"\nThe checkpoint holds only the trained weights and buffers, from step "
                    f'{each.step}: use model.load_state_dict(torch.load(path)["model"], '
                    "strict=False)."
                )
            break
    stopping.add_note(error, run.step, words, (path, None))


def stand_in_loss(params: list[Tensor]) -> Tensor:
    """To the loop, the scaler and the guard alike, this makes a bad batch like any other."""
    with torch.enable_grad():
        sums = [param.sum().real.float() for param in params if param.requires_grad]
        return torch.stack([part.to(sums[0].device) for part in sums]).sum() * math.nan
