"""Gathers what the page shows of each run, and fills the template."""

import math
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from autoguard.record import evidence
from autoguard.record.advice import advise
from autoguard.record.incidents import CALM_STEPS, Incident, find_incidents
from autoguard.record.lineage import discarded_stretches
from autoguard.record.segments import Segment
from autoguard.record.text import number, printable
from autoguard.record.types import Decision, Metrics
from autoguard.record.verdict import NOTHING_RECORDED, judge
from autoguard.report.charts import MAX_MARKS, build_figure

# A page is an overview; `autoguard log` has everything.
MAX_INCIDENTS = 100
MAX_DECISIONS = 40  # listed in one incident
MAX_MODULES = 10


def render_page(title: str, runs: Sequence[Sequence[Segment]], note: str | None) -> str:
    """The page's HTML, with the latest run first."""
    environment = jinja2.Environment(
        autoescape=True,
        finalize=_show_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.from_string(_asset("page.html.j2")).render(
        title=title,
        note=note,
        runs=[_run_view(run) for run in reversed(runs)],
        empty=NOTHING_RECORDED,
        whereabouts=evidence.whereabouts,
        style=Markup(_asset("page.css")),
        script=Markup(_asset("page.js")),
        plotly=Markup(get_plotlyjs()),
    )


def _run_view(run: Sequence[Segment]) -> dict[str, Any]:
    metrics = [row for segment in run for row in sorted(segment.rows, key=lambda row: row.step)]
    decisions = [decision for segment in run for decision in segment.decisions]
    incidents = find_incidents(run)
    stops = [decision for decision in run[-1].decisions if decision.action == "stop"]
    stretches = [stretch for segment in run for stretch in discarded_stretches(segment.decisions)]
    measured = (value for row in metrics for value in (row.loss, row.grad_norm))
    return {
        "id": run[0].run_id,
        "verdict": judge(run),
        "facts": _facts(run, incidents, metrics),
        "diagnosis": evidence.diagnosis_rows(stops[0]) if stops else [],
        "advice": [note for note in advise(run).notes if note[0] != "Warning"],  # in the verdict
        "notices": list(filter(evidence.is_notice, decisions))[:MAX_DECISIONS],
        "figure": build_figure(run, metrics),
        "key": {
            "discarded": any(not stretch.restored for stretch in stretches),
            "restored": any(stretch.restored for stretch in stretches),
            "clip": any(row.clip_norm is not None for row in metrics),
            "non_finite": not all(math.isfinite(value or 0) for value in measured),
            "resumed": len(run) > 1,
        },
        "marks_thinned": max(Counter(d.action for d in decisions).values(), default=0) > MAX_MARKS,
        "modules": _module_bars(decisions),
        "incident_count": len(incidents),
        "incidents": [_incident_view(incident) for incident in _most_important(incidents)],
    }


def _facts(
    run: Sequence[Segment], incidents: Sequence[Incident], metrics: Sequence[Metrics]
) -> list[tuple[str, str]]:
    facts = []
    if (last_step := run[-1].last_step) is not None:
        facts.append(("last step", f"{last_step:,}"))
    facts.append(("incidents", f"{len(incidents):,}"))
    facts.append(("decisions", f"{sum(len(segment.decisions) for segment in run):,}"))
    facts.append(("steps lost", f"{sum(incident.cost for incident in incidents):,}"))
    if metrics and metrics[-1].loss is not None:
        facts.append(("last loss", number(metrics[-1].loss)))
    if len(run) > 1:
        facts.append(("resumes", f"{len(run) - 1:,}"))
    return facts


def _module_bars(decisions: Sequence[Decision]) -> list[dict[str, Any]]:
    modules = evidence.grown_modules(decisions)[:MAX_MODULES]
    longest = max([factor for _, factor in modules if math.isfinite(factor)] + [1])
    return [
        {
            "name": name,
            "growth": evidence.growth(factor),
            "percent": round(100 * max(factor, 0) / longest) if math.isfinite(factor) else 100,
        }
        for name, factor in modules
    ]


def _most_important(incidents: Sequence[Incident]) -> list[Incident]:
    ranked = sorted(incidents, key=lambda i: (i.outcome == "stopped", i.cost), reverse=True)
    return sorted(ranked[:MAX_INCIDENTS], key=lambda incident: incident.number)


def _incident_view(incident: Incident) -> dict[str, Any]:
    decisions, half = incident.decisions, MAX_DECISIONS // 2
    starts = [stretch.start for stretch in discarded_stretches(decisions)]
    return {
        "incident": incident,
        "rows": incident.describe(),
        "zoom": [min([incident.first_step, *starts]) - CALM_STEPS, incident.last_step + CALM_STEPS],
        "head": decisions[:half],
        "left_out": max(len(decisions) - MAX_DECISIONS, 0),
        "tail": decisions[half:][-half:],
    }


def _show_control_characters(value: Any) -> Any:
    return value if isinstance(value, Markup) else printable(value)


def _asset(name: str) -> str:
    return resources.files("autoguard.report").joinpath(name).read_text(encoding="utf-8")
