"""Ends a run: the diagnosis, the files beside the log, and the exception."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autoguard.act.comparison import describe_error
from autoguard.act.rates import with_scaled_rates
from autoguard.act.state import TrainingState
from autoguard.decide.plan import Stop
from autoguard.diagnose.diagnosis import Diagnosis, Fault, TrainingDiverged
from autoguard.diagnose.explain import explain, is_empty_mean
from autoguard.diagnose.inspector import Inspector
from autoguard.diagnose.runaway import reconsider
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks
from autoguard.record.text import printable
from autoguard.record.types import Decision
from autoguard.thresholds import SKIP_WINDOW

logger = logging.getLogger("autoguard")

BLAMES_DATA = ("bad_input", "outlying_batches")
SKIPS_NAMED = 50

Files = tuple[str | None, str | None]  # where the checkpoint and the offending batch lie
# A framework's own way to write a checkpoint. Collective; it returns where the checkpoint lies.
SaveCheckpoint = Callable[[Path], Path | str | None]


def fault_behind(
    stop: Stop,
    found: Fault | None,
    inspector: Inspector,
    decisions: Sequence[Decision],
    step: int,
) -> Fault:
    """The cause that was found, or the policy's, or the usual one."""
    by_policy = None if stop.cause is None else Fault(stop.cause)
    # A saturated loss has a zero gradient too, and then the operation that was seen is the cause.
    if stop.cause == "no_targets" and inspector.nan_loss and not is_empty_mean(inspector.nan_loss):
        by_policy = inspector.nan_loss
    fault = found or by_policy or inspector.usual_fault(step)
    fault = fault or Fault("unknown")
    # An infinity that no input was found to hold may be the end of a steady growth as well.
    unplaced = fault.cause == "bad_input" and "rows" not in fault.details
    grown = reconsider(Fault("forward") if unplaced else fault, decisions, step)
    fault = fault if grown.cause == "forward" else grown
    details: dict[str, Any] = {}
    if fault.cause in BLAMES_DATA:
        skips = [d for d in decisions if d.action == "skip" and 0 <= step - d.step <= SKIP_WINDOW]
        details["share"] = stop.evidence["skip_share"]
        details["steps"] = [skip.step for skip in skips[-SKIPS_NAMED:]]
        details["batches"] = [s.batch for s in skips[-SKIPS_NAMED:] if s.batch is not None]
    elif fault.cause == "learning_rate":
        details["lr"] = stop.evidence["lr"]
    return fault.adding(**details)


def diagnose(stop: Stop, fault: Fault, error: Exception | None, scale_fell: bool) -> Diagnosis:
    """`error` is what the last step's forward pass raised."""
    situation = stop.situation
    if fault.cause == "loss_function":
        fault = fault.adding(scale_fell=scale_fell)
    if error is not None and "error" not in fault.details:
        situation += f", and the forward pass raised {describe_error(error)}"
    return explain(fault, situation, stop.tried)


def add_note(error: BaseException, step: int, words: str, files: Files) -> None:
    """For an error that must rise."""
    note = _report(f"autoguard, at step {step}:", words, None, files)
    # As the error's own `add_note` does. Python 3.10 has none, and shows no notes.
    vars(error).setdefault("__notes__", []).append(note)
    logger.error("%s", note)


def error_for(
    diagnosis: Diagnosis, step: int, restored: int | None, files: Files
) -> TrainingDiverged:
    message = _report(
        f"autoguard stopped training at step {step}.", str(diagnosis), restored, files
    )
    return TrainingDiverged(message, diagnosis, step, restored, *files)


def _report(opening: str, diagnosis: str, restored: int | None, files: Files) -> str:
    lines, (checkpoint, batch) = [opening, *diagnosis.split("\n")], files
    if restored is not None:
        lines.append(f"The model holds its best trusted weights, from step {restored}.")
    lines += [f"Checkpoint: {checkpoint}"] if checkpoint else []
    lines += [f"Offending batch: {batch}"] if batch else []
    return "\n".join(map(printable, lines))


