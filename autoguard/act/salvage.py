"""The files of a run that ends badly: a checkpoint, and the offending batch."""

import logging
import os
import tempfile
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard.act.rates import with_scaled_rates
from autoguard.act.state import TrainingState
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks
from autoguard.record.format import OWN_FOLDER
from autoguard.record.text import describe_error

logger = logging.getLogger("autoguard")

Files = tuple[str | None, str | None]  # where the checkpoint and the offending batch lie
# A framework's own way to write a checkpoint. Collective; it returns where the checkpoint lies.
SaveCheckpoint = Callable[[Path], Path | str | None]


@dataclass
class Salvage:
    """What a run that ends badly leaves on disk. A file that fails hides no diagnosis.

    Attributes:
        folder: That of the log. Without one, only weights are written, and none of the data.
        guard: Gives the guard's own state.
        batch: The offending batch, if this rank is the one to write it.
    """

    folder: Path | None
    step: int
    state: TrainingState
    ranks: Ranks
    guard: Callable[[], dict[str, Any]]
    scaler: Any
    batch: Any

    def write(self, by_framework: SaveCheckpoint | None) -> Files:
        """Collective. If the folder takes no checkpoint, the system's temporary one is tried."""
        if not self.state.optimizers:
            return None, None
        self.folder = self.ranks.gather(self.folder)[0]
        checkpoint, batch = self._write_in(self._first_choice, by_framework)
        if checkpoint is None:
            spare = Path(tempfile.gettempdir(), f"autoguard-{uuid.uuid4().hex[:8]}")
            checkpoint, _ = replace(self, batch=None)._write_in(spare, by_framework)
        return checkpoint, batch

    def _write_in(self, folder: Path, by_framework: SaveCheckpoint | None) -> Files:
        # Only the first rank's folder counts.
        path = self.ranks.gather(self._free_path("", folder))[0]
        with suppress(OSError):
            path.parent.mkdir(0o777 if folder == self._first_choice else 0o700, parents=True)
        save = self._save if by_framework is None else partial(self._save_through, by_framework)
        checkpoint, batch = _attempt(save, path), self._write_batch(path)
        # This also holds every rank until the files are whole: a launcher kills all when one exits.
        checkpoints, batches = zip(*self.ranks.gather((checkpoint, batch)), strict=True)
        all_write = by_framework is not None or shards.is_sharded(self.state.weights)
        whole = all(checkpoints) or not all_write
        return (checkpoint or checkpoints[0]) if whole else None, next(filter(None, batches), None)

    def write_alone(self, with_state: bool) -> Files:
        """For a rank that cannot reach the others, and so cannot gather a sharded state."""
        path = self._own_path()
        checkpoint = None
        if with_state and self.state.optimizers and not shards.is_sharded(self.state.weights):
            checkpoint = _attempt(lambda p: write_whole(self._content(False), p), path)
        return checkpoint, self._write_batch(path)

    def write_weights(self, values: Mapping[int, Tensor]) -> str | None:
        """`values` stand in for the models' tensors, by their ids. Those are not read."""
        content = {}
        for index, model in enumerate(self.state.models):
            named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
            own = {name: values[id(live)] for name, live in named if id(live) in values}
            content[_numbered("model", index)] = own
        path = self._own_path()
        return _attempt(partial(write_whole, content), path) if content else None

    def write_skipped_batch(self, batch: Any) -> str | None:
        return replace(self, batch=batch)._write_batch(self._free_path("-skipped"))

    @property
    def _first_choice(self) -> Path:
        return self.folder or Path(OWN_FOLDER).absolute()

    def _own_path(self) -> Path:
        return self._free_path(f"-rank{self.ranks.rank}" if self.ranks.size > 1 else "")

    def _free_path(self, tag: str, folder: Path | None = None) -> Path:
        """An earlier stop's files are never overwritten."""
        folder, stem = folder or self._first_choice, f"autoguard-step{self.step}{tag}"
        stems = (stem if attempt == 1 else f"{stem}-{attempt}" for attempt in count(1))
        with suppress(OSError):
            stem = next(name for name in stems if not any(folder.glob(f"{name}.*")))
        return folder / f"{stem}.ckpt"

    def _write_batch(self, checkpoint: Path) -> str | None:
        if self.batch is None or self.folder is None:
            return None
        return _attempt(partial(write_whole, self.batch), checkpoint.with_suffix(".batch.pt"))

    def _save_through(self, save: SaveCheckpoint, path: Path) -> Path | str | None:
        for optimizer in () if self.state.partitions else self.state.optimizers:
            # Back at step 0 there is no optimizer state, and without it FSDP cannot resume.
            if not optimizer.state and shards.is_sharded(parameters_of(optimizer)):
                _make_state(optimizer)
        return save(path)

    def _save(self, path: Path) -> Path | None:
        for optimizer in filter(shards.is_zero_redundancy, self.state.optimizers):
            optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
        if shards.is_sharded(self.state.weights):
            path = path.with_suffix(f".rank{self.ranks.rank}.ckpt")
        elif self.ranks.rank:
            return None
        return write_whole(self._content(consolidated=True), path)

    def _content(self, consolidated: bool) -> dict[str, Any]:
        state = self.state
        content: dict[str, Any] = {}
        if not state.models:
            content["parameters"] = [weight.data for weight in state.weights]
        for index, model in enumerate(state.models):
            content[_numbered("model", index)] = model.state_dict()
        for index, optimizer in enumerate(state.optimizers):
            if consolidated or not shards.is_zero_redundancy(optimizer):
                saved = {**optimizer.state_dict(), "autoguard": self.guard()}
                content[_numbered("optimizer", index)] = saved
        if state.extras:
            content["extras"] = {name: extra.state_dict() for name, extra in state.extras.items()}
        if self.scaler is not None:
            content["scaler"] = self.scaler.state_dict()
        return content


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def _make_state(optimizer: Optimizer) -> None:
    """One step with no gradient and no rate, as torch's distributed checkpoint takes."""
    for param in parameters_of(optimizer):
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    unguarded = partial(type(optimizer).step, optimizer)
    with_scaled_rates(optimizer, [0.0] * len(optimizer.param_groups), unguarded)
    optimizer.zero_grad()


def write_whole(content: Any, path: Path) -> Path:
    unfinished = path.with_name(f".{path.name}.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with unfinished.open("wb") as file:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        with suppress(OSError):
            unfinished.unlink()
    return path


def _attempt(write: SaveCheckpoint, path: Path) -> str | None:
    try:
        written = write(path)
    except Exception as error:
        logger.warning("autoguard: could not write %s: %s", path, describe_error(error))
        return None
    return None if written is None else str(written)
