"""The state of one optimizer: its moments, and whatever else it keeps in its parameter groups."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.measure import shards

# Entries of a group that schedules own, so that they never roll back.
SCHEDULED = frozenset(
    {"params", "param_names", "lr", "initial_lr", "max_lr", "min_lr", "swa_lr", "momentum"}
    | {"base_momentum", "max_momentum", "betas", "weight_decay", "eps"}
)


class OptimizerState:
    """torch's own optimizers keep only settings in their groups, and no setting rolls back.

    Others keep state there too, as Prodigy and the schedule-free ones do. Such an entry rolls back,
    unless it has been seen to change between two updates: then it is the user's.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._custom = [member for member in members_of(optimizer) if not is_stock(member)]
        self._after_update: list[dict[str, Any]] = []
        self._users_keys: set[str] = set()

    @property
    def is_custom(self) -> bool:
        return bool(self._custom)

    def note_own_settings(self) -> None:
        groups = (group for member in self._custom for group in member.param_groups)
        self._after_update = [{key: _mark(v) for key, v in group.items()} for group in groups]

    def note_user_settings(self) -> None:
        groups = (group for member in self._custom for group in member.param_groups)
        for group, before in zip(groups, self._after_update, strict=False):
            self._users_keys.update(k for k in before if before[k] != _mark(group.get(k)))

    def get(self) -> list[dict[str, Any]]:
        return [
            {"state": dict(member.state), "groups": self._entries(member, member.param_groups)}
            for member in members_of(self._optimizer)
        ]

    def put(self, trees: list[dict[str, Any]]) -> None:
        self.note_user_settings()
        # Not `load_state_dict`, which casts the state to the parameters' dtype. State that was made
        # after the snapshot must go too.
        for member, tree in zip(members_of(self._optimizer), trees, strict=False):
            member.state.clear()
            member.state.update(tree["state"])
            own = self._entries(member, tree["groups"])
            for group, entries in zip(member.param_groups, own, strict=False):
                group.update(entries)
        self.note_own_settings()

    def _entries(self, member: Optimizer, groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
        left_alone = SCHEDULED | self._users_keys
        groups = [] if is_stock(member) else groups
        return [{key: group[key] for key in group if key not in left_alone} for group in groups]


def is_stock(optimizer: Optimizer) -> bool:
    """Whether its update is one of torch's own, whose state is known."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def state_of(optimizer: Any) -> dict[Any, Any]:
    """ZeroRedundancyOptimizer keeps this rank's state in an optimizer of its own."""
    return (optimizer.optim if shards.is_zero_redundancy(optimizer) else optimizer).state


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    """It, and the optimizers that it is made of, which hold state of their own."""
    found = {id(optimizer): optimizer}
    for member in (queue := [optimizer]):
        for value in vars(member).values():
            items = value.values() if isinstance(value, dict) else value
            for item in items if isinstance(value, dict | list | tuple) else [value]:
                if isinstance(item, Optimizer) and id(item) not in found:
                    queue.append(found.setdefault(id(item), item))
    return [member for member in queue if isinstance(getattr(member, "state", None), dict)]


def _mark(value: Any) -> Any:
    """It changes with the value. A comparison of tensors would wait for the device."""
    if isinstance(value, int | float | str):
        return value
    has_version = isinstance(value, Tensor) and not value.is_inference()
    # The value itself keeps its id from being used again, and is compared only if that is equal.
    return id(value), upstream.version(value) if has_version else None, value
