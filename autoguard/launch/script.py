"""Finds the parts of a loop that no trainer drives: its optimizers, its losses and its scaler."""

import atexit
import threading
import weakref
from collections import deque
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.optimizers import is_stock
from autoguard.diagnose.hooks import Hook
from autoguard.engine.optimizer_groups import FIRST_STEPS
from autoguard.integrations.base import Method
from autoguard.integrations.saving import STATE_KEY, split_state
from autoguard.launch import losses, models
from autoguard.launch.attached import mark_guarded
from autoguard.launch.patches import say_unguarded
from autoguard.launch.runs import LoopGuard, Watched
from autoguard.measure.gradients import grads_of, parameters_of
from autoguard.measure.shards import is_capturing

TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.trainer")
SHORT_RUNS = 3  # then optimizers come and go in an inner loop, and each must first prove to last
MOST_GUARDS = 4  # at once, since each keeps snapshots
TURNS = 16  # steps; a model that another interrupts twice within so many takes turns with it


class Script:
    """Optimizers share a guard if they share a model or a backward pass. Others get their own."""

    def __init__(self) -> None:
        self._watched: dict[int, Watched] = {}  # by the id of each living optimizer
        self._guards: deque[LoopGuard] = deque()  # the one that stepped last is at the end
        self._ended: LoopGuard | None = None  # the last to have ended
        self._in_backward = False
        self._short_runs = 0
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        nn.Module.__prepare_scriptable__ = _without_hooks  # type: ignore[attr-defined]
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.amp.GradScaler, "step", self._scaler_step)
        _wrap(torch, "save", self._save_to_file)
        atexit.register(self._note_exit)

    def watched(self, optimizer: Optimizer) -> Watched:
        if (key := id(optimizer)) not in self._watched:
            self._watched[key] = Watched(optimizer, born_in=set(self._guards))
            weakref.finalize(optimizer, self._forget, key).atexit = False
        return self._watched[key]

    # In the place of an optimizer's methods.

    def step(self, optimizer: Optimizer, original: Method, *args: Any, **kwargs: Any) -> Any:
        if not self._is_followed_thread():
            why = RuntimeError("only one thread is followed")
            say_unguarded("a second thread's optimizer", why)
            return original(*args, **kwargs)
        watched = self.watched(optimizer)
        try:
            if _makes_own_gradient(watched, [*args, *kwargs.values()]):
                why = RuntimeError(
                    "it computes its gradient inside step(), out of the guard's sight"
                )
                say_unguarded(type(optimizer).__name__, why)
                return original(*args, **kwargs)
            guard = self._guard_of(watched, optimizer)
            return (
                guard.step(watched, original, args, kwargs) if guard else original(*args, **kwargs)
            )
        finally:
            watched.steps += 1
            watched.losses.clear()

    def save(self, optimizer: Optimizer, original: Method, *args: Any, **kwargs: Any) -> Any:
        watched, save = self.watched(optimizer), partial(original, *args, **kwargs)
        if watched.guard is not None:
            return watched.guard.save(save)
        return save() | {STATE_KEY: watched.saved} if watched.saved else save()

    def load(self, optimizer: Optimizer, original: Method, *args: Any, **kwargs: Any) -> Any:
        watched = self.watched(optimizer)
        if args:
            own, watched.saved = split_state(args[0])
            args = own, *args[1:]
        elif "state_dict" in kwargs:
            kwargs["state_dict"], watched.saved = split_state(kwargs["state_dict"])
        result = original(*args, **kwargs)
        if watched.guard is not None:
            watched.guard.load(watched)
        return result

    # Which guard an optimizer gets.

    def _guard_of(self, watched: Watched, optimizer: Optimizer) -> LoopGuard | None:
        is_unproven = self._short_runs >= SHORT_RUNS and watched.steps < FIRST_STEPS
        if watched.guard is None and not (watched.ignored or is_unproven or is_capturing()):
            watched.ignored = True
            if is_called_by("autoguard.integrations.optimizer"):
                mark_guarded()
            elif watched.was_evicted:
                why = RuntimeError(f"at most {MOST_GUARDS} models are guarded at once")
                say_unguarded(type(optimizer).__name__, why)
            elif not is_called_by("deepspeed.", *TRAINERS):
                try:
                    self._attach(watched, optimizer)
                except Exception as error:
                    say_unguarded(type(optimizer).__name__, error)
        if (guard := watched.guard) is not None and self._guards[-1] is not guard:
            self._guards.remove(guard)
            self._guards.append(guard)
            guard.note_interruption(TURNS)
        return guard

    def _attach(self, watched: Watched, optimizer: Optimizer) -> None:
        found = models.find(parameters_of(optimizer))
        if self._guards and not found.roots:  # a lone temperature, or an attack on the inputs
            return
        working = (guard for guard in reversed(self._guards) if not guard.is_over)
        guard = next((guard for guard in working if guard.is_tied_to(watched, found)), None)
        bypassed: set[Any] = set()
        if guard and guard in watched.born_in and not watched.steps:  # the model's next stage
            bypassed = guard.bypassed_wrappers(has_losses=bool(watched.losses))
            self._end(guard)
            guard = None
        if guard is None:
            guard = LoopGuard(found.process_group(bypassed))
            for other in [other for other in self._guards if other.is_over or other.is_abandoned]:
                self._end(other)
            if len(self._guards) >= MOST_GUARDS:
                self._end(self._guards[0], evicted=True)
            self._guards.append(guard)
        guard.join(watched, optimizer, found)
        # The same backward pass has reached these, so the first step's norm must include theirs.
        for partner in [each for each in self._watched.values() if each in watched.partners]:
            is_free = partner.guard is None and not (partner.ignored or partner.was_evicted)
            if is_free and not guard.shares_weights(partner) and (its := partner.find()):
                guard.join(partner, its, models.find(parameters_of(its)))

    def _end(self, guard: LoopGuard, evicted: bool = False) -> None:
        self._short_runs += guard.steps < FIRST_STEPS
        self._guards = deque(other for other in self._guards if other is not guard)
        self._ended = guard
        guard.end(evicted)

    def _note_exit(self) -> None:
        if self._ended is not None and not self._guards:
            self._ended.note_exit()

    def _forget(self, key: int) -> None:
        """The script has dropped an optimizer. With its last one, a guard lets go of the model."""
        watched = self._watched.pop(key)
        watched.is_dropped = True
        # Ranks may collect it at different times, so theirs wait for the next optimizer.
        guard = watched.guard
        if guard and guard.is_abandoned and guard.is_alone and not is_capturing():
            self._end(guard)

    # What happens between steps.

    def _backward(self, original: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_loss = isinstance(tensors, Tensor) and tensors.numel() == 1
        if not is_loss or self._in_backward or is_capturing() or not self._is_followed_thread():
            return original(tensors, *args, **kwargs)
        if any(guard.replaying for guard in self._guards):
            return original(tensors, *args, **kwargs)
        outputs = (guard.calls.behind(tensors) for guard in reversed(self._guards))
        loss = losses.read(tensors, next(filter(None, outputs), None))
        reached = [watched for watched in list(self._watched.values()) if not watched.ignored]
        for watched in reached:
            watched.forget_cleared_losses()
        marks = list(map(_gradient_marks, reached)) if reached[1:] else []
        self._in_backward = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._in_backward = False
            pairs = zip(reached, marks, strict=False)
            changed = [watched for watched, mark in pairs if _gradient_marks(watched) != mark]
            for watched in changed or reached:
                watched.note_loss(loss, changed)

    def _scaler_step(
        self, original: Method, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        watched, step = self._watched.get(id(optimizer)), partial(original, scaler, optimizer)
        is_ours = watched and scaler.is_enabled() and self._is_followed_thread()
        if watched and is_ours and (guard := self._guard_of(watched, optimizer)):
            return guard.step_with(scaler, watched, partial(step, *args, **kwargs))
        return step(*args, **kwargs)

    def _save_to_file(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        """A whole model may be saved, with no call of its `state_dict`."""
        for guard in list(self._guards) if self._thread is threading.current_thread() else ():
            guard.give_up_trial()
        return original(*args, **kwargs)

    def _is_followed_thread(self) -> bool:
        """That is the first to train, while it lives."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.current_thread()
            return self._thread is threading.current_thread()


def is_called_by(*modules: str) -> bool:
    return any(upstream.module_of(frame).startswith(modules) for frame in upstream.callers())


def _makes_own_gradient(watched: Watched, arguments: list[Any]) -> bool:
    """A custom optimizer is given a closure or a loss, and no backward pass has come before."""
    could = any(callable(value) or getattr(value, "grad_fn", None) for value in arguments)
    if not could or watched.losses or watched.ignored or is_stock(watched.twin):
        return False
    return not is_called_by("autoguard.integrations.", "deepspeed.", *TRAINERS)


def _gradient_marks(watched: Watched) -> list[tuple[int, int]]:
    """They differ after a backward pass that has reached this optimizer's parameters."""
    return [(id(grad), upstream.version(grad)) for grad in grads_of(parameters_of(watched.twin))]


def _without_hooks(module: nn.Module) -> nn.Module:
    """`torch.jit.script` calls it for each module, and could not compile the guard's hooks."""
    if not isinstance(module, torch.jit.ScriptModule):
        upstream.drop_forward_hooks(module, Hook)
    return module


def _wrap(owner: Any, name: str, replacement: Method) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, torch.compiler.disable(wrapped))
