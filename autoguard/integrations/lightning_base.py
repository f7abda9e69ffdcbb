"""One base class for both copies of Lightning: `lightning.pytorch` and `pytorch_lightning`."""

from importlib import import_module
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero


def _load_callbacks() -> list[type]:
    """The copy that is imported last takes over the other's logger, so the user's is put back."""
    theirs = rank_zero.log
    old, new = import_module("pytorch_lightning"), import_module("lightning.pytorch")
    if theirs.name != rank_zero.__name__:
        rank_zero.log = theirs
    return [new.Callback, old.Callback]


if TYPE_CHECKING:  # to a type checker, every hook of one copy clashes with the other's
    from lightning.pytorch import Callback as Callback
else:

    class Callback(*_load_callbacks()): ...