@dataclass
class Salvage:
    """What a run that ends badly leaves in `folder`. A file that fails hides no diagnosis.

    Attributes:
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
        """Collective."""
        # Only the first rank's folder counts, and the others must not wait for it in vain.
        path = self.ranks.gather(self._free_path(""))[0]
        if path is None:
            return None, None
        save = self._save if by_framework is None else partial(self._save_through, by_framework)
        checkpoint, batch = _attempt(save, path), self._write_batch(path)
        # This also holds every rank until the files are whole: a launcher kills all when one exits.
        checkpoints, batches = zip(*self.ranks.gather((checkpoint, batch)), strict=True)
        if by_framework is not None and not all(checkpoints):
            return None, next(filter(None, batches), None)
        return checkpoint or checkpoints[0], next(filter(None, batches), None)

    def write_alone(self, with_state: bool) -> Files:
        """For a rank that cannot reach the others, and so cannot gather a sharded state."""
        path = self._own_path()
        if path is None:
            return None, None
        whole = with_state and not shards.is_sharded(self.state.weights)
        checkpoint = _attempt(lambda p: _write(self._content(False), p), path) if whole else None
        return checkpoint, self._write_batch(path)

    def write_weights(self, values: Mapping[int, Tensor]) -> str | None:
        """`values` stand in for the models' tensors, by their ids. Those are not read."""
        content = {}
        for index, model in enumerate(self.state.models):
            named = chain(model.named_parameters(remove_duplicate=False), model.named_buffers())
            own = {name: values[id(live)] for name, live in named if id(live) in values}
            content[_numbered("model", index)] = own
        path = self._own_path()
        return _attempt(partial(_write, content), path) if path and content else None

    def write_skipped_batch(self, batch: Any) -> str | None:
        path = self._free_path("-skipped")
        if path is None:
            return None
        return _attempt(partial(_write, batch), path.with_suffix(".batch.pt"))

    def _own_path(self) -> Path | None:
        return self._free_path(f"-rank{self.ranks.rank}" if self.ranks.size > 1 else "")

    def _free_path(self, tag: str) -> Path | None:
        """An earlier stop's files are never overwritten."""
        if self.folder is None or not self.state.optimizers:
            return None
        stem = f"autoguard-step{self.step}{tag}"
        stems = (stem if attempt == 1 else f"{stem}-{attempt}" for attempt in count(1))
        with suppress(OSError):
            stem = next(name for name in stems if not any(self.folder.glob(f"{name}.*")))
        return self.folder / f"{stem}.ckpt"

    def _write_batch(self, checkpoint: Path) -> str | None:
        path = checkpoint.with_suffix(".batch.pt")
        return None if self.batch is None else _attempt(partial(_write, self.batch), path)

    def _save_through(self, save: SaveCheckpoint, path: Path) -> Path | str | None:
        for optimizer in self.state.optimizers:
            # Back at step 0 there is no optimizer state, and without it FSDP cannot resume.
            if not optimizer.state and shards.is_sharded(parameters_of(optimizer)):
                _make_state(optimizer)
        return save(path)

    def _save(self, path: Path) -> Path | None:
        for optimizer in filter(_is_zero, self.state.optimizers):
            optimizer.consolidate_state_dict()  # type: ignore[attr-defined]
        if shards.is_sharded(self.state.weights):
            path = path.with_suffix(f".rank{self.ranks.rank}.ckpt")
        elif self.ranks.rank:
            return None
        return _write(self._content(consolidated=True), path)

    def _content(self, consolidated: bool) -> dict[str, Any]:
        state = self.state
        content: dict[str, Any] = {}
        if not state.models:
            content["parameters"] = [weight.data for weight in state.weights]
        for index, model in enumerate(state.models):
            content[_numbered("model", index)] = model.state_dict()
        for index, optimizer in enumerate(state.optimizers):
            if consolidated or not _is_zero(optimizer):
                saved = {**optimizer.state_dict(), "autoguard": self.guard()}
                content[_numbered("optimizer", index)] = saved
        if state.extras:
            content["extras"] = {name: extra.state_dict() for name, extra in state.extras.items()}
        if self.scaler is not None:
            content["scaler"] = self.scaler.state_dict()
        return content


def _numbered(name: str, index: int) -> str:
    return f"{name}_{index}" if index else name


def _is_zero(optimizer: Optimizer) -> bool:
    zero = shards.loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
    return isinstance(optimizer, zero)


def _make_state(optimizer: Optimizer) -> None:
    """One step with no gradient and no rate, as torch's distributed checkpoint takes."""
    for param in parameters_of(optimizer):
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    unguarded = partial(type(optimizer).step, optimizer)
    with_scaled_rates(optimizer, [0.0] * len(optimizer.param_groups), unguarded)
    optimizer.zero_grad()


def _write(content: Any, path: Path) -> Path:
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
        logger.warning("autoguard: could not write %s: %s", path, error)
        return None
    return None if written is None else str(written)
