"""Builds one run's figure: a strip of decisions above panels that share its step axis."""

import html
import math
import statistics
import textwrap
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, TypeVar

import plotly.graph_objects as go

from autoguard.record.evidence import is_notice
from autoguard.record.lineage import discarded_stretches
from autoguard.record.segments import Segment
from autoguard.record.text import number, printable
from autoguard.record.types import Decision, Metrics
from autoguard.record.writer import CONTEXT

Point = tuple[int, float]  # step, value; the value is NaN where the line has a gap
T = TypeVar("T")

# Limits that keep zooming smooth in a browser.
MAX_POINTS = 10_000  # of one series
MAX_MARKS = 2_000  # of one action
MAX_SHAPES = 200  # of one sort

LOG_SPAN = 10  # a loss this many times its median would flatten the rest of a linear axis
FLAT = 1e-6  # relative; a series that varies less is a constant, up to rounding
HOVER_COLUMNS = 60
LANE_PIXELS = 20
GAP_PIXELS = 32  # above each panel; holds its title
MARGIN = {"l": 104, "r": 12, "t": 8, "b": 44}

INK, GRID, MUTED, RED = "#1f2933", "#e9edf1", "#8793a1", "#c62f3b"
DISCARDED, RESTORED = "rgba(198,47,59,0.12)", "rgba(135,147,161,0.16)"

# From the lightest remedy to the heaviest, which is also the order of the lanes.
MARKS = {
    "notice": (MUTED, "circle-open"),
    "warn": ("#c98a00", "triangle-up"),
    "clip": ("#12858c", "circle"),
    "tighten_clip": ("#12858c", "triangle-down"),
    "loosen_clip": ("#12858c", "triangle-up"),
    "skip": ("#d9662b", "x"),
    "rescale": ("#d9662b", "square-open"),
    "lower_lr": ("#7449b8", "triangle-down"),
    "rollback": (RED, "triangle-left"),
    "undo_rollback": ("#2563b8", "triangle-right"),
    "rebaseline": ("#2563b8", "diamond"),
    "relax": ("#23854f", "triangle-up"),
    "stop": (INK, "octagon"),
}
UNKNOWN_MARK = (MUTED, "diamond-open")
LINED_ACTIONS = ("lower_lr", "rollback", "rebaseline", "stop")  # drawn across all panels


@dataclass(frozen=True)
class Series:
    field: str  # of `Metrics`
    name: str
    color: str
    dash: str = "solid"


@dataclass(frozen=True)
class Panel:
    title: str
    pixels: int
    scale: str  # "log", "auto" (log if there are large spikes) or "unit" (0 to 1)
    series: tuple[Series, ...]


PANELS = (
    Panel("Loss", 170, "auto", (Series("loss", "loss", "#2563b8"),)),
    Panel(
        "Gradient norm",
        130,
        "log",
        (Series("grad_norm", "norm", "#12858c"), Series("clip_norm", "clip norm", INK, "dot")),
    ),
    Panel("Divergence risk", 70, "unit", (Series("risk", "risk", "#d9662b"),)),
    Panel("Effective learning rate", 80, "auto", (Series("lr", "rate", "#7449b8"),)),
)


def build_figure(run: Sequence[Segment], metrics: Sequence[Metrics]) -> dict[str, Any] | None:
    """Return the figure as JSON types, or None if there is nothing to draw.

    `metrics` are this run's, sorted by segment and step.
    """
    decisions = [decision for segment in run for decision in segment.decisions]
    rows: list[tuple[str, int, dict[str, Any], list[go.Scatter]]] = []
    if decisions:
        marks = _mark_traces(decisions)
        lanes = {
            "tickvals": list(range(len(marks))),
            "ticktext": [trace.name for trace in marks],
            "range": [len(marks) - 0.4, -0.6],
            "fixedrange": True,
        }
        rows.append(("Decisions", LANE_PIXELS * len(marks) + 4, lanes, marks))
    detailed = _steps_in_detail(decisions)
    for panel in PANELS:
        if traces := _panel_traces(panel, metrics, detailed):
            rows.append((panel.title, panel.pixels, _value_axis(panel, traces), traces))
    if not rows:
        return None

    figure = go.Figure(layout=_layout(len(rows)))
    height = top = sum(pixels + GAP_PIXELS for _, pixels, _, _ in rows)
    for index, (title, pixels, axis, traces) in enumerate(rows, start=1):
        top -= GAP_PIXELS
        domain = [(top - pixels) / height, top / height]
        style = {"domain": domain, "gridcolor": GRID, "zeroline": False}
        figure.update_layout({f"yaxis{index}": {**style, **axis}})
        figure.add_traces([trace.update(yaxis=f"y{index}") for trace in traces])
        figure.add_annotation(_title(title, axis, top / height))
        top -= pixels
    figure.update_layout(height=height + MARGIN["t"] + MARGIN["b"], shapes=_shapes(run, metrics))
    return dict(figure.to_plotly_json())


