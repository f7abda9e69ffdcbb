"""The set-ups that the guard refuses."""

import weakref
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.state import TrainingState
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks

NEWER_TORCH = "2.6"  # it made FSDP2 public, and added `torch.compiler.set_stance`

# What the guard cannot protect. It says so, rather than leave a run unguarded in silence.
DEEPSPEED = (
    "DeepSpeed from inside its engine: call GuardedOptimizer(optimizer, engine) after "
    "deepspeed.initialize() or accelerator.prepare()"
)
XLA = "XLA, where reading the norm at each step would break the lazy graph"
IN_BACKWARD = "an optimizer that steps during backward, before the whole gradient can be checked"
CAPTURED = (
    "a step inside a CUDA graph, whose replays run no Python: capture only the forward and "
    "backward passes, and call step() after each replay"
)
PIPELINE = "pipeline stages, or other ranks that hold different parameters"
UNEVEN = "DDP's join(), as a rank that runs out of data would leave the others waiting"


class Unsupported(RuntimeError):
    """It is raised before the step has changed anything."""


def refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"autoguard cannot protect {what}. Remove the guard, or change the set-up: "
        "docs/support.md lists what works."
    )


def check_supported(optimizer: Optimizer, model: Any) -> None:
    kinds = (kind for part in (optimizer, model) for kind in type(part).__mro__)
    if any(kind.__module__.startswith("deepspeed.runtime") for kind in kinds):
        refuse(DEEPSPEED)
    params = parameters_of(optimizer) if isinstance(optimizer, Optimizer) else []
    if any(param.device.type == "xla" for param in params):
        refuse(XLA)
    if upstream.has_optimizer_in_backward(params):
        refuse(IN_BACKWARD)
    if torch.__version__ < NEWER_TORCH and any(map(shards.is_dtensor, params)):
        raise Unsupported(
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


def cannot_repeat(state: TrainingState) -> str | None:
    """A warning, if evaluating a batch again would change the run.

    cuDNN's RNNs draw their dropout from a state of their own. Each pass moves it on, no call reads
    it, and setting torch's generator seeds it anew.
    """
    rnns = (m for model in state.models for m in model.modules() if isinstance(m, torch.nn.RNNBase))
    if not any(m.dropout and m.num_layers > 1 and _runs_on_cudnn(m) for m in rnns):
        return None
    return (
        "the dropout inside an RNN cannot be repeated, so no batch is evaluated again, and only "
        "the loss is left to go by; nn.Dropout between one-layer RNNs avoids that"
    )


def _runs_on_cudnn(module: torch.nn.Module) -> bool:
    return torch.backends.cudnn.enabled and any(param.is_cuda for param in module.parameters())


def check_running(state: TrainingState, ranks: Ranks) -> list[Any]:
    """Collective. What shows only once training has begun. Returns the models for `check_even`."""
    for optimizer in state.optimizers:
        check_supported(optimizer, None)  # the model may have been moved since
    # DeepSpeed can also take over an optimizer that is already guarded.
    packages = {upstream.module_of(frame).partition(".")[0] for frame in upstream.callers()}
    if "deepspeed" in packages and not state.partitions:
        refuse(DEEPSPEED)
    if upstream.backward_pass() != -1:
        refuse(IN_BACKWARD)
    params = state.optimized()
    param_ids = {id(param) for param in params}
    # Not the guard's own models: it may have been given the inner one, or none.
    wrappers = shards.instances(DistributedDataParallel) if ranks.size > 1 else []
    own = [
        weakref.ref(ddp) for ddp in wrappers if not param_ids.isdisjoint(map(id, ddp.parameters()))
    ]
    check_even(own)
    whole = (p for p in params if not (shards.is_share(p) or torch.nn.parameter.is_lazy(p)))
    shapes = [tuple(param.shape) for param in whole]
    views = ranks.gather((shapes, _is_pipeline_stage(param_ids)))
    if any(other != shapes or is_stage for other, is_stage in views):
        refuse(PIPELINE)
    return own


def check_even(wrappers: list[Any]) -> None:
    """Before each step's collective, since `join()` can begin at any time."""
    if any(upstream.joins_uneven_inputs(wrapper()) for wrapper in wrappers):
        refuse(UNEVEN)


def _is_pipeline_stage(param_ids: set[int]) -> bool:
    stage = shards.loaded_class("torch.distributed.pipelining", "PipelineStage")
    # The base class, which stages that were split by tracing have too.
    stages = shards.instances(stage.__base__) if stage else []
    return any(id(param) in param_ids for found in stages for param in found.submod.parameters())
