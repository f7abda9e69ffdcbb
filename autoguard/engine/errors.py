"""Errors that the forward pass raises: which count as a bad step, and what the others leave."""

import math

import torch
from torch import Tensor

from autoguard.act.comparison import Recompute
from autoguard.act.salvage import Files
from autoguard.diagnose import stopping
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.exceptions import CHECKS, NEVER
from autoguard.diagnose.explain import explain
from autoguard.engine import external_writes
from autoguard.engine.controller import Controller
from autoguard.engine.resilience import Task, is_device_assert
from autoguard.measure import shards

LOST_DEVICE = (
    "A kernel's check of its input failed, and nothing more can run on that device. Most often an "
    "id or a label is out of range, or a probability is NaN. Resume from your last checkpoint with "
    "CUDA_LAUNCH_BLOCKING=1 to see which call it is."
)


@torch.compiler.disable
def is_bad_step(
    control: Controller, error: Exception, again: Recompute | None, may_cut_off: bool
) -> bool:
    """Whether the run goes on from this error. A numerical one that must rise gets a note."""
    if control.busy:
        return False
    control.join_ranks()
    if is_device_assert(error):
        explain_lost_device(control, error)
        return False
    inspector = control.monitor.inspector
    fault = control.attempt(Task.DIAGNOSIS, inspector.inspect_error, error)
    # The other ranks wait in a collective, and FSDP is left in the middle of its pass.
    unsafe = control.ranks.size > 1 or shards.is_sharded(control.state.optimized())
    if unsafe or not may_cut_off or control.config.mode == "observe":
        if fault is not None:
            _explain_before_it_rises(control, error, fault)
        return False
    older = control.policy.history.newest()
    is_check = isinstance(error, CHECKS) and not isinstance(error, NEVER)
    if fault is not None or not is_check or not (older and again and control.actuator):
        return fault is not None
    inspector.probe.pause()
    with control.at_work():
        external_writes.catch_up(control)
        return control.actuator.only_live_weights_raise(again, older.key, type(error))


def _explain_before_it_rises(control: Controller, error: Exception, fault: Fault) -> None:
    """No collective, since the other ranks know nothing of it."""
    files: Files = None, None
    if control.actuator is not None:
        control.attempt(Task.DIAGNOSIS, control.monitor.inspector.keep_batch)
        control.attempt(Task.BUFFERS, control.state.buffers.restore)
        files = control.salvage(control.step, None).write_alone(fault.cause != "stored_state")
    situation = "the forward pass raised an error that the guard cannot go on from"
    stopping.add_note(error, control.step, str(explain(fault, situation, [])), files)


def explain_lost_device(control: Controller, error: BaseException) -> None:
    """After a device-side assert only the host can be read, so a snapshot's weights are saved."""
    words, path, history = LOST_DEVICE, None, control.policy.history
    # The best may still have been on its way to the host.
    for each in filter(None, (history.best(), *reversed(history.usable()))):
        store = control.actuator and control.actuator.store
        if store and (values := control.attempt(Task.SNAPSHOTS, store.model_on_host, each.key)):
            if path := control.salvage(control.step, None).write_weights(values):
                words += (
                    f"\nThe checkpoint holds only the trained weights and buffers, from step "
                    f'{each.step}: use model.load_state_dict(torch.load(path)["model"], '
                    "strict=False)."
                )
            break
    stopping.add_note(error, control.step, words, (path, None))


def stand_in_loss(params: list[Tensor]) -> Tensor:
    """To the loop, the scaler and the guard alike, this makes a bad batch like any other."""
    with torch.enable_grad():
        sums = [param.sum().real.float() for param in params if param.requires_grad]
        return torch.stack([part.to(sums[0].device) for part in sums]).sum() * math.nan
