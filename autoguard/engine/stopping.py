"""Ends a run: the diagnosis, the files, and the exception."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from autoguard.act.rates import with_scaled_rates
from autoguard.decide.budgets import SKIP_WINDOW
from autoguard.decide.plan import Stop
from autoguard.diagnose.diagnosis import Fault, TrainingDiverged
from autoguard.diagnose.explain import explain
from autoguard.diagnose.runaway import reconsider
from autoguard.engine import salvage
from autoguard.measure import shards
from autoguard.measure.gradients import parameters_of
from autoguard.record.text import printable
from autoguard.record.types import Decision

if TYPE_CHECKING:
    from autoguard.engine.core import Engine

BLAMES_DATA = ("bad_input", "outlying_batches")


def conclude(
    engine: "Engine", stop: Stop, decision: Decision, fault: Fault | None
) -> TrainingDiverged:
    """Collective. The weights are already restored."""
    fault = _with_context(engine, stop, fault)
    diagnosis = explain(fault, stop.situation, stop.tried)
    evidence = {**decision.evidence, "diagnosis": asdict(diagnosis)}
    engine.journal.record(
        replace(decision, evidence=evidence, rank=fault.details.get("rank", decision.rank))
    )
    checkpoint, batch = _write_files(engine, decision.step, fault)
    lines = [f"autoguard stopped training at step {decision.step}.", *str(diagnosis).split("\n")]
    if stop.restored_step is not None:
        lines.append(f"The model holds its best trusted weights, from step {stop.restored_step}.")
    lines += [f"Checkpoint: {checkpoint}"] if checkpoint else []
    lines += [f"Offending batch: {batch}"] if batch else []
    message = "\n".join(map(printable, lines))
    return TrainingDiverged(
        message, diagnosis, decision.step, stop.restored_step, checkpoint, batch
    )


def _with_context(engine: "Engine", stop: Stop, fault: Fault | None) -> Fault:
    if stop.cause is not None or fault is None:
        fault = Fault(stop.cause or "unknown")
    fault = reconsider(fault, engine.recorder.decisions, engine.step)
    details: dict[str, Any] = {}
    if fault.cause in BLAMES_DATA:
        skips = [skip for skip in engine.journal.skips if engine.step - skip.step <= SKIP_WINDOW]
        details["share"] = stop.evidence["skip_share"]
        details["steps"] = [skip.step for skip in skips]
        details["batches"] = [skip.batch for skip in skips if skip.batch is not None]
    elif fault.cause == "loss_function":
        details["scale_fell"] = engine.scale.pushed_down
    elif fault.cause == "learning_rate":
        details["lr"] = stop.evidence["lr"]
    return replace(fault, details={**fault.details, **details})


def _write_files(engine: "Engine", step: int, fault: Fault) -> tuple[str | None, str | None]:
    writer, ranks = engine.recorder.writer, engine.meter.ranks
    # Only the first rank's log folder counts, and the others must not wait for it in vain.
    folder = ranks.gather(None if writer is None else writer.path.parent)[0]
    if folder is None or fault.cause == "initial_state" or not engine.state.optimizers:
        return None, None
    path = salvage.free_name(folder, f"autoguard-step{step}", ".ckpt", ranks)
    save = _save_plain if engine.save_checkpoint is None else _save_by_framework
    checkpoint = salvage.attempt(lambda: save(engine, path), path)
    batch = None
    if engine.inspector.offending_batch is not None and ranks.rank == fault.details.get("rank", 0):
        batch = salvage.save(engine.inspector.offending_batch, path.with_suffix(".batch.pt"))
    # This also holds every rank until the files are whole: a launcher kills all when one exits.
    written = ranks.gather((checkpoint, batch))
    return checkpoint or written[0][0], next((b for _, b in written if b), None)


def _save_by_framework(engine: "Engine", path: Path) -> Path | str | None:
    assert engine.save_checkpoint is not None
    for optimizer in engine.state.optimizers:
        # Back at step 0 there is no optimizer state, and without it FSDP cannot load a checkpoint.
        if not optimizer.state and shards.is_sharded(parameters_of(optimizer)):
            _make_state(optimizer)
    return engine.save_checkpoint(path)


def _make_state(optimizer: Optimizer) -> None:
    """One step with no gradient and no rate, as torch's distributed checkpoint takes."""
    for param in parameters_of(optimizer):
        param.grad = torch.zeros_like(param) if param.requires_grad else None
    unguarded = partial(type(optimizer).step, optimizer)
    with_scaled_rates(optimizer, [0.0] * len(optimizer.param_groups), unguarded)
    optimizer.zero_grad()


def _save_plain(engine: "Engine", path: Path) -> str | None:
    state, ranks = engine.state, engine.meter.ranks
    zero = shards.loaded_class("torch.distributed.optim", "ZeroRedundancyOptimizer")
    for optimizer in state.optimizers:
        if isinstance(optimizer, zero):
            optimizer.consolidate_state_dict()
    if shards.is_sharded(state.weights):
        path = path.with_suffix(f".rank{ranks.rank}.ckpt")
    elif ranks.rank:
        return None
    content: dict[str, Any] = (
        {} if state.models else {"parameters": [w.data for w in state.weights]}
    )
    for index, model in enumerate(state.models):
        content[f"model_{index}" if index else "model"] = model.state_dict()
    for index, optimizer in enumerate(state.optimizers):
        saved = {**optimizer.state_dict(), "autoguard": engine.state_dict()}
        content[f"optimizer_{index}" if index else "optimizer"] = saved
    if state.extras:
        content["extras"] = {name: extra.state_dict() for name, extra in state.extras.items()}
    if engine.scale.scaler is not None:
        content["scaler"] = engine.scale.scaler.state_dict()
    return salvage.save(content, path)
