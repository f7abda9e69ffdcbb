"""What the integrations share: their public methods, and taking over a framework's steps."""

import os
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autoguard.act.interrupts import Held
from autoguard.act.state import Stateful, TrainingState
from autoguard.config import GuardConfig, as_config
from autoguard.engine.core import Engine
from autoguard.integrations.closures import Closure, Closures, with_grad
from autoguard.integrations.zero import Zero
from autoguard.record.format import DEFAULT_NAME
from autoguard.record.types import Decision

Method = Callable[..., Any]


class Guard:
    """What every entry point offers."""

    _engine: Engine

    @property
    def decisions(self) -> list[Decision]:
        """The most recent 10,000 decisions."""
        self._engine.catch_up()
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
        """A `with` block that gives the best state that the guard knows. Enter it on every rank.

        Inside, the model, the optimizer and any registered state are finite. In an incident they
        may be an older snapshot's, which is logged. Afterwards the run goes on as it was.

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
        self._stepped = self._closure_makes_gradient = False
        self._held: Held | None = None
        self._zero: Zero | None = None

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
        self,
        optimizers: Iterable[Optimizer],
        model: nn.Module,
        folder: str | None,
        scaler: Any,
        deepspeed: Any = None,
    ) -> None:
        """With the engine of `deepspeed`, the one optimizer is that engine's."""
        engine, optimizers = self._engine, list(optimizers)
        if any(isinstance(optimizer, Guard) for optimizer in optimizers):
            raise TypeError("the callback guards the run by itself: remove GuardedOptimizer")
        zero = None if deepspeed is None else Zero(deepspeed)
        engine.release()
        if not self._chose_path:
            engine.log_to(os.path.join(folder, DEFAULT_NAME) if folder else None)
        for name, extra in self._registered.extras.items():
            engine.register_state(name, extra)
        engine.use_scaler(scaler)
        self._patches, self._optimizers = ExitStack(), optimizers
        if zero is not None:
            self._zero = zero
            engine.attach(zero, model)
            self._patch(zero.zero, "step", self._zero_step)
            return
        for optimizer in optimizers:
            engine.attach(optimizer, model)
            self._patch(optimizer, "step", partial(self._step, optimizer, Closures(optimizer)))
        if scaler is not None:
            self._patch(scaler, "step", self._scaler_step)

    def _end(self, outcome: str) -> None:
        """After an exception the other ranks may be elsewhere, so no weights move among them."""
        engine, patches = self._engine, self._patches
        if patches is None:
            return
        self._patches, self._optimizers, self._zero = None, [], None
        try:
            if engine.alone and outcome != "finished":
                with suppress(Exception):  # the first error is the one to rise
                    engine.settle()
        finally:
            patches.close()
            engine.finish(outcome)
            engine.release()
            self._let_interrupts_in()

    def _finish(self) -> None:
        """Collective. At the proper end of a run."""
        self._engine.settle()
        self._end("finished")

    def _hold_interrupts(self) -> None:
        """From the backward pass to the end of the step, for a handler that saves.

        Its barrier would otherwise meet the guard's collective on a rank that is a little ahead.
        """
        if self._held is None and not (self._engine.alone or self._engine.replaying):
            self._held = Held()
            self._held.__enter__()

    def _let_interrupts_in(self) -> None:
        held, self._held = self._held, None
        if held is not None:
            held.__exit__()

    def _patch(self, owner: Any, name: str, replacement: Method) -> None:
        assert self._patches is not None
        patch(self._patches, owner, name, replacement)

    def _index(self, optimizer: Optimizer) -> int | None:
        """None for one that is not to be guarded just now."""
        return next((i for i, known in enumerate(self._optimizers) if known is optimizer), None)

    def _step(
        self,
        optimizer: Optimizer,
        closures: Closures,
        original: Method,
        closure: Closure | None = None,
        **kwargs: Any,
    ) -> Any:
        result, arguments = None, {} if closure is None else {"closure": closure}
        if (index := self._index(optimizer)) is None:
            return original(**arguments, **kwargs)
        if closure is not None:
            how = partial(with_grad, closure), self._closure_makes_gradient
            result, arguments["closure"] = closures.prepare(self._engine, closure, *how)
        self._stepped = True
        self._run(index, partial(original, **arguments, **kwargs))
        return result

    def _zero_step(self, original: Method, closure: None = None) -> None:
        if self._zero is None or self._index(self._optimizers[0]) is None:
            return original()
        with self._zero.stepping(original) as update:
            self._run(0, update)

    def _scaler_step(self, original: Method, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """On an overflow the scaler never calls a plain optimizer, but the guard must see it."""
        self._stepped = False
        result = original(optimizer, *args, **kwargs)
        if not self._stepped and (index := self._index(optimizer)) is not None:
            self._run(index, lambda: None)
        return result

    @torch.compiler.disable
    def _run(self, index: int, update: Closure) -> None:
        scaling = self._engine.scaling(self._zero or self._optimizers[index], through_scaler=True)
        self._engine.take_step(index, update, scaling)


def preceded_by(first: Closure, original: Method, *args: Any, **kwargs: Any) -> Any:
    """For `patch`, with `first` bound."""
    first()
    return original(*args, **kwargs)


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
