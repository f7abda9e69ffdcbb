"""Module hooks that leave no trace in a copy of the model, or in compiled code."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from autoguard import upstream
from autoguard.act.state import plain_name


class Hook:
    """Calls `method(name, module, ...)` for as long as the method's owner lives."""

    def __init__(self, method: Callable[..., Any] | None = None, name: str = "") -> None:
        self._method = method and weakref.WeakMethod(method)
        self._name = name
        self.ran = False

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or self._method is None:
            return None
        self.ran = True
        method = self._method()
        return None if method is None else method(self._name, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model, such as an EMA, must not report to this guard.
        return Hook, ()


def hookable(models: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for model in models:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                yield plain_name(name), module


def is_compiled_away(module: nn.Module) -> bool:
    """Compiled code checks the hooks of a module that had any, so one more would recompile it."""
    return any(isinstance(hook, Hook) and not hook.ran for hook in upstream.pre_hooks(module))


def fields_of(value: Any) -> Any:
    """A dataclass as a dict of its fields; anything else as it is."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type | Mapping):
        return value
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def tensors_in(value: Any) -> Iterator[Tensor]:
    value = fields_of(value)
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