def _layout(rows: int) -> dict[str, Any]:
    return {
        "template": "none",
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": INK},
        "margin": MARGIN,
        "showlegend": False,
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": INK}},
        # One axis for all panels, so that they cannot fall out of step.
        "xaxis": {
            "anchor": "y" if rows == 1 else f"y{rows}",
            "title": {"text": "step", "standoff": 6},
            "gridcolor": GRID,
            "zeroline": False,
            "showspikes": True,
            "spikemode": "across",
            "spikethickness": 1,
            "spikecolor": MUTED,
        },
    }


def _title(title: str, axis: dict[str, Any], y: float) -> dict[str, Any]:
    scale = " (log scale)" if axis.get("type") == "log" else ""
    place = {"xref": "paper", "yref": "paper", "x": 0, "y": y, "yanchor": "bottom"}
    return {"text": f"<b>{title}</b>{scale}", "showarrow": False, "xanchor": "left", **place}


def _mark_traces(decisions: Sequence[Decision]) -> list[go.Scatter]:
    lanes: dict[str, list[Decision]] = {action: [] for action in MARKS}
    for decision in decisions:
        lanes.setdefault("notice" if is_notice(decision) else decision.action, []).append(decision)
    traces: list[go.Scatter] = []
    for action, lane in lanes.items():
        if shown := spread(lane, MAX_MARKS):
            color, symbol = MARKS.get(action, UNKNOWN_MARK)
            trace = go.Scatter(
                name=_escape(action),
                x=[decision.step for decision in shown],
                y=[len(traces)] * len(shown),
                mode="markers",
                marker={"color": color, "symbol": symbol, "size": 10},
                hovertext=[_hover(decision) for decision in shown],
                hoverinfo="text",
            )
            traces.append(trace)
    return traces


def _hover(decision: Decision) -> str:
    remark = "" if decision.applied else " (not applied)"
    lines = textwrap.wrap(decision.message, HOVER_COLUMNS, max_lines=8)
    head = f"<b>step {decision.step:,}: {_escape(decision.action)}</b>{remark}"
    return "<br>".join([head, *map(_escape, lines)])


def _escape(text: str) -> str:
    """Plotly reads tags in every label and hover text, links included."""
    return html.escape(printable(text), quote=False)


