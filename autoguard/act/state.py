"""Everything that a rollback restores, as named parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.act.buffers import Buffers
from autoguard.act.optimizers import OptimizerState, members_of
from autoguard.act.tree import size_of
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of

LARGEST_TEACHER = 2  # times the size of the trained weights


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Partitions(Optimizer):
    """Stands for an optimizer that holds master weights, each rank a share, and feeds the model.

    Attributes:
        inner: The optimizer that really steps.
        originals: The model's parameter for each share. A share has its `whole_shape`.
    """

    inner: Any
    originals: dict[Tensor, Tensor]

    def spread(self) -> None:
        """Collective. Makes the model's weights from the shares."""
        raise NotImplementedError


@dataclass(frozen=True)
class Part:
    """A piece of the state.

    Attributes:
        get: Returns the live tree.
        put: Installs a restored tree; None where restoring in place is enough.
        in_place: Whether the live tensors may be written to directly.
        late: The user's loop updates it after `step`, so it is copied at the next step.
        at_rest: Only an update writes to it, so it can be copied until the next one.
    """

    get: Callable[[], Any]
    put: Callable[[Any], Any] | None = None
    in_place: bool = True
    late: bool = False
    at_rest: bool = False


class TrainingState:
    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self.buffers = Buffers()
        self.parts = {"buffers": Part(self.buffers.saved, self.buffers.replace)}
        self.weights: list[Tensor] = []
        self.extras: dict[str, Stateful] = {}
        # By id: frozen weights as they were at the start, in case they turn out to move.
        self.first_values: dict[int, Tensor] = {}
        self._fsdp_units: list[nn.Module] = []
        self._custom: list[OptimizerState] = []
        self._order: dict[int, int] = {}  # each parameter's place in the models, by its id
        # For each optimizer: its parameter count, and those of them that have never trained.
        self._scanned: dict[int, tuple[int, list[Tensor]]] = {}

    def add(self, optimizer: Optimizer, model: nn.Module | None) -> None:
        index = len(self.optimizers)
        self.optimizers.append(optimizer)
        own = OptimizerState(optimizer)
        self.parts[f"optimizer {index}"] = Part(own.get, own.put, at_rest=True)
        self._custom += [own] if own.is_custom else []
        if model is not None and all(model is not known for known in self.models):
            self.models.append(model)
            self.buffers.scan(model)
            self.buffers.save()

    def register(self, name: str, extra: Stateful) -> None:
        if not all(callable(getattr(extra, m, None)) for m in ("state_dict", "load_state_dict")):
            raise TypeError(
                f"cannot register {name!r}: a {type(extra).__name__} needs state_dict() and "
                "load_state_dict() to roll back"
            )
        if self.extras.setdefault(name, extra) is not extra:
            raise ValueError(f"another object is already registered as {name!r}: use a new name")
        self.parts[f"extra {name}"] = Part(
            extra.state_dict, extra.load_state_dict, in_place=False, late=True
        )

    @property
    def has_custom_optimizer(self) -> bool:
        return bool(self._custom)

    def note_user_settings(self) -> None:
        """Call it before each update."""
        for optimizer in self._custom:
            optimizer.note_user_settings()

    def note_own_settings(self) -> None:
        """Call it after each update."""
        for optimizer in self._custom:
            optimizer.note_own_settings()

    def has_grown(self, index: int, params: list[Tensor]) -> bool:
        """Whether parameters were added or unfrozen since the last scan."""
        count, frozen = self._scanned.get(index, (-1, []))
        thawed = bool(frozen) and any(p.requires_grad or p.grad is not None for p in frozen)
        return thawed or len(params) != count

    def scan(self) -> None:
        """Covers the parameters that train by now."""
        owned = self.optimized()
        # FSDP swaps a module's parameters for gathered ones; only the optimizer's are the shards.
        models = [] if shards.is_sharded(owned) else self.models
        others = [param for model in models for param in model.parameters()]
        for params, late in ((owned, False), (others, True)):
            self._cover([p for p in params if p.requires_grad or p.grad is not None], late)
        known = {id(weight) for weight in self.weights}
        for index, params in enumerate(map(parameters_of, self.optimizers)):
            self._scanned[index] = len(params), [p for p in params if id(p) not in known]
        for model in self.models:
            self.buffers.scan(model)
        self._fsdp_units = shards.flat_units(owned)
        self.note_user_settings()
        self.note_own_settings()

    def follow(self, frozen: list[Tensor]) -> None:
        """Covers frozen parameters that have been seen to change. No others are ever copied."""
        self._cover(frozen, late=True, label=" frozen")

    def note_first_values(self) -> None:
        """A teacher is as large as its student. A frozen backbone is too large to copy on spec."""
        known = {id(weight) for weight in self.weights}
        frozen = [p for p in self.parameters() if id(p) not in known and shards.is_plain(p)]
        small = sum(map(size_of, frozen)) <= LARGEST_TEACHER * sum(map(size_of, self.weights))
        if small and not self.partitions:
            self.first_values = {id(p): shards.plain(p).to("cpu", copy=True) for p in frozen}

    def parameters(self) -> list[Tensor]:
        """All of them, each once, in an order that a resumed run has too."""
        found: list[Tensor] = [param for model in self.models for param in model.parameters()]
        return list({id(param): param for param in found + self.optimized()}.values())

    def in_models_order(self, params: list[Tensor]) -> list[Tensor]:
        if not all(map(self._order.__contains__, map(id, params))):
            self._order = {id(param): place for place, param in enumerate(self.parameters())}
        return sorted(params, key=lambda param: self._order[id(param)])

    def optimized(self) -> list[Tensor]:
        """The optimizers' parameters, whether they train or not."""
        return [param for optimizer in self.optimizers for param in parameters_of(optimizer)]

    def _cover(self, params: list[Tensor], late: bool, label: str = "") -> None:
        known = {id(weight) for weight in self.weights}
        if new := {id(p): p for p in params if id(p) not in known and not nn.parameter.is_lazy(p)}:
            name = f"weights {len(self.weights)}{label}"
            self.parts[name] = Part(partial(list, list(new.values())), late=late)
            self.weights += new.values()

    def model_parts(self) -> dict[str, Part]:
        """What a forward pass reads: the weights, and the model's own buffers."""
        weights = {name: part for name, part in self.parts.items() if name.startswith("weights")}
        return {**weights, "buffers": Part(self.buffers.live)}

    def trained_parts(self) -> dict[str, Part]:
        """Buffers and frozen weights may hold a schedule, data or a teacher."""
        parts = self.model_parts().items()
        return {name: part for name, part in parts if not name.endswith(("frozen", "buffers"))}

    def drop_derived_weights(self) -> None:
        """Gathered and autocast copies would be used even after the weights have been replaced."""
        shards.reshard([*self.models, *self._fsdp_units])
        torch.clear_autocast_cache()

    @property
    def partitions(self) -> list[Partitions]:
        return [optimizer for optimizer in self.optimizers if isinstance(optimizer, Partitions)]

    def spread_weights(self) -> None:
        """Collective. Call it after a write to the trained weights."""
        for optimizer in self.partitions:
            optimizer.spread()

    def names(self) -> dict[int, str]:
        """A name for every parameter, by its id."""
        names = {
            id(param): f"parameter {place} of optimizer {index}"
            for index, optimizer in enumerate(self.optimizers)
            for place, param in enumerate(parameters_of(optimizer))
        }
        for model in self.models:
            for name, param in model.named_parameters():
                names[id(param)] = upstream.plain_name(name)
        for share, whole in (item for each in self.partitions for item in each.originals.items()):
            names[id(share)] = names.get(id(whole), names[id(share)])
        return names

    def places(self) -> list[dict[str, Any]]:
        """Where each parameter group is, and the name that the user gave it, if any."""
        return [
            {"optimizer": index, "group": place, "name": group.get("name")}
            for index, optimizer in enumerate(self.optimizers)
            for place, group in enumerate(optimizer.param_groups)
        ]

    def optimizer_tensors(self) -> Iterator[tuple[Tensor, str, Tensor]]:
        """The parameter, key and value of each floating-point tensor of optimizer state."""
        for optimizer in (member for each in self.optimizers for member in members_of(each)):
            for param, entries in optimizer.state.items():
                for key, value in entries.items() if isinstance(entries, dict) else ():
                    if isinstance(value, Tensor) and value.is_floating_point():
                        yield param, key, value
