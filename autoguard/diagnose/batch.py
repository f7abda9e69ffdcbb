"""The step's batch: which input and rows are bad, and a copy of it that is safe to open."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from autoguard import upstream
from autoguard.diagnose.hooks import Hook, is_compiled_away
from autoguard.diagnose.ranges import fields_of, tensors_in
from autoguard.measure import gradients

NAMED_ROWS = 16  # enough to find the samples, and short enough for one line of a log
MAX_CALLS = 64  # of one step; forward passes may go on without any step


class ModelInputs:
    """What the model was called with in this step. In a plain loop, nothing else shows the batch.

    Attributes:
        arguments: For each call, `{"args": ..., "kwargs": ...}`.
    """

    def __init__(self, models: list[nn.Module], max_bytes: float) -> None:
        self.arguments: list[dict[str, Any]] = []
        self._modules: list[nn.Module] = []
        self._models = models
        self._max_bytes = max_bytes
        self._handles: list[RemovableHandle] = []

    def watch(self) -> None:
        """One hook on each model, which launches nothing. Bad samples come back every epoch."""
        for model in () if self._handles else self._models:
            compiled = upstream.is_compiled(model) or is_compiled_away(model)
            if not (compiled or isinstance(model, torch.jit.ScriptModule)):
                hook = Hook(self._note_training)
                hook.ran = True  # a step that never calls the model itself must not hide it
                self._handles.append(hook.add(model.register_forward_pre_hook, with_kwargs=True))

    def unwatch(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def note(self, _: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self.arguments and args and self.arguments[-1]["args"] is args:
            return  # both this class and the probe saw the call
        self.arguments.append({"args": args, "kwargs": kwargs})
        self._modules.append(module)
        while len(self.arguments) > 1 and (
            len(self.arguments) > MAX_CALLS or bytes_in(self.arguments) > self._max_bytes
        ):
            del self.arguments[0], self._modules[0]

    def clear(self) -> None:
        self.arguments.clear()
        self._modules.clear()

    def named_inputs(self) -> Iterator[tuple[str, Tensor]]:
        """By the names that `forward` gives them. What a trained module made is no input."""
        for module, call in zip(self._modules, self.arguments, strict=True):
            names = _positional_names(module)
            names += [f"args[{index}]" for index in range(len(names), len(call["args"]))]
            for name, value in (*zip(names, call["args"], strict=False), *call["kwargs"].items()):
                yield from (pair for pair in named_tensors(value, name) if pair[1].grad_fn is None)

    def _note_training(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self.note(name, module, args, kwargs)


def named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with the expression that reaches it, such as `batch['x'][0]`."""
    value = fields_of(value)
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}[{key!r}]")


def bad_rows(name: str, tensor: Tensor, minus_infinity: bool = False) -> dict[str, Any]:
    """Evidence of NaN or infinity, by index along the first dimension; empty if there is none.

    Minus infinity is most often a mask, so it counts only on request.
    """
    if not tensor.is_floating_point():
        return {}
    with suppress(RuntimeError):  # nested, on the meta device, or of a type with no such test
        values = torch.atleast_1d(gradients.values_of(tensor))
        bad = ~values.isfinite() if minus_infinity else values.isnan() | values.isposinf()
        if bad.any():
            rows = bad.reshape(len(bad), -1).any(1).nonzero().flatten().tolist()
            where = {"rows": rows[:NAMED_ROWS], "row_count": len(rows)}
            return {"input": name, **({} if tensor.is_sparse or not tensor.ndim else where)}
    return {}


def copy_offender(batches: list[Any], max_bytes: float) -> Any:
    """The micro-batch that holds NaN, or else all of the step's. None if that is too large."""
    spoilt = [b for b in batches if any(bad_rows(*pair) for pair in named_tensors(b, ""))]
    batches = spoilt[:1] or batches
    if not 0 < bytes_in(batches) <= max_bytes:
        return None
    return _to_host(batches[0] if len(batches) == 1 else batches)


def bytes_in(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(value))


def _positional_names(module: nn.Module) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _to_host(value: Any) -> Any:
    """Tensors and plain values only, so that the file opens under `weights_only=True`."""
    value = fields_of(value)
    if isinstance(value, Tensor):
        return gradients.local(value).to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {str(key): _to_host(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_host(item) for item in value]
    return value if type(value) in (int, float, bool, str, type(None)) else repr(value)
