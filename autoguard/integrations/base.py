"""What the integrations share: their public methods, and taking over a framework's steps."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig, as_config
from autoguard.engine.core import Engine
from autoguard.record.format import DEFAULT_NAME
from autoguard.record.types import Decision

Closure = Callable[[], Any]
Method = Callable[..., Any]


class Guard:
    """What every entry point offers."""

    _engine: Engine

    @property
    def decisions(self) -> list[Decision]:
        """The most recent 10,000 decisions."""
        return list(self._engine.decisions)

    @property
    def risk(self) -> float:
        """The divergence risk after the last step, from 0 to 1."""
        return self._engine.risk

    def register_state(self, name: str, obj: Stateful) -> None:
        """Rolls `obj` back with the model. It needs `state_dict` and `load_state_dict`."""
        self._engine.register_state(name, obj)

    def expect_change(self, reason: str) -> None:
        """Says that the loss or the weights are about to change on purpose. Call it on every rank.

        The guard logs the reason, takes what follows as normal, and never rolls back across it.
        """
        self._engine.expect_change(reason)

    def lift_cut(self) -> None:
        """Ends the guard's cut of the learning rate, if one is in force. Call it on every rank.

        Before training has begun it waits for the first step, and so applies to a resumed cut.
        """
        self._engine.lift_cut()

    def trusted_state(self) -> AbstractContextManager[None]:
        """A `with` block for your own saving or validation. Enter it on every rank.

        Inside, the model, the optimizer and any registered state are finite, and the best that the
        guard can vouch for. Afterwards the run goes on as if nothing had happened.

        Raises:
            TrainingDiverged: When the state is not finite, and nothing can cure it.
        """
        return self._engine.trusted_state()


class GuardCallback(Guard):
    """A framework's hooks cannot cancel a step, so `_begin` takes over the optimizers' own."""

    def __init__(
        self,
        config: GuardConfig | None = None,
        log_path: str | os.PathLike[str] | None = None,
        on_decision: Callable[[Decision], Any] | None = None,
    ) -> None:
        self._engine = Engine(as_config(config), log_path, on_decision)
        self._chose_path = log_path is not None
        self._registered = TrainingState()
        self._patches: ExitStack | None = None  # None between runs
        self._optimizers: list[Optimizer] = []
        self._stepped = False

    @property
    def log_path(self) -> os.PathLike[str] | None:
        """The log file. The default is known once training has begun."""
        return self._engine.log_path

    def register_state(self, name: str, obj: Stateful) -> None:
        """Rolls `obj` back with the model. It needs `state_dict` and `load_state_dict`."""
        self._registered.register(name, obj)
        if self._optimizers:
            super().register_state(name, obj)

    def _begin(
        self, optimizers: Iterable[Optimizer], model: nn.Module, folder: str | None, scaler: Any
    ) -> None:
        engine, optimizers = self._engine, list(optimizers)
        if any(isinstance(optimizer, Guard) for optimizer in optimizers):
            raise TypeError("the callback guards the run by itself: remove GuardedOptimizer")
        engine.release()
        if not self._chose_path:
            engine.log_to(os.path.join(folder, DEFAULT_NAME) if folder else None)
        for name, extra in self._registered.extras.items():
            engine.register_state(name, extra)
        engine.use_scaler(scaler)
        self._patches, self._optimizers = ExitStack(), optimizers
        for optimizer in optimizers:
            engine.attach(optimizer, model)
            self._patch(optimizer, "step", partial(self._step, optimizer))
        if scaler is not None:
            self._patch(scaler, "step", self._scaler_step)

    def _end(self, outcome: str) -> None:
        """After an exception the other ranks may be elsewhere, so no weights move among them."""
        engine, patches = self._engine, self._patches
        if patches is None:
            return
        self._patches, self._optimizers = None, []
        try:
            if engine.alone:
                engine.settle()
        finally:
            patches.close()
            engine.finish(outcome)
            engine.release()

    def _finish(self) -> None:
        """Collective. At the proper end of a run."""
        self._engine.ensure_finite()
        if not self._engine.alone:
            self._engine.settle()
        self._end("finished")

    def _patch(self, owner: Any, name: str, replacement: Method) -> None:
        assert self._patches is not None
        patch(self._patches, owner, name, replacement)

    def _index(self, optimizer: Optimizer) -> int | None:
        """None for one that is not to be guarded just now."""
        return next((i for i, known in enumerate(self._optimizers) if known is optimizer), None)

    def _step(
        self, optimizer: Optimizer, original: Method, closure: Closure | None = None, **kwargs: Any
    ) -> Any:
        result, arguments = None, {} if closure is None else {"closure": closure}
        if (index := self._index(optimizer)) is None:
            return original(**arguments, **kwargs)
        if closure is not None:
            result = with_grad(closure)
            arguments["closure"] = answering_once(result, closure)
        self._stepped = True
        self._run(index, partial(original, **arguments, **kwargs))
        return result

    def _scaler_step(self, original: Method, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """On an overflow the scaler never calls a plain optimizer, but the guard must see it."""
        self._stepped = False
        result = original(optimizer, *args, **kwargs)
        if not self._stepped and (index := self._index(optimizer)) is not None:
            self._run(index, lambda: None)
        return result

    @torch.compiler.disable
    def _run(self, index: int, update: Closure) -> None:
        scaling = self._engine.scaling(self._optimizers[index], through_scaler=True)
        self._engine.run(index, update, scaling)


def with_grad(closure: Closure) -> Any:
    with torch.enable_grad():
        return closure()


def answering_once(result: Any, closure: Closure) -> Closure:
    """For a closure that has just run: gives that result first, and then runs as before."""
    first = [result]
    return lambda: first.pop() if first else closure()


def collecting(errors: list[Exception]) -> Method:
    """For `patch`. A rank that cannot write must still come to the barrier that follows."""

    def call(original: Method, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except Exception as error:
            errors.append(error)

    return call


def patch(stack: ExitStack, owner: Any, name: str, replacement: Method) -> None:
    """Until `stack` closes, `owner.name(...)` calls `replacement(original, ...)`."""
    original, own = getattr(owner, name), vars(owner).get(name)
    active = True

    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if active else original(*args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False  # a scheduler that was made later may have wrapped ours, and still call it
        if vars(owner).get(name) is bound:
            delattr(owner, name) if own is None else setattr(owner, name, own)

    # Schedulers expect a bound method, and look for the mark that they left on the original.
    vars(method).update(getattr(original, "__dict__", {}))
    bound = MethodType(method, owner)
    setattr(owner, name, bound)
    stack.callback(undo)
