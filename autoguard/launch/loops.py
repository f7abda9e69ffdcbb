"""Finds the parts of a loop that no trainer drives: its optimizers, its losses and its scaler."""

import gc
import threading
import weakref
from collections import deque
from contextlib import ExitStack
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.comparison import Recompute
from autoguard.act.state import Partitions
from autoguard.diagnose.hooks import Hook
from autoguard.engine.optimizer_groups import FIRST_STEPS
from autoguard.integrations.base import Method, patch
from autoguard.integrations.closures import Closures
from autoguard.integrations.optimizer import STATE_KEY, split_state
from autoguard.launch import models
from autoguard.launch.attached import mark_guarded
from autoguard.launch.patches import say_unguarded
from autoguard.launch.runs import AttachedEngine, Run
from autoguard.measure.gradients import parameters_of

TRAINERS = ("lightning.pytorch.", "pytorch_lightning.", "transformers.trainer")
MOST_LOSSES = 4096  # of one step
SHORT_RUNS = 3  # then optimizers come and go in an inner loop, and each must first prove to last


def watch(optimizer: Optimizer) -> None:
    """As it is made, and so before a scheduler or a wrapper has a reference to its `step`."""
    if "_autoguard" not in vars(optimizer) and not isinstance(optimizer, Partitions):
        vars(optimizer)["_autoguard"] = Watched(optimizer, _script())


def watch_deepspeed(engine: Any) -> None:
    if engine.optimizer is not None and not _is_called_by(*TRAINERS):
        AttachedEngine(engine)


class Watched:
    """One optimizer of the script.

    Attributes:
        born_in: The run that was going on when it was made.
        ignored: Something else guards it, or nothing can.
        saved: The guard's state from a checkpoint that it has loaded, until it is guarded.
    """

    def __init__(self, optimizer: Optimizer, script: "Script") -> None:
        self.optimizer, self._script, self.born_in = optimizer, script, script.run
        self.ignored, self.steps = False, 0
        self.saved: dict[str, Any] | None = None
        self._closures = Closures(optimizer)
        methods: dict[str, Method] = {
            "step": self._step,
            "state_dict": self._save,
            "load_state_dict": self._load,
        }
        for name, method in methods.items():
            patch(ExitStack(), optimizer, name, method)

    @torch.compiler.disable
    def _step(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        script = self._script
        if not script.claim():
            say_unguarded(
                "a second thread's optimizer", RuntimeError("only one thread is followed")
            )
            return original(*args, **kwargs)
        if script.stepping:  # it is a part of the one that is
            return original(*args, **kwargs)
        run, script.stepping = script.run_of(self), True
        try:
            step = partial(run.step, self.optimizer, self._closures, original) if run else original
            return step(*args, **kwargs)
        finally:
            script.stepping, self.steps = False, self.steps + 1
            script.take_losses()

    def _save(self, original: Method, *args: Any, **kwargs: Any) -> dict[str, Any]:
        save = partial(original, *args, **kwargs)
        if (run := self._script.run) and run.guards(self.optimizer):
            return run.save(save)
        return save() | {STATE_KEY: self.saved} if self.saved else save()

    def _load(self, original: Method, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        own, self.saved = split_state(state_dict)
        if (run := self._script.run) and run.guards(self.optimizer):
            run.load(self.saved)
        return original(own, *args, **kwargs)


class Script:
    """A process has one run at a time. A new optimizer, or a late one's model, begins the next."""

    def __init__(self) -> None:
        self.run: Run | None = None
        self.stepping = self._in_backward = False
        self._losses: deque[Tensor] = deque(maxlen=MOST_LOSSES)
        self._again: Recompute | None = None
        self._scaled: tuple[Any, Tensor] | None = None  # the scaler's last result, and its input
        self._short_runs = 0
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        nn.Module.__prepare_scriptable__ = _without_hooks  # type: ignore[attr-defined]
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.amp.GradScaler, "scale", self._scale)
        _wrap(torch.amp.GradScaler, "step", self._scaler_step)

    def claim(self) -> bool:
        """Whether this is the thread that is followed: the first to train, while it lives."""
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = threading.current_thread()
            return self._thread is threading.current_thread()

    def run_of(self, watched: Watched) -> Run | None:
        if self.run and self.run.guards(watched.optimizer):
            return self.run
        if watched.ignored or (self._short_runs >= SHORT_RUNS and watched.steps < FIRST_STEPS):
            return None
        watched.ignored = True
        if _is_called_by("autoguard.integrations.optimizer"):
            mark_guarded()
        elif not _is_called_by("deepspeed.", *TRAINERS):
            try:
                return self._join(watched)
            except Exception as error:
                say_unguarded(type(watched.optimizer).__name__, error)
        return None

    def take_losses(self) -> tuple[list[Tensor], Recompute | None]:
        """Those since the last step, and a way to compute the last of them again."""
        taken, self._again = (list(self._losses), self._again), None
        self._losses.clear()
        return taken

    def _join(self, watched: Watched) -> Run | None:
        found, run = models.find(parameters_of(watched.optimizer)), self.run
        if run and not found.roots:  # a lone temperature, or an attack on the inputs
            return None
        is_new, bypassed = run is watched.born_in, set()
        if run and is_new:  # one rank may go on alone, with the module inside the wrapper
            called = run.calls.now if self._losses else run.calls.before
            bypassed = {*models.wrappers_in(run.roots)} - {*models.wrappers_in(called)}
        elif run and run.steps > FIRST_STEPS and not watched.steps:
            is_new = {*found.roots}.isdisjoint(run.roots)
        group = found.process_group(bypassed)
        if run is None or is_new or run.is_over:
            if run is not None:
                run.end()
                self._short_runs += run.steps < FIRST_STEPS
                gc.collect()  # the last fold's model, which only the guard's patches still hold
            run = self.run = Run(self.take_losses, group)
            run.load(watched.saved)
        run.join(watched.optimizer, found)
        watched.saved = watched.born_in = None
        watched.ignored = False
        return run

    def _backward(self, original: Method, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.claim():
            return original(tensors, *args, **kwargs)
        run, nested = self.run, self._in_backward
        is_loss = isinstance(tensors, Tensor) and tensors.numel() == 1
        if is_loss and not nested and not (run and run.replaying):
            loss, self._again = run.calls.behind(tensors) if run else (None, None)
            if loss is None and self._scaled and self._scaled[0]() is tensors:
                loss = self._scaled[1]
            self._losses.append(tensors.detach().clone() if loss is None else loss)
        self._in_backward = True
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._in_backward = nested

    def _scale(self, original: Method, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if (
            isinstance(outputs, Tensor)
            and outputs.numel() == 1
            and scaler.is_enabled()
            and self.claim()
        ):
            self._scaled = weakref.ref(scaled), outputs.detach().clone()
        return scaled

    def _scaler_step(
        self, original: Method, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        watched, step = vars(optimizer).get("_autoguard"), partial(original, scaler)
        if watched and scaler.is_enabled() and self.claim() and (run := self.run_of(watched)):
            step = partial(run.step_with, scaler, step)
        return step(optimizer, *args, **kwargs)


_script = cache(Script)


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


def _is_called_by(*modules: str) -> bool:
    return any(upstream.module_of(frame).startswith(modules) for frame in upstream.callers())
