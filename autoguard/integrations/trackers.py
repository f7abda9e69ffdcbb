"""Sends the decisions as text to an experiment tracker, through the client that a trainer holds.

Each call gives the whole journal, as the trackers show only the last text under a name.
"""

import sys
from typing import Any

TAG = "autoguard/decisions"


def to_tensorboard(writer: Any, lines: list[str], step: int) -> None:
    # Indented, or a module's name would be read as Markdown.
    writer.add_text(TAG, "\n".join(f"    {line}" for line in lines), step)


def to_wandb(run: Any, lines: list[str]) -> None:
    table = sys.modules["wandb"].Table(columns=["decision"], data=[[line] for line in lines])
    run.log({TAG: table}, commit=False)  # the trainer's next log commits it, at its own step


def to_mlflow(log_text: Any, lines: list[str], first_step: int) -> None:
    """A file for each start, so that a resumed run keeps the earlier ones."""
    log_text("\n".join(lines) + "\n", f"{TAG}-from-step-{first_step}.txt")
