"""Divides replicated state among the ranks, so that together they keep one copy of it.

Nothing is assumed to be replicated: at each snapshot the ranks compare checksums.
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
LARGEST_PIECE = 2**24  # bytes that have one owner
HASHED_AT_ONCE = 2**19  # words; the checksum needs 16 bytes of the device for each
DIGITS, BITS = 2, 19  # of a checksum, such that their squares add up exactly in float64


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


class Replicas:
    """Finds out which bytes the ranks have in common, and goes on assuming that."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._known: dict[str, tuple[str, Division]] = {}  # by part, with a digest of its layout
        self._factors: Tensor | None = None

    def divide(self, parts: Mapping[str, list[Tensor]]) -> dict[str, Division]:
        """Collective. A part stays whole unless its tensors are laid out alike on every rank."""
        found = {name: _candidates(tensors, self._ranks) for name, tensors in parts.items()}
        pieces = {name: _cut(each, self._ranks.size) for name, each in found.items()}
        digests = {name: _digest(each) for name, each in found.items()}
        own: dict[str, tuple[str, list[int]]] = {}
        with suppress(RuntimeError):  # a rank with no room says so, as the others wait for it
            own = {k: (digests[k], self._checksums(parts[k], pieces[k]).tolist()) for k in parts}
        everyone = self._ranks.gather(own)
        for name, digest in digests.items():
            self._known[name] = digest, Division()
            if all(name in other and other[name][0] == digest for other in everyone):
                sums = zip(pieces[name], *(other[name][1] for other in everyone), strict=True)
                owned = [p._replace(owner=None) if len({*each}) > 1 else p for p, *each in sums]
                likes = {i: torch.empty_like(t, device="meta") for i, t in found[name].items()}
                self._known[name] = digest, Division(owned, likes)
        return {name: self._known[name][1] for name in parts}

    def assume(
        self, parts: Mapping[str, list[Tensor]]
    ) -> tuple[dict[str, Division], list[Tensor]] | None:
        """The last divisions, and this rank's terms for `agree`. No collective, and no host read.

        None if the state is laid out otherwise by now.
        """
        divisions, sums = {}, []
        for name, tensors in parts.items():
            digest, divisions[name] = self._known.get(name, ("", Division()))
            if digest != _digest(_candidates(tensors, self._ranks)):
                return None
            shared = [piece for piece in divisions[name].pieces if piece.owner is not None]
            sums.append(self._checksums(tensors, shared))
        total = self._hash(torch.cat(sums).view(torch.int32))
        # The highest bits, which every bit of the input can reach.
        digits = [(total >> 64 - BITS * (place + 1)) % 2**BITS for place in range(DIGITS)]
        return divisions, [*digits, *(digit * digit for digit in digits)]

    def agree(self, sums: Sequence[float]) -> bool:
        """From the terms' sums over all ranks: whether their variance is zero."""
        pairs = zip(sums[:DIGITS], sums[DIGITS:], strict=True)
        return all(int(total) ** 2 == self._ranks.size * int(squares) for total, squares in pairs)

    def _checksums(self, tensors: Sequence[Tensor], pieces: Sequence[Piece]) -> Tensor:
        sums = [torch.zeros((), dtype=torch.int64, device=self._ranks.device)]
        for values in (_bytes(tensors, piece) for piece in pieces):
            aligned = len(values) % 4 == values.storage_offset() % 4 == 0
            sums.append(self._hash(values.view(torch.int32) if aligned else values))
        return torch.stack(sums)[1:]

    def _hash(self, words: Tensor) -> Tensor:
        """A random linear form, modulo 2**64. A plain sum would miss errors that cancel."""
        if self._factors is None:
            random = torch.Generator().manual_seed(0)
            factors = torch.randint(2**62, (HASHED_AT_ONCE,), generator=random, device="cpu")
            self._factors = (4 * factors + 1).to(self._ranks.device)
        sums = [(run * self._factors[: len(run)]).sum() for run in words.split(HASHED_AT_ONCE)]
        return self._hash(torch.stack(sums).view(torch.int32)) if sums[1:] else sums[0]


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
    each = -(-sum(map(size_of, tensors.values())) // (4 * ranks)) * 4  # whole words
    pieces, position = [], 0
    for index, tensor in tensors.items():
        start = 0
        while left := size_of(tensor) - start:
            length = min(left, LARGEST_PIECE, each - position % each)
            pieces.append(Piece(index, start, start + length, position // each))
            start, position = start + length, position + length
    return pieces


def _bytes(tensors: Sequence[Tensor], piece: Piece) -> Tensor:
    tensor = tensors[piece.tensor]
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)[piece.start : piece.stop]
