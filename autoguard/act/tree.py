"""Exact copies of nested state: dicts, lists and tuples of tensors and plain values."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.measure.shards import is_dtensor, local

Allocate = Callable[[Tensor], Tensor]
PLAIN = (int, float, bool, str, type(None))


@dataclass(slots=True)
class _Leaf:
    """Stands for a tensor: where its values are kept, and how to build it anew."""

    index: int
    device: torch.device
    sharding: dict[str, Any] | None


class TreeCopy:
    """A copy that keeps its memory from one use to the next."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._outline: Any = None

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.tensors))

    def prepare(self, tree: Any, allocate: Allocate) -> list[Tensor]:
        """Finds room for `tree`. Returns the live tensors, to be copied into `.tensors`."""
        sources: list[Tensor] = []
        self._outline = _outline(tree, sources, {})
        old, self.tensors = self.tensors, []
        for index, source in enumerate(sources):
            fits = index < len(old) and _fits(old[index], source)
            self.tensors.append(old[index] if fits else allocate(source))
        return sources

    def restore(self, live: Any, tensors: list[Tensor] | None = None) -> Any:
        """The tree as it was, made of the tensors of `live` wherever they fit.

        It never aliases the copy. `tensors` stands in for the copy's own, from faster memory.
        """
        saved = self.tensors if tensors is None else tensors
        targets: dict[int, tuple[Tensor, Tensor]] = {}
        tree = _build(self._outline, live, saved, targets, set())
        upstream.foreach_copy(
            [values for _, values in targets.values()], [saved[index] for index in targets]
        )
        return tree


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _fits(target: Tensor, source: Tensor) -> bool:
    return target.shape == source.shape and target.dtype == source.dtype and not source.is_sparse


def _outline(node: Any, sources: list[Tensor], seen: dict[int, _Leaf]) -> Any:
    if not isinstance(node, Tensor):
        return _map(node, lambda _, child: _outline(child, sources, seen))
    if id(node) not in seen:
        seen[id(node)] = _Leaf(len(sources), node.device, _sharding(node))
        sources.append(local(node))
    return seen[id(node)]


def _build(
    node: Any,
    now: Any,
    saved: list[Tensor],
    targets: dict[int, tuple[Tensor, Tensor]],
    claimed: set[int],
) -> Any:
    """Fills `targets` with each leaf's tensor, and the local values that are to be written."""
    if not isinstance(node, _Leaf):
        return _map(
            node, lambda key, child: _build(child, _child(now, key), saved, targets, claimed)
        )
    if node.index not in targets:
        usable = isinstance(now, Tensor) and id(now) not in claimed
        if not usable or not _fits(values := local(now), saved[node.index]):
            now = _blank(node, saved[node.index])
            values = now if now.is_sparse else local(now)
        claimed.add(id(now))
        targets[node.index] = now, values
    return targets[node.index][0]


def _map(node: Any, visit: Callable[[Any, Any], Any]) -> Any:
    if isinstance(node, PLAIN):
        return node
    if isinstance(node, dict):
        mapped = copy.copy(node)  # keeps the class, and a state dict's metadata
        mapped.update({key: visit(key, child) for key, child in node.items()})
        return mapped
    if type(node) in (list, tuple):
        return type(node)([visit(index, child) for index, child in enumerate(node)])
    return copy.deepcopy(node)


def _child(node: Any, key: Any) -> Any:
    if isinstance(node, dict):
        return node.get(key)
    is_there = isinstance(node, list | tuple) and isinstance(key, int) and key < len(node)
    return node[key] if is_there else None


def _sharding(tensor: Any) -> dict[str, Any] | None:
    if not is_dtensor(tensor):
        return None
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return {"device_mesh": tensor.device_mesh, "placements": tensor.placements, **layout}


def _blank(leaf: _Leaf, saved: Tensor) -> Tensor:
    tensor = torch.empty_like(saved, device=leaf.device)
    if leaf.sharding is None:
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, **leaf.sharding)
