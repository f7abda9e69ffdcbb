"""The guard's hooks on the user's modules. They leave no trace in a copy, a pickle or a graph."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from autoguard import upstream
from autoguard.measure.shards import is_capturing


class Hook:
    """Calls `method(name, module, ...)` for as long as the method's owner lives."""

    def __init__(self, method: Callable[..., Any] | None = None, name: str = "") -> None:
        """A model that an earlier release pickled holds hooks with no method."""
        self._method, self._name, self.ran = method and weakref.WeakMethod(method), name, False

    def add(self, register: Callable[..., RemovableHandle], **options: bool) -> RemovableHandle:
        """A model that is saved whole must load without autoguard, and an EMA must not report."""
        handle = register(self, **options)
        for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref):
            table = vars(reference())
            table["__reduce_ex__"] = partial(_without_ours, reference, handle.hooks_dict_ref)
        return handle

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or is_capturing():
            return None
        self.ran = True
        method: Any = self._method and self._method()
        return None if method is None else method(self._name, *arguments)


def _without_ours(table: Callable[[], Any], hooks: Callable[[], Any], _: int) -> tuple[Any, ...]:
    """`table` is that of the hooks, or one of their options, which has the same keys."""
    theirs = [key for key, hook in hooks().items() if not isinstance(hook, Hook)]
    return OrderedDict, ([item for item in table().items() if item[0] in theirs],)


def hookable(models: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for model in models:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                yield upstream.plain_name(name), module


def is_compiled_away(module: nn.Module) -> bool:
    """Compiled code checks the hooks of a module that had any, so one more would recompile it."""
    return any(isinstance(hook, Hook) and not hook.ran for hook in upstream.pre_hooks(module))
