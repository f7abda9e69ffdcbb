"""Takes over the methods of each optimizer's class. The optimizer itself is left as it is.

So whatever a script does to one, such as copying it or changing its class, works as it did.
"""

import threading
import weakref
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.state import Partitions
from autoguard.integrations.base import Method
from autoguard.launch.runs import AttachedEngine
from autoguard.launch.script import TRAINERS, Script, is_called_by

_ours: "weakref.WeakSet[Method]" = weakref.WeakSet()
_inside = threading.local()  # by name: whether such a method is running, which may call its base's


def watch(optimizer: Optimizer) -> None:
    """As it is made, and so before a scheduler or a wrapper has a reference to its `step`."""
    if not isinstance(optimizer, Partitions):
        script = _script()
        _take_over(type(optimizer), "step", script.step)
        _take_over(type(optimizer), "state_dict", script.save)
        _take_over(type(optimizer), "load_state_dict", script.load)
        script.watched(optimizer)


def note_scheduler(scheduler: Any) -> None:
    _script().watched(scheduler.optimizer).schedules.add(scheduler)


def watch_deepspeed(engine: Any) -> None:
    if engine.optimizer is not None and not is_called_by(*TRAINERS):
        AttachedEngine(engine)


@cache
def _script() -> Script:
    return Script()


def _take_over(kind: type, name: str, replacement: Method) -> None:
    """`replacement` gets the optimizer, the original bound to it, and the arguments."""
    if (original := getattr(kind, name)) in _ours:
        return

    @wraps(original)
    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        return _call(name, replacement, self, partial(original, self), args, kwargs)

    _ours.add(method)
    setattr(kind, name, method)


@partial(torch.compiler.disable, recursive=False)
def _call(
    name: str, replacement: Method, optimizer: Optimizer, original: Method, args: Any, kwargs: Any
) -> Any:
    """Under `torch.compile`, the original is compiled as it would have been, and the guard not."""
    if getattr(_inside, name, False):
        return original(*args, **kwargs)
    compiler = upstream.set_compiler(None)
    setattr(_inside, name, True)
    try:
        compiled = partial(_with_compiler, compiler, original) if compiler else original
        return replacement(optimizer, compiled, *args, **kwargs)
    finally:
        setattr(_inside, name, False)
        upstream.set_compiler(compiler)


def _with_compiler(compiler: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = upstream.set_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        upstream.set_compiler(before)
