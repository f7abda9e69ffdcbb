"""Follows a loss back to the module calls that made it, so that they can be made again.

A call leaves only a number on its outputs' autograd nodes, and so keeps no activation alive.
"""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autoguard.act.comparison import copy_containers
from autoguard.diagnose.hooks import Hook
from autoguard.diagnose.ranges import tensors_in
from autoguard.engine.core import Engine

KEPT = 8  # calls: a model in its wrappers, a head, a criterion
# What loops do to a loss before backward: accumulation, a loss scale, a mean over devices.
RESCALING = ("MulBackward", "DivBackward", "MeanBackward", "ToCopyBackward", "CloneBackward")
_numbers = count()


class Call(NamedTuple):
    """Each argument that an earlier call gave is an `Output` here."""

    module: nn.Module
    args: list[Any]
    kwargs: dict[str, Any]
    autocast: list[tuple[str, torch.dtype]]


class Output(NamedTuple):
    """`key` says which of the call's. `loss` is its value, if it is a scalar."""

    call: Call | None
    key: Any
    loss: Tensor | None

    def again(self) -> Any:
        assert self.call is not None
        module, args, kwargs, autocast = self.call
        args = [_given(value) for value in args]
        kwargs = {name: _given(value) for name, value in kwargs.items()}
        with ExitStack() as stack:
            for device, dtype in autocast:
                stack.enter_context(torch.autocast(device, dtype))
            return _by_key(module(*args, **kwargs))[self.key]


class Calls:
    """`now` are the modules that were called since the last step, and `before` those in it."""

    def __init__(self, engine: Engine) -> None:
        self.now: set[nn.Module] = set()
        self.before: set[nn.Module] = set()
        self._engine = engine
        self._handles: dict[nn.Module, Any] = {}
        self._outputs: dict[int, dict[Any, Output]] = {}

    def watch(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            handle = self._handles.get(module)
            is_gone = handle is None or handle.id not in handle.hooks_dict_ref()
            if is_gone and not isinstance(module, torch.jit.ScriptModule):
                hook = Hook(self._note)
                self._handles[module] = hook.add(module.register_forward_hook, with_kwargs=True)

    def remove(self) -> None:
        self._outputs.clear()
        self.now, self.before = set(), set()
        while self._handles:
            self._handles.popitem()[1].remove()

    def behind(self, loss: Tensor) -> Output | None:
        """The scalar that a module returned, if this is a multiple of one."""
        node, index = loss.grad_fn, loss.output_nr
        while (
            (found := self._find(node, index)) is None
            and node
            and node.name().startswith(RESCALING)
        ):
            if len(inputs := [entry for entry in node.next_functions if entry[0]]) != 1:
                break
            node, index = inputs[0]
        return None if found is None or found.loss is None else found

    def forget(self) -> None:
        """At each step."""
        self._outputs.clear()
        self.before, self.now = self.now or self.before, set()
        self.watch(list(self._handles))  # `torch.jit.script` has had the hooks taken off

    def _find(self, node: Any, index: int) -> Output | None:
        number, key = (node.metadata if node else {}).get(
            ("autoguard", id(self), index), (None, None)
        )
        return self._outputs.get(number, {}).get(key)

    def _note(self, _: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        outputs = {k: v for k, v in _by_key(result).items() if isinstance(v, Tensor) and v.grad_fn}
        if self._engine.replaying or not outputs:
            return
        self.now.add(module)
        given = [self._source(value) for value in (*args, *kwargs.values())]
        call = None
        if not any(value is _UNKNOWN for value in given):
            modes = ["cpu", *{output.device.type for output in outputs.values()} - {"cpu"}]
            autocast = [
                (d, torch.get_autocast_dtype(d)) for d in modes if torch.is_autocast_enabled(d)
            ]
            named = dict(zip(kwargs, given[len(args) :], strict=True))
            call = Call(module, given[: len(args)], named, autocast)
        self._outputs[number := next(_numbers)] = {
            key: Output(call, key, output.detach().clone() if output.numel() == 1 else None)
            for key, output in outputs.items()
        }
        for key, output in outputs.items():
            node: Any = output.grad_fn
            node.metadata["autoguard", id(self), output.output_nr] = number, key
        if len(self._outputs) > KEPT:
            del self._outputs[next(iter(self._outputs))]

    def _source(self, value: Any) -> Any:
        """Whatever else depends on the weights was made in some way that cannot be repeated."""
        if isinstance(value, Tensor) and value.grad_fn:
            found = self._find(value.grad_fn, value.output_nr)
            return found if found and found.call else _UNKNOWN
        return _UNKNOWN if any(t.grad_fn for t in tensors_in(value)) else copy_containers(value)


_UNKNOWN = object()


def _given(value: Any) -> Any:
    return value.again() if isinstance(value, Output) else copy_containers(value)


def _by_key(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    return dict(enumerate(result)) if isinstance(result, tuple | list) else {None: result}
