"""Prints decisions, advice and schedules for scripts and spreadsheets."""

import csv
import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from typing import Any

from autoguard.record.advice import advise
from autoguard.record.evidence import measure
from autoguard.record.format import encode, to_strict
from autoguard.record.lineage import Lineage
from autoguard.record.segments import Segment
from autoguard.record.text import printable
from autoguard.record.types import Decision

_FIELDS = [field.name for field in dataclasses.fields(Decision) if field.name != "evidence"]
_MEASURES = ["loss", "grad_norm", "risk"]  # the evidence that is worth a column of its own
_FORMULA_STARTS = ("=", "+", "-", "@")


def print_json(decision: Decision) -> None:
    """Print one line in the log's own format."""
    print(encode("decision", vars(decision)))


def print_csv_header() -> None:
    _print_cells([*_FIELDS, *_MEASURES, "evidence"])


def print_csv(decision: Decision) -> None:
    """Print one row, with the whole evidence as JSON in its last cell."""
    fields = [getattr(decision, name) for name in _FIELDS]
    measures = [measure(decision, name) for name in _MEASURES]
    _print_cells([*fields, *measures, json.dumps(to_strict(decision.evidence))])


def print_advice(run: Sequence[Segment]) -> None:
    advice = vars(advise(run))
    advice["notes"] = [{"topic": topic, "text": text} for topic, text in advice["notes"]]
    print(json.dumps(to_strict(advice), indent=2))


def print_schedule(run: Sequence[Segment]) -> None:
    if 0 < (first := min(segment.first_step for segment in run)) < math.inf:
        print(f"autoguard: the log lacks the steps before {first:,}", file=sys.stderr)
    _print_cells(["step", "lr"])
    for step, rate in enumerate(Lineage(run).rates()):
        _print_cells([step, rate])


def _print_cells(cells: list[Any]) -> None:
    safe = [_as_text(cell) if isinstance(cell, str) else cell for cell in cells]
    csv.writer(sys.stdout, lineterminator="\n").writerow(safe)


def _as_text(cell: str) -> str:
    """Keep a spreadsheet from running the cell as a formula."""
    cell = printable(cell)
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
