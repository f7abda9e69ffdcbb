"""The guard for a plain training loop."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.comparison import Recompute
from autoguard.act.scale import Scaling
from autoguard.config import GuardConfig, as_config
from autoguard.engine import support
from autoguard.engine.core import Engine
from autoguard.integrations.base import Guard
from autoguard.integrations.closures import Closure, Closures, as_recompute, with_grad
from autoguard.integrations.deepspeed import GuardedEngine
from autoguard.integrations.saving import split_state, state_with_guard
from autoguard.integrations.zero import is_engine
from autoguard.measure import gradients
from autoguard.record.types import Decision


def _inner_attribute(name: str) -> Any:
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class GuardedOptimizer(Guard, Optimizer):
    """For a plain loop. Wraps an optimizer, and judges each step before it is applied.

    Under `torch.distributed`, `step` is collective: every rank must call it.

    Args:
        optimizer: Any torch optimizer. Schedulers may be built on it or on the wrapper.
        model: Gives the guard the buffers, and names for its messages. Or a DeepSpeed engine.
        config: The settings. The defaults suit most runs.
        log_path: The file that decisions are appended to. Without it, none is written.
        on_decision: Called with each `Decision`, on every rank.
        scaler: The run's `GradScaler`. Without it, the guard finds it at the first step.
        share_with: Another wrapper, whose guard, settings and log this one joins. The two then
            roll back together, as the networks of a GAN must.
        process_group: The ranks that train this model, if not all of them do.
    """

    def __new__(cls, optimizer: Any = None, model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if is_engine(model):
            return GuardedEngine(optimizer, model, *args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None = None,
        config: GuardConfig | None = None,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
        *,
        scaler: Any = None,
        share_with: "GuardedOptimizer | None" = None,
        process_group: Any = None,
    ) -> None:
        # No `super().__init__`: the groups, the state and the hooks all stay the inner one's.
        support.check_supported(optimizer, model)
        _check_arguments(optimizer, model, share_with)
        if share_with is None:
            if process_group is None and isinstance(model, nn.parallel.DistributedDataParallel):
                process_group = model.process_group
            engine = Engine(as_config(config), log_path, on_decision, process_group)
        elif (config, log_path, on_decision, process_group) == (None,) * 4:
            engine = share_with._engine
        else:
            raise ValueError(
                "with share_with, give config, log_path, on_decision and process_group to the "
                "first wrapper only"
            )
        engine.use_scaler(scaler or engine.scaler)
        self._inner, self._engine = optimizer, engine
        self._index = engine.attach(optimizer, model)
        self._closures = Closures(optimizer)
        engine.use_wrapper(optimizer, self)
        if model is None:
            engine.warn_once(
                "no model given", "buffers are not restored, and a diagnosis cannot name a module"
            )

    def observe(self, loss: Tensor | float, recompute: Closure | None = None) -> None:
        """Gives the loss before `step`. Several calls, one for each micro-batch, are averaged.

        `recompute` is as for `step`, and gives this micro-batch's loss.
        """
        if loss is None:
            raise TypeError("observe needs the loss: pass the value that you call backward() on")
        self._engine.observe(loss, as_recompute(recompute))

    def compute_loss(self, forward: Closure) -> Any:
        """Returns `forward()`, which gives the loss and also serves as `recompute`.

        If it raises for a numerical reason, as `torch.distributions` does, the result is a NaN
        loss. Call `backward` and `step` as usual, and the guard treats it as a bad step.
        """
        return self._engine.forward(forward, as_recompute(forward))

    @torch.compiler.disable
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips as `torch.nn.utils.clip_grad_norm_` does, unscaling first if there is a scaler.

        Call it after the last backward pass of the step. It returns the norm from before.
        """
        # The scaler knows an optimizer by its identity, and under Fabric `self` is a stand-in.
        if self._engine.is_scaled(self._inner):
            self._engine.scaler.unscale_(upstream.unwrap(self))
        return self._engine.clip(self._index, max_norm, in_models_order=True)

    def step(
        self,
        closure: Closure | None = None,
        *,
        loss: Tensor | float | None = None,
        recompute: Closure | None = None,
        **kwargs: Any,
    ) -> Any:
        """Applies the update, unless the guard decides otherwise. Returns the closure's result.

        Args:
            closure: As in torch. It also serves as `recompute`, and if it raises for a numerical
                reason, the guard treats that as a bad step.
            loss: The batch's, free of any loss scale.
            recompute: Returns the loss of this batch again, with no backward pass. The guard calls
                it only on suspicion, and only before `step` returns.
            **kwargs: For the inner optimizer's `step`.

        Raises:
            TrainingDiverged: When nothing can cure the run.
        """
        if closure is not None and not callable(closure):
            raise TypeError("pass the loss by keyword, as step(loss=loss), or pass a closure")
        again, result, arguments = as_recompute(recompute), None, []
        if closure is not None:
            again = again or Recompute(closure, has_backward=True)
            compute = partial(with_grad, closure)
            evaluate = partial(self._engine.forward, compute, again, backward=True)
            result, answer = self._closures.prepare(self._engine, closure, evaluate)
            again, arguments = None if result is not None else again, [answer]
        loss = result if loss is None and not self._engine.has_loss else loss
        returned = self._run(partial(self._inner.step, *arguments, **kwargs), loss, again)
        return result if returned is None else returned

    def ensure_finite(self) -> bool:
        """Rolls back now if the last update left a non-finite value. Returns whether it did.

        Call it on every rank. `trusted_state` does so itself, and in one process `state_dict` too.

        Raises:
            TrainingDiverged: When nothing can cure the run.
        """
        return self._engine.ensure_finite()

    def close(self) -> None:
        """Ends the run: undoes damage that is proven or not finite, and writes the summary.

        Call it on every rank. It also frees the snapshots, which otherwise stay until collection.
        """
        try:
            self._engine.settle()
        finally:
            self._engine.finish()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.gradients_cleared(self._index)
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with one more key that a plain optimizer ignores."""
        return state_with_guard(self._engine, self._inner.state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer."""
        own, saved = split_state(state_dict)
        self._engine.load_state_dict(saved)
        self._inner.load_state_dict(own)
        self._engine.after_load(self._index)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A scaler must call `step` on an overflow too, so that the guard sees a NaN loss.

        Other libraries read this mark to learn whether the optimizer is fused, and get the truth.
        """
        caller = next(upstream.callers())
        if not upstream.module_of(caller).endswith("grad_scaler"):
            return upstream.unscales_itself(self._inner)
        self._engine.use_scaler(caller.f_locals.get("self", self._engine.scaler))
        self._engine.use_wrapper(self._inner, self)
        return True

    # Properties, because `load_state_dict` replaces these objects.
    param_groups = _inner_attribute("param_groups")
    state = _inner_attribute("state")
    defaults = _inner_attribute("defaults")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __repr__(self) -> str:
        return f"GuardedOptimizer({self._inner!r})"

    def __getstate__(self) -> dict[str, Any]:
        # Not `step`, which a scheduler may have bound to this very object.
        return {name: vars(self)[name] for name in ("_inner", "_engine", "_index", "_closures")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _scaling(self) -> Scaling:
        engine = self._engine
        scaling = engine.scaling(self)
        if scaling.grad_scale is None:
            return scaling
        if engine.was_clipped(self._index):
            raise RuntimeError(
                "clip_grad_norm_ ran on scaled gradients: call scaler.unscale_(optimizer) first, "
                "or build the wrapper with scaler=scaler"
            )
        if not upstream.is_flat_shard(gradients.parameters_of(self)[0]):
            return scaling
        engine.scaler.unscale_(self)  # only here does ShardedGradScaler share an overflow
        return Scaling(True, scaling.scale, None, scaling.found_inf)

    @torch.compiler.disable
    def _run(self, inner_step: Closure, loss: Any, again: Recompute | None) -> Any:
        engine, returned = self._engine, []
        engine.observe(loss, again, last=True)
        if engine.step == 1 and not engine.has_loss:
            engine.warn_once(
                "no loss given",
                "only the gradient norm is watched, so a collapse with a calm norm goes unseen; "
                "call step(loss=loss)",
            )
        scaling = self._scaling()

        def update() -> None:
            returned.append(scaling.pass_on(self._inner, inner_step))

        engine.take_step(self._index, update, scaling)
        if not returned and scaling.found_inf and not upstream.unscales_itself(self._inner):
            upstream.report_skip_to_accelerate()
        return returned[0] if returned else None


def _check_arguments(optimizer: Any, model: Any, share_with: Any) -> None:
    if isinstance(optimizer, GuardedOptimizer):
        raise TypeError("this optimizer is already guarded: wrap it only once")
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"the first argument must be a torch optimizer, not {type(optimizer).__name__}: "
            "call GuardedOptimizer(optimizer, model)"
        )
    if upstream.unwrap(optimizer) is not optimizer:
        raise TypeError(
            "wrap the optimizer before fabric.setup(), or the guard sees scaled gradients; "
            "under a Trainer, use the AutoGuard callback"
        )
    if share_with is not None and not isinstance(share_with, GuardedOptimizer):
        raise TypeError(f"share_with must be a GuardedOptimizer, not {type(share_with).__name__}")
    if model is None:
        return
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}: put several in an "
            "nn.ModuleList, and pass settings as config=..."
        )
    owned = {id(param) for param in gradients.parameters_of(optimizer)}
    if not any(id(param) in owned for param in model.parameters()):
        warnings.warn(
            "autoguard: the model shares no parameter with the optimizer. That is right for fp32 "
            "master copies; otherwise, pass the model that this optimizer trains.",
            stacklevel=3,
        )
