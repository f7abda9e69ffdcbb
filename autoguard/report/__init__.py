"""The report: one self-contained page about a run. It needs the `report` extra."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from autoguard.record.format import InputError
from autoguard.record.types import Decision, Metrics

__all__ = ["write_report"]


def write_report(
    output: Path,
    *,
    title: str,
    decisions: Sequence[Decision],
    metrics: Sequence[Metrics],
    summaries: Sequence[Mapping[str, Any]] = (),
    note: str | None = None,
) -> None:
    """Write the page. Records with the same `run_id` share a chart.

    Args:
        output: The file to write or replace. Missing folders are created.
        title: Names the source, such as the log's path.
        decisions: In the order they were made.
        metrics: In any order. Long series are downsampled, and keep their spikes.
        summaries: The fields of the log's `summary` records.
        note: A remark to show under the verdict, such as that this is a replay.

    Raises:
        InputError: The `report` extra is not installed.
    """
    try:
        from autoguard.report.page import render_page
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in ("plotly", "jinja2", "markupsafe"):
            raise
        raise InputError(
            "the report needs plotly and jinja2, the `report` extra: "
            "run `pip install plotly jinja2`, or `pip install '.[report]'` in a clone"
        ) from error
    page = render_page(title, decisions, metrics, summaries, note)
    output = Path(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
