"""The report: one self-contained page about a run. It needs the `report` extra."""

from pathlib import Path

from autoguard.record.format import InputError
from autoguard.record.segments import Segments

__all__ = ["write_report"]


def write_report(output: Path, title: str, segments: Segments, note: str | None = None) -> None:
    """Writes or replaces the page. `note` is a remark to show under the verdict."""
    try:
        from autoguard.report.page import render_page
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in ("plotly", "jinja2", "markupsafe"):
            raise
        raise InputError(
            "the report needs plotly and jinja2, the `report` extra: "
            "run `pip install plotly jinja2`, or `pip install '.[report]'` in a clone"
        ) from error
    page = render_page(title, segments.by_run(), note)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
