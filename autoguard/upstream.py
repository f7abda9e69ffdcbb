"""Every use of another library's private name. `tests/test_upstream.py` watches them."""

import _signal  # type: ignore[import-not-found]
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

foreach_norm: Any = torch._foreach_norm
foreach_multiply, foreach_zero = torch._foreach_mul_, torch._foreach_zero_  # in place
# Of `transformers.Trainer`. No public hook comes before a save, and none asks for one.
SAVE_CHECKPOINT = "_save_checkpoint"
# Of the same: all that it does between steps.
BETWEEN_STEPS = "_maybe_log_save_evaluate"
# The function of distributed checkpointing that steps an optimizer once, to make its state.
MAKES_STATE = "_init_optim_state"
# That of `signal` converts to an enum, at ten times the cost, and this runs at every step.
signal_handler = _signal.getsignal
# Of a tensor. It grows with each write in place.
version: Callable[[Tensor], int] = attrgetter("_version")
# A context manager: the tensor's count of writes in place is afterwards what it was before.
same_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
# Where FSDP2 was before torch 2.6.
OLD_FSDP2 = "torch.distributed._composable.fsdp"
# What torch.compile, FSDP1, activation checkpointing and Fabric put into a module's path.
WRAPPER_LEVELS = (
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
)


def foreach_copy(targets: list[Tensor], sources: list[Tensor], non_blocking: bool = False) -> None:
    if targets:
        torch._foreach_copy_(targets, sources, non_blocking)


def total_version(tensors: Sequence[Tensor]) -> int:
    return sum(map(version, tensors))


def local_parts(tensors: Sequence[Tensor]) -> list[Tensor]:
    """What this rank holds of each. A DTensor's public way to that costs ten times as much."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def keep_from_communicating(ddp: Any) -> None:
    """Its next forward pass broadcasts no buffers, and prepares for no backward pass."""
    ddp.require_forward_param_sync = ddp.require_backward_grad_sync = False


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code runs as Python, where it would be compiled again. That needs torch 2.6."""
    if hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def set_compiler(callback: Any) -> Any:
    """What compiles the functions that are called from now on, or None. Returns the last one."""
    return torch._C._dynamo.eval_frame.set_eval_frame(callback)


def constant_operand(node: Any) -> Tensor | float | None:
    """Of the autograd node of a product, of which one operand needs no gradient.

    None if reading it would run a hook, as activation checkpointing's repeats the forward pass.
    """
    name = "other" if node.next_functions[0][0] else "self"
    if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", None) is not None:
        return None
    return getattr(node, f"_saved_{name}")


def function_modes() -> list[Any]:
    """The `TorchFunctionMode`s that are in force, the innermost last."""
    return torch.overrides._get_current_function_mode_stack()


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The live table, which follows a buffer that is assigned anew."""
    return module._buffers


def is_built(module: nn.Module) -> bool:
    """One that is half made has no tables yet."""
    return "_modules" in vars(module)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def plain_name(name: str) -> str:
    """A module's path without the levels that wrappers add."""
    return ".".join(level for level in name.split(".") if level not in WRAPPER_LEVELS)


def pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def drop_forward_hooks(module: nn.Module, kind: type) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            del hooks[key]


def is_flat_shard(param: Tensor) -> bool:
    """Whether FSDP1 manages this parameter, which looks like any other."""
    return hasattr(param, "_fsdp_flattened")


def free_gathered_weights(fsdp1_unit: Any) -> None:
    """What FSDP1 does for itself only after a backward pass."""
    handle = fsdp1_unit._handle
    if handle is None or not handle.uses_sharded_strategy:
        return
    if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
        handle.reshard(True)
        handle.post_reshard()
        handle._prefetched = False


def mark_stepped(optimizer: Optimizer) -> None:
    """Keeps a scheduler from warning about the call order after a skipped first step."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def unscales_itself(optimizer: Optimizer) -> bool:
    """Whether a GradScaler leaves unscaling and skipping to this (fused) optimizer."""
    return bool(getattr(optimizer, "_step_supports_amp_scaling", False))


def loss_scale(scaler: Any) -> Tensor | None:
    """The scale, without the host read of `get_scale`. None before first use, or when off."""
    return getattr(scaler, "_scale", None)


def gradients_are_scaled(scaler: Any, optimizer_id: int) -> bool:
    if loss_scale(scaler) is None:
        return False
    state = scaler._per_optimizer_states.get(optimizer_id)
    return state is None or state["stage"].name == "READY"


def backward_pass() -> int:
    """The number of the one that is running; -1 outside."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Called inside a backward pass, it runs `callback` at the end, after the earlier ones."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def has_optimizer_in_backward(params: Sequence[Tensor]) -> bool:
    return any(hasattr(param, "_in_backward_optimizers") for param in params)


def gradient_hooks(param: Tensor) -> list[Any]:
    return list((param._post_accumulate_grad_hooks or {}).values())


def joins_uneven_inputs(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "_join_config", None), "enable", False))


def class_names(value: object) -> set[str]:
    """Its own and its bases', for a class that cannot be imported, or that exists twice."""
    return {kind.__name__ for kind in type(value).__mro__}


def unwrap(optimizer: Any) -> Optimizer:
    """Lightning and Fabric hand out stand-ins, whose classes they make as they go."""
    stand_in = class_names(optimizer) & {"LightningOptimizer", "_FabricOptimizer"}
    return optimizer.optimizer if stand_in else optimizer


def is_compiled(model: nn.Module) -> bool:
    """Whether any part is. A compiled function that calls the model leaves no mark."""
    marks = ("_orig_mod", "_compiled_call_impl", "_compiler_ctx")
    return any(getattr(part, mark, None) is not None for part in model.modules() for mark in marks)


def averaged_model(callback: object) -> nn.Module | None:
    """The weights that one of Lightning's EMA or SWA callbacks keeps."""
    return getattr(callback, "_average_model", None)


def logger_step(trainer: Any) -> int:
    """The step axis of Lightning's loggers. `global_step` runs faster with several optimizers."""
    return trainer.fit_loop.epoch_loop._batches_that_stepped


def end_of_training(trainer: Any) -> tuple[Any, str]:
    """The method that calls every `on_train_end`, by its owner and its name."""
    return trainer.fit_loop, "on_run_end"


def look_up_step_again(accelerated: Any) -> None:
    """With a scaler, accelerate's optimizer keeps its own reference to the inner `step`."""
    accelerated.__setstate__({})


def report_skip_to_accelerate() -> None:
    """accelerate takes the scaler's call of `step` to mean that there was no overflow."""
    for frame in callers():
        if (module_of(frame), frame.f_code.co_name) == ("accelerate.optimizer", "step"):
            frame.f_locals["self"]._accelerate_step_called = False


def callers() -> Iterator[FrameType]:
    """Those of the function that asks, from the innermost outwards."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