def _steps_in_detail(decisions: Sequence[Decision]) -> set[int]:
    """The steps around heavy decisions, where people zoom in, escape the downsampling."""
    heavy = sorted({d.step for d in decisions if d.action in LINED_ACTIONS})
    centres = spread(heavy, MAX_POINTS // (2 * CONTEXT))
    return {step for centre in centres for step in range(centre - CONTEXT, centre + CONTEXT)}


def _panel_traces(panel: Panel, metrics: Sequence[Metrics], detailed: set[int]) -> list[go.Scatter]:
    segments = [list(rows) for _, rows in groupby(metrics, key=lambda row: row.segment)]
    traces, bad_steps, top = [], [], -math.inf
    for series in panel.series:
        for rows, following in zip(segments, [*segments[1:], None], strict=False):
            values = [(row.step, getattr(row, series.field)) for row in rows]
            bad_steps += [s for s, v in values if v is not None and not math.isfinite(v)]
            points = [(step, math.nan if value is None else value) for step, value in values]
            if finite := [value for _, value in points if math.isfinite(value)]:
                top = max(top, *finite)
                share = math.ceil(MAX_POINTS * len(rows) / len(metrics))
                points = keep_extremes(points, share, detailed)
                # What a resume from an older checkpoint did again is drawn pale.
                redone = following[0].step if following else math.inf
                traces += _lines(series, [p for p in points if p[0] < redone], opacity=1)
                traces += _lines(series, [p for p in points if p[0] >= redone], opacity=0.3)
    if bad_steps:
        traces.append(_non_finite_marks(spread(bad_steps, MAX_MARKS), top))
    return traces


def _lines(series: Series, points: list[Point], *, opacity: float) -> list[go.Scatter]:
    values = [value if math.isfinite(value) else None for _, value in points]
    drawn = sum(value is not None for value in values)
    if not drawn:
        return []
    trace = go.Scatter(
        name=series.name,
        x=[step for step, _ in points],
        y=values,
        mode="lines" if drawn > 1 else "markers",
        opacity=opacity,
        line={"color": series.color, "width": 1.4, "dash": series.dash},
        hovertemplate=f"step %{{x:,}}<br>{series.name} %{{y:.4~g}}<extra></extra>",
    )
    return [trace]


def _non_finite_marks(steps: list[int], top: float) -> go.Scatter:
    return go.Scatter(
        name="not finite",
        x=steps,
        y=[top if math.isfinite(top) else 1] * len(steps),
        mode="markers",
        marker={"color": RED, "symbol": "x-thin-open", "size": 8, "line": {"width": 1.5}},
        hovertemplate="step %{x:,}<br>NaN or infinite<extra></extra>",
    )


def _value_axis(panel: Panel, traces: Sequence[go.Scatter]) -> dict[str, Any]:
    if panel.scale == "unit":
        return {"range": [-0.05, 1.05], "tickvals": [0, 0.5, 1], "fixedrange": True}
    lines = [trace for trace in traces if trace.name != "not finite"]
    values = [value for trace in lines for value in trace.y if value is not None]
    if not values:
        return {"showticklabels": False}
    axis = {"exponentformat": "e", "minexponent": 3, "nticks": 5}
    if (top := values[0]) and all(math.isclose(value, top, rel_tol=FLAT) for value in values):
        # Plotly pads a constant by a whole unit, which would draw a rate of 0.003 as zero.
        labels = {"tickvals": [0, top], "ticktext": ["0", number(top)]}
        return {"range": sorted([0, min(1.5 * abs(top), 1e308) * math.copysign(1, top)]), **labels}
    positive = [value for value in values if value > 0]
    if not positive or min(values) < 0:
        return axis
    if panel.scale == "auto" and max(positive) <= LOG_SPAN * statistics.median(positive):
        return axis
    ticks = _log_ticks(min(positive), max(positive))
    return {"type": "log", "tickvals": ticks, "ticktext": [number(tick) for tick in ticks]}


def _log_ticks(low: float, high: float) -> list[float]:
    """Plotly's own ticks label 2 and 5 of every decade with the bare digit, which misleads."""
    decades = range(
        max(math.floor(math.log10(low)), -300), min(math.floor(math.log10(high)), 300) + 1
    )
    if len(decades) > 2:
        return [10.0**decade for decade in decades[:: math.ceil(len(decades) / 6)]]
    return [digit * 10.0**decade for decade in decades for digit in (1, 2, 5)]


def _shapes(run: Sequence[Segment], metrics: Sequence[Metrics]) -> list[dict[str, Any]]:
    across = {"xref": "x", "yref": "paper", "y0": 0, "y1": 1, "layer": "below"}
    stretches = [stretch for segment in run for stretch in discarded_stretches(segment.decisions)]
    shapes = [
        {
            "type": "rect",
            "x0": stretch.start,
            "x1": stretch.end,
            "fillcolor": RESTORED if stretch.restored else DISCARDED,
            "line": {"width": 0},
            **across,
        }
        for stretch in spread(stretches, MAX_SHAPES)
    ]
    heavy = [d for segment in run for d in segment.decisions if d.action in LINED_ACTIONS]
    lines = [(d.step, MARKS[d.action][0], "solid") for d in spread(heavy, MAX_SHAPES)]
    starts = [next(rows).step for _, rows in groupby(metrics, key=lambda row: row.segment)]
    lines += [(step, INK, "dash") for step in spread(starts[1:], MAX_SHAPES)]
    for step, color, dash in lines:
        line = {"color": color, "width": 1, "dash": dash}
        shapes.append(
            {"type": "line", "x0": step, "x1": step, "line": line, "opacity": 0.45, **across}
        )
    return shapes


def keep_extremes(points: Sequence[Point], limit: int, keep: Container[int] = ()) -> list[Point]:
    """Return the ends, the steps in `keep`, and the lowest and highest of `limit / 2` buckets."""
    if len(points) <= limit:
        return list(points)
    width = math.ceil(2 * len(points) / limit)
    kept = {0, len(points) - 1} | {i for i, (step, _) in enumerate(points) if step in keep}
    for start in range(0, len(points), width):
        bucket = range(start, min(start + width, len(points)))
        finite = [index for index in bucket if math.isfinite(points[index][1])] or [start]
        kept.add(min(finite, key=lambda index: points[index][1]))
        kept.add(max(finite, key=lambda index: points[index][1]))
    return [points[index] for index in sorted(kept)]


def spread(items: Sequence[T], limit: int) -> list[T]:
    """Return at most `limit` items, evenly spaced, with the first and the last."""
    if len(items) <= limit:
        return list(items)
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]
