"""The guard for a plain training loop."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.state import Stateful
from autoguard.config import GuardConfig, as_config
from autoguard.engine import setups
from autoguard.engine.core import Engine
from autoguard.integrations.closer import Closer
from autoguard.integrations.stepping import Closure, evaluate, scaler_marks
from autoguard.measure import gradients
from autoguard.record.types import Decision

STATE_KEY = "autoguard"


class GuardedOptimizer(Optimizer):
    """Wraps an optimizer, and judges each step before it is applied.

    Under `torch.distributed`, `step` is collective: every rank must call it.

    Args:
        optimizer: Any torch optimizer. Schedulers may be built on it or on the wrapper.
        model: Gives the guard the buffers, and names for its messages.
        config: The settings. The defaults suit most runs.
        log_path: The file that decisions are appended to. Without it, none is written.
        on_decision: Called with each `Decision`, on every rank.
        scaler: The run's `GradScaler`, so that the guard can keep its scale usable.
        share_with: Another wrapper, whose guard, settings and log this one joins. The two then
            roll back together, as the networks of a GAN must.
        process_group: The ranks that train this model, if not all of them do.
    """

    # A GradScaler then calls `step` on an overflow too, so that the guard sees a NaN loss.
    _step_supports_amp_scaling = True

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
        setups.check(optimizer, model)
        _check_arguments(optimizer, model, share_with)
        if share_with is None:
            engine = Engine(as_config(config), log_path, on_decision)
            if process_group is None and isinstance(model, nn.parallel.DistributedDataParallel):
                process_group = model.process_group
            engine.process_group = process_group
        elif (config, log_path, on_decision, process_group) == (None,) * 4:
            engine = share_with._engine
        else:
            raise ValueError(
                "with share_with, give config, log_path, on_decision and process_group to the "
                "first wrapper only"
            )
        engine.scale.scaler = scaler or engine.scale.scaler
        self._inner = optimizer
        self._engine: Engine = engine
        self._channel = engine.attach(optimizer, model)
        self._closer: Closer = Closer(engine) if share_with is None else share_with._closer
        if model is None:
            engine.recorder.warn_once(
                "no model given", "buffers are not restored, and a diagnosis cannot name a module"
            )

    @property
    def decisions(self) -> list[Decision]:
        """The most recent 10,000 decisions."""
        return list(self._engine.recorder.decisions)

    @property
    def risk(self) -> float:
        """The divergence risk after the last step, from 0 to 1."""
        return self._engine.policy.risk

    def observe(self, loss: Tensor | float) -> None:
        """Gives the loss before `step`. Several calls, one for each micro-batch, are averaged."""
        self._engine.meter.observe(loss)

    def register_state(self, name: str, obj: Stateful) -> None:
        """Rolls `obj` back with the model. It needs `state_dict` and `load_state_dict`."""
        self._engine.register_state(name, obj)

    @torch.compiler.disable
    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """Clips as `torch.nn.utils.clip_grad_norm_` does, and shows the guard the norm before.

        Call it after the last backward pass of the step. It returns that norm.
        """
        # The scaler knows an optimizer by its identity, and under Fabric `self` is a stand-in.
        if upstream.gradients_are_scaled(
            scaler := self._engine.scale.scaler, upstream.unwrap(self)
        ):
            scaler.unscale_(upstream.unwrap(self))
        return self._engine.clip_for_user(self._channel, max_norm)

    def step(
        self, closure: Closure | None = None, *, loss: Tensor | float | None = None, **kwargs: Any
    ) -> Any:
        """Applies the update, unless the guard decides otherwise. Returns the closure's result.

        Raises:
            TrainingDiverged: When nothing can cure the run.
        """
        if closure is not None and not callable(closure):
            raise TypeError("pass the loss by keyword, as step(loss=loss), or pass a closure")
        result, replayed = (None, None) if closure is None else evaluate(closure)
        if loss is None and not self._engine.meter.losses:
            loss = result
        grad_scale, found_inf = scaler_marks(self)
        if grad_scale is not None and upstream.is_flat_shard(gradients.parameters_of(self)[0]):
            # ShardedGradScaler tells the other ranks of an overflow only in `unscale_`.
            if (scaler := self._engine.scale.scaler) is None:
                raise RuntimeError("under FSDP, build the wrapper with scaler=scaler")
            scaler.unscale_(self)
            grad_scale = None
        arguments = () if replayed is None else (replayed,)

        def update() -> None:
            nonlocal result
            returned = _step_inner(self._inner, arguments, kwargs, grad_scale, found_inf)
            result = result if returned is None else returned

        self._run(update, loss, closure, grad_scale, amp=found_inf is not None)
        return result

    def ensure_finite(self) -> bool:
        """Rolls back now if the last update left a non-finite value. Returns whether it did.

        Call it before you save, on every rank. In a single process `state_dict` does so itself.

        Raises:
            TrainingDiverged: When nothing can cure the run.
        """
        return self._engine.ensure_finite()

    def close(self) -> None:
        """Writes the run's summary and frees the snapshots now, not at collection or at exit."""
        self._engine.finish()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._engine.meter.early_norms.pop(self._channel, None)
        self._inner.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._inner.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """The inner optimizer's, with one more key that a plain optimizer ignores."""
        if self._engine.meter.ranks.size == 1:  # of several ranks, often only one saves
            self.ensure_finite()
        return {**self._inner.state_dict(), STATE_KEY: self._engine.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of a plain optimizer."""
        self._engine.load_state_dict(state_dict.get(STATE_KEY))
        self._inner.load_state_dict({k: v for k, v in state_dict.items() if k != STATE_KEY})

    # Properties, because `load_state_dict` replaces these objects.
    param_groups = property(
        lambda self: self._inner.param_groups,
        lambda self, groups: setattr(self._inner, "param_groups", groups),
    )
    state = property(
        lambda self: self._inner.state, lambda self, state: setattr(self._inner, "state", state)
    )
    defaults = property(
        lambda self: self._inner.defaults,
        lambda self, defaults: setattr(self._inner, "defaults", defaults),
    )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_inner":
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __repr__(self) -> str:
        return f"GuardedOptimizer({self._inner!r})"

    def __getstate__(self) -> dict[str, Any]:
        # Not `step`, which a scheduler may have bound to this very object.
        return {name: vars(self)[name] for name in ("_inner", "_engine", "_channel", "_closer")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    @torch.compiler.disable
    def _run(
        self,
        update: Callable[[], None],
        loss: Any,
        closure: Closure | None,
        grad_scale: Tensor | None,
        amp: bool,
    ) -> None:
        engine = self._engine
        if loss is not None:
            engine.meter.observe(loss)
        elif not engine.meter.losses and engine.step == 1:
            engine.recorder.warn_once(
                "no loss given",
                "only the gradient norm is watched, so a collapse with a calm norm goes unseen; "
                "call step(loss=loss)",
            )
        if grad_scale is not None and self._channel in engine.meter.early_norms:
            raise RuntimeError(
                "clip_grad_norm_ ran on scaled gradients: call scaler.unscale_(optimizer) first, "
                "or build the wrapper with scaler=scaler"
            )
        if amp and engine.scale.scaler is None:
            engine.recorder.warn_once(
                "no scaler given", "NaN losses can drive the loss scale down; pass scaler=scaler"
            )
        scale = upstream.loss_scale(engine.scale.scaler) if amp else None
        scale = scale if grad_scale is None else grad_scale
        scaled = grad_scale is not None
        engine.run(self._channel, update, amp=amp, scale=scale, scaled=scaled, replay=closure)


def _step_inner(
    inner: Any, arguments: Any, kwargs: Any, grad_scale: Tensor | None, found_inf: Tensor | None
) -> Any:
    """Does what the GradScaler would have done for the inner optimizer, to the same bits."""
    if found_inf is None or not upstream.unscales_itself(inner):
        if grad_scale is not None:
            inverse = grad_scale.double().reciprocal().float()
            gradients.multiply(gradients.parameters_of(inner), inverse)
        return inner.step(*arguments, **kwargs)
    inner.grad_scale, inner.found_inf = grad_scale, found_inf
    try:
        return inner.step(*arguments, **kwargs)
    finally:
        del inner.grad_scale, inner.found_inf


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
