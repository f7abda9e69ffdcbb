"""Refuses the set-ups that the guard cannot protect, so that none is left unguarded in silence."""

import gc
from typing import Any

from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.state import TrainingState
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks

DEEPSPEED = "DeepSpeed, which steps inside its own engine"
XLA = "XLA, where reading the norm at each step would break the lazy graph"
IN_BACKWARD = "an optimizer that steps during backward, before the whole gradient can be checked"
PIPELINE = "pipeline stages, or other ranks that hold different parameters"
UNEVEN = "DDP's join(), as a rank that runs out of data would leave the others waiting"


def refuse(what: str) -> None:
    raise RuntimeError(
        f"autoguard cannot protect {what}. Remove the guard, or change the set-up: "
        "docs/support.md lists what works."
    )


def check(optimizer: Optimizer, model: Any) -> None:
    if any(type(part).__module__.startswith("deepspeed") for part in (optimizer, model)):
        refuse(DEEPSPEED)
    params = parameters_of(optimizer) if isinstance(optimizer, Optimizer) else []
    if any(param.device.type == "xla" for param in params):
        refuse(XLA)
    if upstream.has_optimizer_in_backward(params):
        refuse(IN_BACKWARD)


def check_running(state: TrainingState, ranks: Ranks) -> None:
    """Collective. What shows only once training has begun."""
    if upstream.inside_backward():
        refuse(IN_BACKWARD)
    if any(upstream.joins_uneven_inputs(model) for model in state.models):
        refuse(UNEVEN)
    params = [param for optimizer in state.optimizers for param in parameters_of(optimizer)]
    shapes = [tuple(param.shape) for param in params if not upstream.is_flat_shard(param)]
    views = ranks.gather((shapes, _is_pipeline_stage({id(param) for param in params})))
    if any(other != shapes or is_stage for other, is_stage in views):
        refuse(PIPELINE)


def _is_pipeline_stage(param_ids: set[int]) -> bool:
    # A stage holds its module, but the module has no mark of it.
    stage = shards.loaded_class("torch.distributed.pipelining", "PipelineStage")
    if not stage:
        return False
    stages = [found for found in gc.get_objects() if issubclass(type(found), stage.__mro__[1])]
    return any(id(param) in param_ids for found in stages for param in found.submod.parameters())
