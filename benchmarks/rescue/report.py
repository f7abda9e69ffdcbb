"""Turns results into tables, lines for the terminal, JSON and a plot."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median

from benchmarks.rescue.contenders import OURS, UNGUARDED
from benchmarks.rescue.kinds import LONG
from benchmarks.rescue.scoring import HIGH_RISK, RESCUED, UNHARMED, Result

Table = list[list[str]]  # the header first
Measure = Callable[[list[Result]], str]  # of one contender's results

LEAD = 10  # steps by which a high risk must come before the failure
LEAD_NOTE = (
    f"A lead is the number of steps from the first risk of {HIGH_RISK} after the fault began to "
    "the step at which the unguarded run's loss visibly fails. A run whose loss never visibly "
    "fails is left out."
)


def _group(results: Iterable[Result], key: Callable[[Result], str]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def _share(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)} ({fmean(flags):.0%})" if flags else ""


def _healthy(results: list[Result]) -> list[Result]:
    return [result for result in results if result.case.healthy]


def _failing(results: list[Result]) -> list[Result]:
    return [result for result in results if not result.case.healthy]


def _gradual(results: list[Result]) -> list[Result]:
    visible = (each for each in results if each.case.gradual and each.draw.failure_step is not None)
    return [result for result in visible if result.run.curve.risk]


def _rescued(results: list[Result]) -> str:
    return _share(result.passed for result in _failing(results))


def _mean_score(results: list[Result]) -> str:
    scores = [min(max(result.score, 0.0), 1.0) for result in _failing(results)]
    return f"{fmean(scores):.2f}" if scores else ""


def _discarded(results: list[Result]) -> str:
    """Only our guard says how many."""
    ours = [each for each in _failing(results) if each.contender in OURS]
    steps = [sum(decision.discarded for decision in each.run.decisions) for each in ours]
    return f"{fmean(steps):.0f}" if steps else ""


def _foreseen(results: list[Result]) -> str:
    leads = [-math.inf if each.lead is None else each.lead for each in _gradual(results)]
    if not leads:
        return ""
    middle = f"{median(leads):.0f}" if math.isfinite(median(leads)) else "none"
    return f"{_share(lead >= LEAD for lead in leads)}, median {middle}"


def _extra_passes(results: list[Result], data_changes: bool) -> str:
    shares = [
        result.run.recomputes / result.case.job.steps
        for result in _healthy(results)
        if result.case.job.steps >= LONG and result.case.data_changes == data_changes
    ]
    return f"{fmean(shares):.1%}, most {max(shares):.1%}, of {len(shares)}" if shares else ""


def _false_alarms(results: list[Result]) -> str:
    high = [risk >= HIGH_RISK for result in _healthy(results) for risk in result.run.curve.risk]
    return f"{fmean(high):.2%}" if high else ""


def _statuses(results: list[Result], counts: Callable[[Result], bool]) -> str:
    return _share(counts(result) for result in results if result.run.status)


def _is_true(result: Result) -> bool:
    return result.run.status in result.true_statuses


def _comforts(result: Result) -> bool:
    return result.run.status in ("clean", "rescued") and result.true_statuses == {"troubled"}


TOTALS: dict[str, Measure] = {
    "healthy runs stopped": lambda rs: _share(r.run.stopped for r in _healthy(rs)),
    f"healthy runs that score {UNHARMED}": lambda rs: _share(r.passed for r in _healthy(rs)),
    "healthy runs bit-identical": lambda rs: _share(r.identical for r in _healthy(rs)),
    f"failing runs that score {RESCUED}": _rescued,
    "their mean score, each between 0 and 1": _mean_score,
    "the steps that rollbacks discarded, on average": _discarded,
    "those that end worse than unguarded": lambda rs: _share(r.is_worse for r in _failing(rs)),
    f"extra passes in {LONG:,}+ steps, steady data": lambda rs: _extra_passes(rs, False),
    f"extra passes in {LONG:,}+ steps, changing data": lambda rs: _extra_passes(rs, True),
    f"gradual failures with a lead of {LEAD} steps": _foreseen,
    f"healthy steps with a risk of {HIGH_RISK}": _false_alarms,
    "statuses that are true": lambda rs: _statuses(rs, _is_true),
    "statuses that withhold judgement": lambda rs: _statuses(
        rs, lambda r: r.run.status == "unjudged"
    ),
    "statuses that call a failed run well": lambda rs: _statuses(rs, _comforts),
}


def _table(title: str, rows: dict[str, tuple[list[Result], Measure]], names: list[str]) -> Table:
    table = [[title, *names]]
    for label, (results, measure) in rows.items():
        cells = [measure([each for each in results if each.contender == name]) for name in names]
        if any(cells):
            table.append([label, *cells])
    return table


def tables(results: list[Result]) -> dict[str, Table]:
    """By title. A table that has no rows is left out."""
    names = list(_group(results, lambda result: result.contender))
    kinds = _group(results, lambda result: result.case.kind)
    families = _group(results, lambda result: result.case.family)

    def unharmed(group: list[Result]) -> str:
        return _share(result.passed for result in _healthy(group))

    def by(title: str, groups: dict[str, list[Result]], measure: Measure) -> Table:
        return _table(title, {label: (group, measure) for label, group in groups.items()}, names)

    found = {
        "Totals": _table("measure", {k: (results, f) for k, f in TOTALS.items()}, names),
        "Failing runs rescued": by("kind", kinds, _rescued),
        "Healthy runs unharmed": by("kind", kinds, unharmed),
        f"Gradual failures with a lead of {LEAD} steps": by("family", families, _foreseen),
    }
    return {title: table for title, table in found.items() if len(table) > 1}


def render(table: Table) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = table
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _outcome(result: Result) -> str:
    if not result.case.healthy:
        return "rescued" if result.passed else "LOST"
    if not result.passed:
        return "HARMED"
    return "identical" if result.identical else "changed"


def describe(result: Result) -> str:
    """One line: the outcome, the draw, and each action with its count and its first step."""
    case, run = result.case, result.run
    parts = [f"{_outcome(result):9} {result.contender} {case}: {max(result.score, 0):.3f}"]
    if not case.healthy:
        parts.append(f"fails at {result.draw.failure_step}")
    if run.status:
        parts.append(f"said {run.status}")
    steps = defaultdict(list)
    for decision in run.decisions:
        steps[decision.action].append(decision.step)
    if steps:
        parts.append(" ".join(f"{action}*{len(at)}@{at[0]}" for action, at in steps.items()))
    return "; ".join(parts)


def summary(results: list[Result]) -> str:
    """For the terminal: our draws that went wrong, then the tables, with the totals last."""
    ours = [result for result in results if result.contender in OURS]
    wrong = [each for each in ours if _outcome(each) not in ("rescued", "identical")]
    wrong.sort(key=lambda result: (result.contender, _outcome(result)))
    blocks = ["\n".join(map(describe, wrong))]
    for title, table in reversed(tables(results).items()):
        # The lines above already name each harmed draw.
        if not (ours and title.startswith("Healthy")):
            blocks.append(f"{title}\n{render(table)}")
    return "\n\n".join(filter(None, blocks))


def write_json(results: Sequence[Result], path: Path) -> None:
    def row(result: Result) -> dict[str, object]:
        case, job, run = result.case, result.case.job, result.run
        return {
            **{name: getattr(case, name) for name in ("index", "kind", "family", "healthy")},
            **{name: getattr(case, name) for name in ("data_changes", "gradual")},
            **{name: getattr(case, name) for name in ("sound_rate", "peak_rate")},
            **{name: getattr(job, name) for name in ("optimizer", "steps", "clip")},
            **{name: getattr(result, name) for name in ("contender", "score", "passed")},
            **{name: getattr(result, name) for name in ("identical", "lead")},
            **{name: getattr(run, name) for name in ("stopped", "status", "recomputes", "seconds")},
            "failure_step": result.draw.failure_step,
            "risk": [round(risk, 3) for risk in run.curve.risk],
            "decisions": [asdict(decision) for decision in run.decisions],
        }

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([row(result) for result in results]))


def write_report(results: list[Result], pool: str, directory: Path) -> None:
    blocks = [f"Pool: `{pool}`."]
    for title, table in tables(results).items():
        blocks += [f"## {title}", render(table)]
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "rescue.md").write_text("\n\n".join([*blocks, LEAD_NOTE]) + "\n")
    _save_plot(results, directory / "rescue.png")


def _save_plot(results: list[Result], path: Path) -> None:
    """One cell for each kind and contender."""
    from matplotlib.figure import Figure  # slow to import

    names = list(_group(results, lambda result: result.contender))
    groups = {"Failing runs": _failing(results), "Healthy runs": _healthy(results)}
    panels = {title: _group(rs, lambda r: r.case.kind) for title, rs in groups.items() if rs}
    height = 2 + 0.25 * max(map(len, panels.values()))
    figure = Figure(figsize=(6 * len(panels), height), layout="constrained")
    figure.suptitle("Mean score, counting a negative one as 0. Bold: every draw passed.")
    labels = ["unguarded" if name == UNGUARDED else name for name in names]
    for index, (title, kinds) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), index, title=title)
        cells = [_group(group, lambda r: r.contender) for group in kinds.values()]
        means = [[fmean(max(r.score, 0) for r in row[name]) for name in names] for row in cells]
        # Wider than the scores, so that black text stays legible at both ends of the scale.
        axes.imshow(means, cmap="RdYlBu", vmin=-0.1, vmax=1.3, aspect="auto")
        axes.set_xticks(range(len(names)), labels, rotation=30, ha="right")
        axes.set_yticks(range(len(kinds)), list(kinds))
        for y, row in enumerate(cells):
            for x, name in enumerate(names):
                weight = "bold" if all(result.passed for result in row[name]) else "normal"
                axes.text(
                    x, y, f"{means[y][x]:.2f}", size=9, ha="center", va="center", weight=weight
                )
    figure.savefig(path, dpi=110)
