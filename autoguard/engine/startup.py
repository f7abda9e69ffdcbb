"""The checks before the first update: set-ups that are refused, and settings that get a warning."""

import inspect
import traceback
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.state import TrainingState, state_of
from autoguard.diagnose.audit import Audit, is_absurd
from autoguard.diagnose.explain import section
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks

Notice = tuple[str, str]  # a warning's reason and message
NEWER_TORCH = "2.6"  # it made FSDP2 public, and added `torch.compiler.set_stance`

# What the guard cannot protect. It says so, rather than leave a run unguarded in silence.
DEEPSPEED = "DeepSpeed, which steps inside its own engine"
XLA = "XLA, where reading the norm at each step would break the lazy graph"
IN_BACKWARD = "an optimizer that steps during backward, before the whole gradient can be checked"
PIPELINE = "pipeline stages, or other ranks that hold different parameters"
UNEVEN = "DDP's join(), as a rank that runs out of data would leave the others waiting"


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"autoguard cannot protect {what}. Remove the guard, or change the set-up: "
        "docs/support.md lists what works."
    )


def check_supported(optimizer: Optimizer, model: Any) -> None:
    if any(_is_deepspeed(kind.__module__) for p in (optimizer, model) for kind in type(p).__mro__):
        refuse(DEEPSPEED)
    params = parameters_of(optimizer) if isinstance(optimizer, Optimizer) else []
    if any(param.device.type == "xla" for param in params):
        refuse(XLA)
    if upstream.has_optimizer_in_backward(params):
        refuse(IN_BACKWARD)
    if torch.__version__ < NEWER_TORCH and any(map(shards.is_dtensor, params)):
        raise RuntimeError(
            f"to guard FSDP2 or tensor parallelism, autoguard needs torch {NEWER_TORCH} or later, "
            f"and this is {torch.__version__}. DDP and FSDP1 work with this one."
        )


def recompiles_to_compare(state: TrainingState) -> str | None:
    """A warning, if this torch cannot run the model's compiled parts as plain Python."""
    if torch.__version__ >= NEWER_TORCH or not any(map(upstream.is_compiled, state.models)):
        return None
    return (
        f"before torch {NEWER_TORCH}, the first evaluation of a batch on older weights compiles "
        "the model once more; GuardConfig(recompute=False) does without it"
    )


def check_running(state: TrainingState, ranks: Ranks) -> None:
    """Collective. What shows only once training has begun."""
    for optimizer in state.optimizers:
        check_supported(optimizer, None)  # the model may have been moved since
    # DeepSpeed can also take over an optimizer that is already guarded.
    callers = traceback.walk_stack(inspect.currentframe())
    if any(_is_deepspeed(frame.f_globals.get("__name__")) for frame, _ in callers):
        refuse(DEEPSPEED)
    if upstream.inside_backward():
        refuse(IN_BACKWARD)
    params = [param for optimizer in state.optimizers for param in parameters_of(optimizer)]
    param_ids = {id(param) for param in params}
    if _is_joining(param_ids):
        refuse(UNEVEN)
    shapes = [tuple(param.shape) for param in params if not upstream.is_flat_shard(param)]
    views = ranks.gather((shapes, _is_pipeline_stage(param_ids)))
    if any(other != shapes or is_stage for other, is_stage in views):
        refuse(PIPELINE)


def _is_deepspeed(module: str | None) -> bool:
    return str(module).partition(".")[0] == "deepspeed"


def _is_joining(param_ids: set[int]) -> bool:
    running = dist.is_available() and dist.is_initialized()
    # Not the guard's own models: it may have been given the inner one, or none.
    wrappers = shards.instances(DistributedDataParallel) if running else []
    joining = filter(upstream.joins_uneven_inputs, wrappers)
    return any(id(param) in param_ids for found in joining for param in found.parameters())


def _is_pipeline_stage(param_ids: set[int]) -> bool:
    stage = shards.loaded_class("torch.distributed.pipelining", "PipelineStage")
    # The base class, which stages that were split by tracing have too.
    stages = shards.instances(stage.__base__) if stage else []
    return any(id(param) in param_ids for found in stages for param in found.submod.parameters())


def check_settings(state: TrainingState, audit: Audit) -> Iterator[Notice]:
    for optimizer in state.optimizers:
        # Under a warm-up the mistyped number is the initial rate, not yet the current one.
        rates = (
            group.get(key, 0) for group in optimizer.param_groups for key in ("lr", "initial_lr")
        )
        rate = max(float(rate or 0) for rate in rates)
        if is_absurd(rate, optimizer):
            yield (
                "absurd_lr",
                f"a learning rate of {rate:g} is far above the usual range for "
                f"{type(optimizer).__name__}; is a minus sign missing in its exponent? "
                f"({section('learning_rate')})",
            )
    if (eps := audit.vanishing_epsilon()) is not None:
        yield (
            "fp16_epsilon",
            f"the optimizer's epsilon, eps={eps:g}, rounds to zero for fp16 weights, so it will "
            "divide by zero; use fp32 weights with autocast, or bf16 "
            f"({section('optimizer_update')})",
        )


def check_moments(
    state: TrainingState, impossible: list[tuple[int, int]], ranks: Ranks, reset: bool
) -> Iterator[Notice]:
    """Collective. A rollback cannot cure these, since the first snapshot would hold them too."""
    places = sorted({place for own in ranks.gather(impossible) for place in own})
    found = [(state.optimizers[c], parameters_of(state.optimizers[c])[i]) for c, i in places]
    for optimizer, param in found if reset else ():
        state_of(optimizer).pop(param, None)
    if found:
        remedy = "; it starts afresh" if reset else ""
        yield (
            "inconsistent_optimizer_state",
            f"the optimizer state of {len(found)} parameters, first "
            f"{state.names()[id(found[0][1])]!r}, is inconsistent: no gradients give such moments, "
            f"as after a lossy resume{remedy} ({section('initial_state')})",
        )
