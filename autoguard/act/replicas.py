"""Divides replicated state among the ranks, so that together they keep one copy of it.

Nothing is assumed to be replicated: at each snapshot the ranks compare their bytes.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from autoguard.act.tree import dense_strides, size_of
from autoguard.measure import shards
from autoguard.measure.ranks import Ranks

# Bytes of weights. A smaller model is not worth the collectives.
SMALLEST_MODEL = 2**16
SMALLEST_TENSOR = 2**12  # bytes; a smaller one is not worth a broadcast
LARGEST_PIECE = 2**24  # bytes: the comparison needs this much room on the device


class Piece(NamedTuple):
    """A run of one tensor's bytes. It has no owner if it differs between ranks."""

    tensor: int
    start: int
    stop: int
    owner: int | None


@dataclass(frozen=True)
class Division:
    """Which rank keeps which bytes of a list of tensors. One that has no pieces is kept whole."""

    pieces: list[Piece] = field(default_factory=list)
    layouts: dict[int, Tensor] = field(default_factory=dict)  # the divided tensors, with no memory

    def share(self, tensors: Sequence[Tensor], rank: int) -> list[Tensor]:
        """Views of what this rank keeps."""
        whole = [tensor for index, tensor in enumerate(tensors) if index not in self.layouts]
        return whole + [_bytes(tensors, p) for p in self.pieces if p.owner in (rank, None)]

    @contextmanager
    def gathering(self, tensors: Sequence[Tensor], ranks: Ranks) -> Iterator[list[Tensor]]:
        """Collective. The caller writes this rank's share, and the others' then arrive."""
        laid_out = list(tensors)
        for index, layout in self.layouts.items():
            if (tensor := tensors[index]).stride() != layout.stride():  # a new memory format
                laid_out[index] = torch.empty_like(layout, device=tensor.device)
        yield self.share(laid_out, ranks.rank)
        for piece in self.pieces:
            if piece.owner is not None:
                ranks.broadcast(_bytes(laid_out, piece), piece.owner)
        for tensor, values in zip(tensors, laid_out, strict=True):
            if values is not tensor:
                tensor.copy_(values)

    def blanks(self, share: Sequence[Tensor], rank: int) -> list[Tensor]:
        """Whole tensors on the host, for `collect`."""
        count = len(share) - sum(piece.owner in (rank, None) for piece in self.pieces)
        whole = iter(share)
        likes = (self.layouts.get(index) for index in range(count + len(self.layouts)))
        return [torch.empty_like(next(whole) if t is None else t, device="cpu") for t in likes]

    def collect(self, share: Sequence[Tensor], into: list[Tensor] | None, ranks: Ranks) -> None:
        """Collective. Fills the `blanks` of whichever rank gives some, one piece at a time."""
        if into is not None:
            for target, source in zip(self.share(into, ranks.rank), share, strict=True):
                target.copy_(source)
        own = [piece for piece in self.pieces if piece.owner in (ranks.rank, None)]
        held = dict(zip(own, share[len(share) - len(own) :], strict=True))
        for piece in self.pieces:
            if piece.owner is not None:
                values = held.get(piece, torch.empty(piece.stop - piece.start, dtype=torch.uint8))
                ranks.broadcast(values := values.to(ranks.device), piece.owner)
                if into is not None:
                    _bytes(into, piece).copy_(values)


def are_worth_dividing(params: Sequence[Tensor], ranks: Ranks) -> bool:
    """The same on every rank, since all have the same parameters."""
    if ranks.size == 1 or shards.is_sharded(params):
        return False
    return sum(map(size_of, params)) >= SMALLEST_MODEL


def divide(parts: Mapping[str, list[Tensor]], ranks: Ranks) -> dict[str, Division]:
    """Collective. A part is left out unless its tensors are laid out alike on every rank."""
    candidates = {name: _candidates(tensors, ranks) for name, tensors in parts.items()}
    largest = max((size_of(t) for found in candidates.values() for t in found.values()), default=0)
    layouts: dict[str, str] = {}
    with suppress(RuntimeError):  # a rank with no room says so, as the others wait for it
        room = torch.empty(min(largest, LARGEST_PIECE), dtype=torch.uint8, device=ranks.device)
        layouts = {name: _digest(found) for name, found in candidates.items() if found}
    everyone = ranks.gather(layouts)
    divisions = {}
    for name in sorted(layouts):
        if all(other.get(name) == layouts[name] for other in everyone):
            pieces = _compare(parts[name], _cut(candidates[name], ranks.size), room, ranks)
            likes = {i: torch.empty_like(t, device="meta") for i, t in candidates[name].items()}
            divisions[name] = Division(pieces, likes)
    return divisions


def _candidates(tensors: Sequence[Tensor], ranks: Ranks) -> dict[int, Tensor]:
    return {
        index: tensor
        for index, tensor in enumerate(tensors)
        if tensor.device == ranks.device
        and not tensor.is_sparse
        and size_of(tensor) >= SMALLEST_TENSOR
        and tensor.stride() == dense_strides(tensor)
    }


def _digest(tensors: Mapping[int, Tensor]) -> str:
    layout = [(i, t.shape, t.stride(), t.dtype, t.device.type) for i, t in tensors.items()]
    return hashlib.sha256(repr(layout).encode()).hexdigest()


def _cut(tensors: Mapping[int, Tensor], ranks: int) -> list[Piece]:
    """Of all the bytes in a row, each rank gets an equal run."""
    each = -(-sum(map(size_of, tensors.values())) // ranks)
    pieces, position = [], 0
    for index, tensor in tensors.items():
        start = 0
        while left := size_of(tensor) - start:
            length = min(left, LARGEST_PIECE, each - position % each)
            pieces.append(Piece(index, start, start + length, position // each))
            start, position = start + length, position + length
    return pieces


def _compare(
    tensors: Sequence[Tensor], pieces: list[Piece], room: Tensor, ranks: Ranks
) -> list[Piece]:
    """Collective. Takes the owner from each piece that differs from the owner's on any rank."""
    differences = []
    for piece in pieces:
        assert piece.owner is not None
        own = _bytes(tensors, piece)
        if piece.owner == ranks.rank:
            ranks.broadcast(own, piece.owner)
            differences.append(own.new_zeros(()))
        else:
            ranks.broadcast(theirs := room[: len(own)], piece.owner)
            differences.append(theirs.bitwise_xor_(own).amax())
    differ = ranks.sum(torch.stack(differences).float()).tolist()
    return [p._replace(owner=None) if d else p for p, d in zip(pieces, differ, strict=True)]


def _bytes(tensors: Sequence[Tensor], piece: Piece) -> Tensor:
    tensor = tensors[piece.tensor]
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)[piece.start : piece.stop]
