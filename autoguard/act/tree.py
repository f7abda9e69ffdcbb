"""Takes nested state apart into plain tensors and an outline, and puts it together again."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autoguard.measure import shards

PLAIN = (int, float, bool, str, type(None))


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


@dataclass(slots=True)
class _Leaf:
    """Stands for a plain tensor."""

    index: int
    shape: torch.Size
    strides: tuple[int, ...] | None  # None if it is sparse
    dtype: torch.dtype
    device: torch.device
    # A tensor that its library has marked may lie in special memory, as paged state does. No new
    # tensor can replace it, so it is kept, to be written to again.
    marked: Tensor | None

    def fits(self, tensor: Any) -> bool:
        if not isinstance(tensor, Tensor) or self.strides is None or tensor.is_sparse:
            return False
        return tensor.shape == self.shape and tensor.dtype == self.dtype and shards.is_plain(tensor)

    def blank(self) -> Tensor:
        if self.strides is None:
            return torch.zeros(
                self.shape, dtype=self.dtype, device=self.device, layout=torch.sparse_coo
            )
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


@dataclass(slots=True)
class _Wrapper:
    """Stands for a tensor that is made of others, as a DTensor or a quantised one is."""

    kind: Any
    inner: dict[str, Any]
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]


@dataclass(slots=True)
class _Carried:
    """Something that cannot be copied. It stays in the state, and does not roll back."""

    value: Any


_STAND_INS = (_Leaf, _Wrapper, _Carried)


@dataclass(frozen=True)
class Outline:
    """All of a tree but its tensors' values. The tree is of dicts, lists, tuples and objects.

    Attributes:
        carried: The names of the types in it that cannot be copied.
    """

    root: Any
    carried: set[str]

    @classmethod
    def of(cls, tree: Any) -> tuple["Outline", list[Tensor]]:
        """Also returns the live tensors, each once."""
        reader = _Reader()
        return cls(reader.visit(tree), reader.carried), reader.tensors

    def rebuild(self, live: Any) -> tuple[Any, list[Tensor]]:
        """The tree, made of the tensors of `live` wherever they fit, and its tensors in order.

        The caller writes the values into those. With no `live`, all of them are new.
        """
        builder = _Builder(in_place=live is not None)
        tree = builder.build(self.root, live)
        return tree, [builder.tensors[index] for index in range(len(builder.tensors))]

    def filled(self, tensors: list[Tensor]) -> Any:
        """The tree, made of these tensors."""
        builder = _Builder(in_place=False)
        builder.tensors = dict(enumerate(tensors))
        return builder.build(self.root, None)

    def places(self, live: list[Tensor] | dict[Any, Tensor]) -> list[tuple[Tensor, int]]:
        """Of a flat tree: each plain tensor of `live`, and the index of its values."""
        keys = range(len(live)) if isinstance(live, list) else live.keys() & self.root.keys()
        return [(live[k], self.root[k].index) for k in keys if isinstance(self.root[k], _Leaf)]


class _Reader:
    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.carried: set[str] = set()
        self._seen: dict[int, tuple[Tensor, Any]] = {}  # holding the tensor keeps its id in use

    def visit(self, node: Any) -> Any:
        if not isinstance(node, Tensor):
            return _map(node, lambda _, child: self.visit(child), self._carry)
        if id(node) not in self._seen:
            self._seen[id(node)] = node, self._stand_in(node)
        return self._seen[id(node)][1]

    def _stand_in(self, tensor: Tensor) -> Any:
        if shards.is_plain(tensor):
            index = len(self.tensors)
            self.tensors.append(shards.plain(tensor))
            strides = None if tensor.is_sparse else dense_strides(tensor)
            marked = tensor if type(tensor) is not Tensor or vars(tensor) else None
            return _Leaf(index, tensor.shape, strides, tensor.dtype, tensor.device, marked)
        if not shards.is_wrapper(tensor):
            return self._carry(tensor)
        inner, context = shards.unwrap(tensor)
        inner = {k: self.visit(v) if isinstance(v, Tensor) else v for k, v in inner.items()}
        return _Wrapper(type(tensor), inner, context, tensor.shape, tensor.stride())

    def _carry(self, value: Any) -> _Carried:
        self.carried.add(type(value).__name__)
        return _Carried(value)


class _Builder:
    def __init__(self, in_place: bool) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._in_place = in_place
        self._built: dict[int, Tensor] = {}  # by the id of the stand-in
        self._claimed: set[int] = set()

    def build(self, node: Any, now: Any) -> Any:
        if isinstance(node, _Carried):
            return node.value
        if not isinstance(node, _Leaf | _Wrapper):
            return _map(node, lambda key, child: self.build(child, _child(now, key)), lambda v: v)
        if id(node) not in self._built:
            made = self._leaf(node, now) if isinstance(node, _Leaf) else self._wrapper(node, now)
            self._built[id(node)] = made
        return self._built[id(node)]

    def _leaf(self, node: _Leaf, now: Any) -> Tensor:
        if node.index in self.tensors:
            return self.tensors[node.index]
        choices: Any = (now, node.marked) if self._in_place else ()
        free = [t for t in choices if id(t) not in self._claimed and node.fits(t)]
        tensor = free[0] if free else node.blank()
        self._claimed.add(id(tensor))
        self.tensors[node.index] = tensor if tensor.is_sparse else shards.plain(tensor)
        return tensor

    def _wrapper(self, node: _Wrapper, now: Any) -> Tensor:
        own = shards.unwrap(now)[0] if type(now) is node.kind else {}
        inner = {
            name: self.build(part, own.get(name)) if isinstance(part, _STAND_INS) else part
            for name, part in node.inner.items()
        }
        if own and all(own.get(k) is v for k, v in inner.items() if isinstance(v, Tensor)):
            return now
        return node.kind.__tensor_unflatten__(inner, node.context, node.shape, node.strides)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    """Those of a copy: the same order of dimensions, with no gaps or overlaps."""
    return (tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")).stride()


def _map(node: Any, visit: Callable[[Any, Any], Any], carry: Callable[[Any], Any]) -> Any:
    """A copy of one level, whose children are what `visit` makes of them."""
    if isinstance(node, PLAIN):
        return node
    if isinstance(node, dict):
        mapped = copy.copy(node)  # keeps the class, and a state dict's metadata
        mapped.update({key: visit(key, child) for key, child in node.items()})
        return mapped
    if type(node) in (list, tuple):
        return type(node)([visit(index, child) for index, child in enumerate(node)])
    try:
        # An object's own tensors, such as GaLore's projection, are treated like any others.
        fields = getattr(node, "__dict__", {})
        held = {name: value for name, value in fields.items() if _is_tensors(value)}
        mapped = copy.deepcopy(node, {id(value): value for value in held.values()})
    except Exception:
        return carry(node)
    if held and mapped is not node:
        vars(mapped).update({name: visit(name, value) for name, value in held.items()})
    return mapped


def _is_tensors(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return bool(items) and all(isinstance(item, (Tensor, *_STAND_INS)) for item in items)


def _child(node: Any, key: Any) -> Any:
    if isinstance(node, dict):
        return node.get(key)
    if isinstance(node, list | tuple):
        return node[key] if isinstance(key, int) and key < len(node) else None
    return getattr(node, "__dict__", {}).get(key)
