"""Evaluates the current batch again, on the live weights or a snapshot's, and leaves no trace."""

import copy
import inspect
import math
import random
import sys
import warnings
from collections import UserDict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from autoguard import upstream
from autoguard.act import interrupts
from autoguard.act.state import TrainingState
from autoguard.measure import shards
from autoguard.measure.ranks import Ranks
from autoguard.record.text import describe_error

# Two evaluations on the same weights may differ by this share. Kernels that add in any order stay
# far below it; a closure that draws a new batch does not.
REPEATS_WITHIN = 0.01
MOST_FAILURES = 3  # comparisons in a row; one can be a passing shortage of memory
# Elements. BatchNorm's kernel writes to its buffers unannounced, so small ones are copied at once.
SMALL_BUFFER = 2**16
DEPTH = 3  # levels below a module at which changes are still undone, as in `self.meters["a"].sum`
LONGEST_SEARCHED = 256  # items; a longer container holds data, whose items nobody changes

WRITING_OPERATORS = frozenset(
    f"__{name}__"
    for name in ("setitem", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod", "ior")
)
COLLECTIVES = ("all_", "broadcast", "reduce")  # how their names begin
MODULE_TABLES = frozenset(vars(nn.Module()))  # parameters, buffers, children and hooks

Weights = Callable[[], AbstractContextManager[Any]]  # inside it, the model has certain weights


@dataclass(slots=True)
class Recompute:
    """One micro-batch's loss, on demand.

    Attributes:
        loss: Evaluates it. A backward pass that it asks for is left out.
        touches: What it may change, beside the modules that it calls: the batch, a trainer.
        has_backward: It is a closure, which makes its own backward pass.
        rewind: Sets torch's random streams to where its real pass began, if that is known.
    """

    loss: Callable[[], Any]
    touches: Sequence[Any] = ()
    has_backward: bool = False
    rewind: Callable[[], Any] = tuple

    def evaluate(self) -> Tensor:
        self.rewind()
        if (loss := self.loss()) is None:
            raise TypeError("no loss was returned")
        return loss if isinstance(loss, Tensor) else torch.tensor(loss, dtype=torch.float64)


class Comparison:
    """Every method is collective, and answers alike on all ranks.

    Attributes:
        possible: Nothing in the set-up rules it out.
        running: User code is being run again, and what it tells the guard is to be ignored.
        watchers: The guard's own objects whose hooks would take a comparison for a step.
    """

    def __init__(self, state: TrainingState, ranks: Ranks, warn: Callable[[str], None]) -> None:
        self.running = False
        self.watchers: list[Any] = []
        self._state, self._ranks, self._warn = state, ranks, warn
        self._with_grad: bool | None = None  # whether the step differentiates; None until known
        self._failures = 0
        self._problem = ""
        self._raised: type[Exception] | None = None
        self._sharded = shards.is_sharded(state.weights)
        # FSDP1 rebuilds its gradients' views in each forward pass, and would lose them.
        self.possible = not any(map(upstream.is_flat_shard, state.weights))

    @property
    def available(self) -> bool:
        return self.possible and self._failures < MOST_FAILURES

    def losses(
        self,
        batch: Sequence[Recompute],
        sides: Mapping[Any, Weights],
        counts_as_nan: tuple[type[Exception], ...] = (),
    ) -> dict[Any, float] | None:
        """The batch's mean loss over ranks inside each side's context. None if any failed."""
        found: dict[Any, float] = {}
        for key, weights in sides.items():
            evaluate = partial(self._evaluate, batch, weights, counts_as_nan)
            known = self._with_grad
            loss = self._first_time(evaluate) if known is None else evaluate(known)
            if loss is None:
                self._failures += 1
                if self._problem:
                    self._warn(f"{self._problem}; only the loss is left to go by")
                return None
            found[key] = loss
        self._failures = 0
        return found

    def only_live_weights_raise(
        self, batch: Recompute, older: Weights, kind: type[Exception]
    ) -> bool:
        """An error that does not come again, or that comes on any weights, is no damage."""
        with_grad = self._with_grad is not False
        if self._evaluate([batch], ExitStack, (), with_grad) is not None:
            return False
        if self._raised is not kind:
            return False
        loss = self._evaluate([batch], older, (), with_grad)
        return loss is not None and math.isfinite(loss)

    def replay(self, batch: Sequence[Recompute]) -> Tensor:
        """Forward and backward once more, for the diagnosis of a run that is about to stop."""
        loss, self.running = torch.tensor(math.nan), True
        put_back = mark_streams(self._state)
        try:
            for part in batch:
                with torch.enable_grad():
                    loss = part.evaluate()
                    if loss.requires_grad and not part.has_backward:
                        loss.backward()
                if self._ranks.size == 1 and not loss.isfinite().all():
                    break
        except Exception:
            if self._ranks.size > 1:  # the others are waiting in that pass
                raise
        finally:
            self.running = False
            put_back()
        return loss

    def _first_time(self, evaluate: Callable[[bool], float | None]) -> float | None:
        """Finds out whether the step needs autograd, and whether it can be repeated at all."""
        # FSDP would wait for the backward pass that belongs to a recorded forward pass.
        for with_grad in (False,) if self._sharded else (False, True):
            if (loss := evaluate(with_grad)) is not None:
                break
        if loss is None or (again := evaluate(with_grad)) is None:
            return None
        if math.isfinite(loss + again) and not math.isclose(loss, again, rel_tol=REPEATS_WITHIN):
            self.possible, self._problem = False, "the same weights gave two different losses"
            return None
        self._with_grad = with_grad
        return loss

    def _evaluate(
        self,
        batch: Sequence[Recompute],
        weights: Weights,
        counts_as_nan: tuple[type[Exception], ...],
        with_grad: bool,
    ) -> float | None:
        lockstep, loss = _Lockstep(self._ranks), None
        with ExitStack() as stack:
            try:
                stack.enter_context(weights())
            except (MemoryError, KeyError):
                self._problem = "there was no room to set the live weights aside"
                return None
            try:
                self.running = True
                with _without_trace(self._state, batch, self.watchers, lockstep, with_grad):
                    loss = fmean(float(shards.local(part.evaluate())) for part in batch)
            except counts_as_nan:
                loss = math.nan
            except _AnotherRankFailed:
                pass
            except Exception as error:
                self._problem, self._raised = f"it raised {describe_error(error)}", type(error)
            except BaseException as interrupt:
                interrupts.postpone(interrupt)
            finally:
                self.running = False
            return lockstep.finish(loss)


def mark_streams(state: TrainingState) -> Callable[[], Any]:
    """Returns the call that sets torch's random streams back to where they are now."""
    calls = [partial(torch.set_rng_state, torch.get_rng_state())]
    devices = {weight.device for weight in state.weights}
    # Under FSDP's offload, or DataParallel, a forward pass runs where no weight lies.
    if torch.cuda.is_initialized():
        devices |= {torch.device("cuda", index) for index in range(torch.cuda.device_count())}
    for device in devices:
        backend: Any = getattr(torch, device.type, None)
        if hasattr(backend, "get_rng_state"):
            calls.append(partial(backend.set_rng_state, backend.get_rng_state(device), device))
    return lambda: [call() for call in calls]


def copy_containers(batch: Any) -> Any:
    """The same tensors in new lists and dicts, since many a step pops the labels off its batch."""
    if type(batch) in (list, tuple) and len(batch) <= LONGEST_SEARCHED:
        return type(batch)(map(copy_containers, batch))
    if type(batch) is dict:
        return {key: copy_containers(value) for key, value in batch.items()}
    return copy.copy(batch) if isinstance(batch, dict | UserDict) else batch


class _AnotherRankFailed(BaseException):
    """No `Exception`, which the user's code might catch."""


class _Lockstep:
    """Ranks report to each other before each collective, so none waits for one that has failed."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._reporting = False

    @property
    def needed(self) -> bool:
        return self._ranks.size > 1 and not self._reporting

    def check_in(self) -> None:
        if self._report(0.0, 0.0, 0.0)[0]:
            raise _AnotherRankFailed

    def finish(self, loss: float | None) -> float | None:
        done = 0.0
        while done < self._ranks.size:
            failed, done, total = self._report(float(loss is None), 1.0, loss or 0.0)
        return None if failed else total / self._ranks.size

    def _report(self, failed: float, done: float, loss: float) -> list[float]:
        self._reporting = True
        try:
            values = torch.tensor([failed, done, loss], dtype=torch.float64, device="cpu")
            return self._ranks.sum(values).tolist()
        finally:
            self._reporting = False


@contextmanager
def _without_trace(
    state: TrainingState,
    batch: Sequence[Recompute],
    watchers: Sequence[Any],
    lockstep: _Lockstep,
    with_grad: bool,
) -> Iterator[None]:
    with ExitStack() as undo:
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # the real pass has given them already
        undo.enter_context(upstream.uncompiled())
        undo.enter_context(torch.set_grad_enabled(with_grad))
        # Autocast keeps its casts of the weights, and those made here have no gradient.
        torch.clear_autocast_cache()
        undo.callback(torch.clear_autocast_cache)
        undo.enter_context(state.buffers.same_tensors())
        undo.callback(mark_streams(state))
        undo.callback(random.setstate, random.getstate())
        if (numpy := sys.modules.get("numpy.random")) is not None:
            undo.callback(numpy.set_state, numpy.get_state())
        changes = _Changes(undo, lockstep)
        for model in state.models:
            changes.keep(model)
        for watcher in watchers:
            changes.keep(watcher, 0, always_open=True)
        for part in batch:
            changes.keep_what_it_names(part.loss)
            for value in part.touches:
                changes.keep(value, always_open=True)
        undo.enter_context(register_module_forward_pre_hook(changes.before_module))
        try:
            with changes:
                yield
        except BaseException:
            _reset_fsdp(state.models)
            raise
        finally:
            shards.reshard(state.models)


class _Changes(TorchFunctionMode):
    """Adds to `undo` whatever takes back the changes that a training step makes.

    As a mode it sees each torch call, so a weight or a gradient is copied only if it is touched.
    """

    def __init__(self, undo: ExitStack, lockstep: _Lockstep) -> None:
        super().__init__()
        self._undo, self._lockstep = undo, lockstep
        self._seen: dict[int, Any] = {}  # holds the objects, so that no id is used twice
        self._storages: set[int] = set()
        self._gradients: dict[int, Tensor | None] = {}
        self._after_backward = False

    def keep_what_it_names(self, function: Any, depth: int = DEPTH) -> None:
        """A closure's metrics and generators. Its other variables are the caller's business."""
        named = [*getattr(function, "args", ()), getattr(function, "__self__", None)]
        with suppress(TypeError, ValueError):
            found = inspect.getclosurevars(getattr(function, "func", function))
            named += [*found.nonlocals.values(), *found.globals.values()]
        for value in named:
            if isinstance(value, nn.Module) or _stream_of(value):
                self.keep(value)
            elif depth and inspect.isfunction(value) and _is_users_module(value.__module__):
                self.keep_what_it_names(value, depth - 1)

    def keep(self, value: Any, depth: int = DEPTH, always_open: bool = False) -> None:
        if isinstance(value, int | float | str | None) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        inside: Any = ()
        if isinstance(value, Tensor):
            self._storages.add(_storage_of(value))
        elif isinstance(value, nn.Module):
            self._keep_module(value)
        elif isinstance(value, dict | list | set | deque):
            self._keep_contents(value)
            inside = value.values() if isinstance(value, dict) else value
        elif isinstance(value, tuple):
            inside = value
        elif stream := _stream_of(value):
            self._undo.callback(*stream)
        elif (always_open or _is_users(type(value))) and hasattr(value, "__dict__"):
            self._keep_contents(vars(value))
            inside = vars(value).values()
        if depth and (always_open or len(inside) <= LONGEST_SEARCHED):
            for item in list(inside):
                self.keep(item, depth - 1)

    def before_module(self, module: Any, _: Any) -> None:
        """Also meets the modules that the guard was not given: a wrapper, a teacher, a metric."""
        self.keep(module)
        if isinstance(module, nn.parallel.DistributedDataParallel):
            upstream.keep_from_communicating(module)
        elif self._lockstep.needed and _communicates(module):
            self._lockstep.check_in()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func is Tensor.backward or func is torch.autograd.backward:
            self._after_backward = True
            return None
        attribute = getattr(func, "__self__", None)
        if attribute is Tensor.grad:
            self._set_gradient_aside(args[0])
        elif (attribute is Tensor.data and name == "__set__") or _writes(name):
            self._before_write(args[0] if args else kwargs.get("tensor"))
        elif self._lockstep.needed and _is_collective(func, name):
            self._lockstep.check_in()
        self._before_write(kwargs.get("out"))
        self.keep(kwargs.get("generator"))
        return func(*args, **kwargs)

    def _keep_module(self, module: nn.Module) -> None:
        attributes, buffers = vars(module), upstream.own_buffers(module)
        self._keep_contents(attributes)
        if isinstance(buffers, dict):  # a scripted module's is not
            self._keep_contents(buffers)
        for value in [value for name, value in attributes.items() if name not in MODULE_TABLES]:
            self.keep(value)
        for value in (*module.parameters(recurse=False), *module.children()):
            self.keep(value)
        for hook in upstream.pre_hooks(module):  # the guard's own note whether they have ever run
            self.keep(hook, 0, always_open=True)
        for buffer in module.buffers(recurse=False):
            self.keep(buffer)
            if _storage_of(buffer) and buffer.numel() <= SMALL_BUFFER:
                self._before_write(buffer)

    def _keep_contents(self, container: Any) -> None:
        before = dict(container) if isinstance(container, dict) else list(container)
        self._undo.callback(_put_back, container, before)

    def _before_write(self, target: Any) -> None:
        if isinstance(target, list | tuple):
            for tensor in target:
                self._before_write(tensor)
        elif isinstance(target, Tensor) and 0 != _storage_of(target) in self._storages:
            writable = not target.is_inference() and 0 not in target.stride()
            if writable:
                self._undo.callback(_rewrite, target, target.data, target.data.clone())

    def _set_gradient_aside(self, tensor: Tensor) -> None:
        if not tensor.is_leaf:
            return
        if id(tensor) not in self._gradients:
            self._gradients[id(tensor)] = tensor.grad
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        real = self._gradients[id(tensor)]
        if self._after_backward and real is not None and tensor.grad is None:
            tensor.grad = torch.zeros_like(real)  # for a closure that goes on to clip or to log


def _storage_of(tensor: Tensor) -> int:
    """An address, or 0 for a tensor that has no plain memory of its own."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    with suppress(RuntimeError):  # under vmap, say
        return tensor.untyped_storage().data_ptr() if plain and not tensor.is_nested else 0
    return 0


def _writes(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return in_place or name in WRITING_OPERATORS


def _rewrite(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    memory.copy_(values)
    if tensor.data_ptr() != memory.data_ptr() or tensor.shape != memory.shape:
        tensor.data = memory


def _put_back(container: Any, before: Any) -> None:
    """One that has not changed is left alone, as compiled code and other threads may watch it."""
    is_dict = isinstance(container, dict)
    now, then = (container.values(), before.values()) if is_dict else (container, before)
    if list(map(id, now)) != list(map(id, then)) or (is_dict and list(container) != list(before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(before)


def _stream_of(value: Any) -> tuple[Any, ...] | None:
    """For a random generator, the call that sets it back to where it is now."""
    numpy = partial(shards.loaded_class, "numpy.random")
    if isinstance(value, (torch.Generator, numpy("RandomState"))):
        return value.set_state, value.get_state()
    if isinstance(value, numpy("Generator")):
        return setattr, value.bit_generator, "state", value.bit_generator.state
    return (value.setstate, value.getstate()) if type(value) is random.Random else None


def _is_users(kind: type) -> bool:
    """A library's objects stay closed: they may belong to a thread, a file or a trainer."""
    if kind in (SimpleNamespace, UserDict):
        return True
    closed = issubclass(kind, type | torch.utils.data.Dataset)
    return _is_users_module(kind.__module__) and not closed


@cache
def _is_users_module(name: str | None) -> bool:
    package = (name or "").partition(".")[0]
    file = getattr(sys.modules.get(name or ""), "__file__", None) or ""
    return not (package in sys.stdlib_module_names or package == "autoguard" or "-packages" in file)


def _communicates(module: nn.Module) -> bool:
    sharded = any(map(shards.is_dtensor, module.parameters(recurse=False)))
    return sharded or isinstance(module, (nn.SyncBatchNorm, shards.fsdp2_class()))


def _is_collective(func: Any, name: str) -> bool:
    return name.startswith(COLLECTIVES) and "c10d" in (getattr(func, "__module__", None) or "")


def _reset_fsdp(models: list[nn.Module]) -> None:
    """After a forward pass that was cut short, FSDP2 would take the next for a part of it."""
    for unit in (module for model in models for module in model.modules()):
        if isinstance(unit, shards.fsdp2_class()) and hasattr(unit, "reset_iter_state"):
            with suppress(RuntimeError):  # only a root takes the call
                unit.reset_iter_state()
