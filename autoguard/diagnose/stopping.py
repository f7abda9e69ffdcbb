"""Ends a run: the diagnosis, and the exception."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

from autoguard.act.salvage import Files
from autoguard.decide.plan import StopReport
from autoguard.diagnose.diagnosis import Diagnosis, Fault, TrainingDiverged
from autoguard.diagnose.explain import explain, is_empty_mean
from autoguard.diagnose.inspector import Inspector
from autoguard.diagnose.runaway import reconsider
from autoguard.record.text import describe_error, printable
from autoguard.record.types import Decision, Metrics
from autoguard.thresholds import SKIP_WINDOW

logger = logging.getLogger("autoguard")

BLAMES_DATA = ("bad_input", "outlying_batches")
SKIPS_NAMED = 50


def fault_behind(
    stop: StopReport,
    found: Fault | None,
    inspector: Inspector,
    decisions: Sequence[Decision],
    step: int,
    clipped: Iterable[Metrics],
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
    grown = reconsider(Fault("forward") if unplaced else fault, decisions, step, clipped)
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


def diagnose(
    stop: StopReport, fault: Fault, error: Exception | None, scale_fell: bool
) -> Diagnosis:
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
    words = str(diagnosis) + ("" if files[0] else "\nNo checkpoint of finite weights was written.")
    message = _report(f"autoguard stopped training at step {step}.", words, restored, files)
    return TrainingDiverged(message, diagnosis, step, restored, *files)


def _report(opening: str, diagnosis: str, restored: int | None, files: Files) -> str:
    lines, (checkpoint, batch) = [opening, *diagnosis.split("\n")], files
    if restored is not None:
        lines.append(f"The model holds its best trusted weights, from step {restored}.")
    lines += [f"Checkpoint: {checkpoint}"] if checkpoint else []
    lines += [f"Offending batch: {batch}"] if batch else []
    return "\n".join(map(printable, lines))
