"""A snapshot as a checkpoint carries it: builtins and tensors, with parameters known by name."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from autoguard.act.optimizers import state_of
from autoguard.act.state import TrainingState
from autoguard.act.tree import PLAIN
from autoguard.measure.ranks import Ranks
from autoguard.measure.shards import is_sharded


def pack(state: TrainingState, trees: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
    """A part that `weights_only=True` could not open is left out, and will not roll back."""
    names = {id(param): name for name, param in _named(state).items()}
    weights: dict[str, Tensor] = {}
    parts = {}
    for name, tree in trees.items():
        if name.startswith("weights"):
            weights |= {names[id(p)]: t for p, t in zip(state.parts[name].get(), tree, strict=True)}
        elif _is_builtin(tree := _with_keys(tree, lambda key: names.get(id(key), key))):
            parts[name] = tree
    return {"weights": weights, "parts": parts, "owner": owner(state, ranks)}


def unpack(state: TrainingState, packed: Mapping[str, Any], ranks: Ranks) -> dict[str, Any] | None:
    """The trees of a snapshot. None if it is of another model, or another rank's share."""
    named, weights = _named(state), packed["weights"]
    fits = all(name in named and named[name].shape == t.shape for name, t in weights.items())
    if not fits or packed["owner"] != owner(state, ranks):
        return None
    state.follow([named[name] for name in weights])
    values = {id(named[name]): tensor for name, tensor in weights.items()}
    trees = {}
    for name, part in state.parts.items():
        if name.startswith("weights"):
            trees[name] = [values.get(id(param), param) for param in part.get()]
        elif name in packed["parts"]:
            trees[name] = _with_keys(packed["parts"][name], lambda key: named.get(key, key))
    return trees


def owner(state: TrainingState, ranks: Ranks) -> str | None:
    """Whose share a snapshot is. None if every rank has the same state."""
    divided = any(state_of(optimizer) is not optimizer.state for optimizer in state.optimizers)
    shared = ranks.size > 1 and (divided or is_sharded(state.weights))
    return f"rank{ranks.rank}of{ranks.size}" if shared else None


def _named(state: TrainingState) -> dict[str, Tensor]:
    """Numbered too, since two models may use the same names."""
    names, counts, named = state.names(), Counter[str](), {}
    for param in state.parameters():
        counts[name := names[id(param)]] += 1
        named[f"{name} #{counts[name]}"] = param
    return named


def _with_keys(tree: Any, rename: Callable[[Any], Any]) -> Any:
    if type(tree) is dict:
        return {rename(key): _with_keys(value, rename) for key, value in tree.items()}
    return [_with_keys(item, rename) for item in tree] if type(tree) is list else tree


def _is_builtin(tree: Any) -> bool:
    if type(tree) in (dict, OrderedDict):
        return all(map(_is_builtin, (*tree, *tree.values())))
    if type(tree) in (list, tuple):
        return all(map(_is_builtin, tree))
    return type(tree) in PLAIN or isinstance(tree, Tensor)
