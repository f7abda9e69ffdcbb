"""The tables, as rows of text with the header first."""

from collections.abc import Collection, Sequence

from benchmarks.rescue.cases import Case
from benchmarks.rescue.contenders import AUTOGUARD, PEERS, UNGUARDED
from benchmarks.rescue.report.grid import Grid
from benchmarks.rescue.scoring import RESCUED, UNHARMED, Result

Table = list[list[str]]

MARGIN = 0.02  # mean scores this close are a tie
HEAVY_REMEDIES = ("lower_lr", "rollback", "stop")
WARNINGS = ("warn", "tighten_clip", *HEAVY_REMEDIES)  # a lone clip or skip predicts nothing
LEGEND = "Marks: ! missed its threshold, S stopped by the guard, = bit-identical to unguarded."


def render(table: Table) -> str:
    """Markdown, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    header, *rows = table
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def marked_score(result: Result) -> str:
    marks = {
        "!": not result.passed,
        "S": result.run.stopped,
        "=": result.identical and result.contender != UNGUARDED,
    }
    return f"{result.floored_score:.3f}" + "".join(mark for mark, shown in marks.items() if shown)


def seed_scores(grid: Grid) -> Table:
    """Every run's score: too wide for many contenders, but the view to tune by."""
    rows = [["case", *grid.contenders]]
    for case in grid.cases:
        cells = (grid.select([case], name) for name in grid.contenders)
        rows.append([case.name, *(" ".join(f"{marked_score(r):7}" for r in c) for c in cells)])
    return rows


def mean_scores(grid: Grid, cases: Sequence[Case], contenders: Sequence[str]) -> Table:
    """The mean over seeds and, in brackets, the number of seeds that passed."""

    def cell(case: Case, contender: str) -> str:
        results = grid.select([case], contender)
        stopped = " S" if any(result.run.stopped for result in results) else ""
        return f"{grid.mean(case, contender):.2f} ({sum(r.passed for r in results)}){stopped}"

    rows = [[case.name, *(cell(case, name) for name in contenders)] for case in cases]
    return [["case", *contenders], *rows]


def totals(grid: Grid, contenders: Sequence[str]) -> Table:
    steady = [case for case in grid.healthy if not case.data_changes]
    measures = {
        (f"failing runs that score {RESCUED}", "90%"): lambda name: [
            result.passed for result in grid.select(grid.failing, name)
        ],
        (f"healthy runs that score {UNHARMED}, not stopped", "all"): lambda name: [
            result.passed for result in grid.select(grid.healthy, name)
        ],
        ("healthy runs on steady data, bit-identical", "90%"): lambda name: [
            result.identical for result in grid.select(steady, name)
        ],
    }
    if _peers(grid):
        measures[f"failing cases within {MARGIN} of the best peer", "all"] = lambda name: [
            grid.mean(case, name) >= grid.mean(case, _best_peer(grid, case)) - MARGIN
            for case in grid.failing
        ]
    rows = [[*labels, *(_share(f(name)) for name in contenders)] for labels, f in measures.items()]
    return [["measure", "target", *contenders], *rows]


def lead_times(grid: Grid, contenders: Sequence[str]) -> Table:
    """For each seed: the step of the first warning, minus the step of the unguarded failure."""

    def offsets(case: Case, contender: str, actions: Collection[str]) -> str:
        return " / ".join(_offset(result, actions) for result in grid.select([case], contender))

    rows = [["case", "fails at step", *contenders, f"{AUTOGUARD}, heavy remedy"]]
    for case in grid.failing:
        steps = (result.failure_step for result in grid.select([case], AUTOGUARD))
        rows.append(
            [
                case.name,
                " / ".join("none" if step is None else str(step) for step in steps),
                *(offsets(case, name, WARNINGS) for name in contenders),
                offsets(case, AUTOGUARD, HEAVY_REMEDIES),
            ]
        )
    return rows


def losses_and_ties(grid: Grid) -> Table:
    """Healthy cases are listed only when lost, since a tie is the right outcome there."""
    rows = [["case", AUTOGUARD, "best peer", "its score", "outcome"]]
    for case in grid.cases if _peers(grid) else []:
        peer = _best_peer(grid, case)
        ours, theirs = grid.mean(case, AUTOGUARD), grid.mean(case, peer)
        loses = ours < theirs - MARGIN
        if loses or (ours <= theirs + MARGIN and not case.healthy):
            outcome = "loses" if loses else "ties"
            rows.append([case.name, f"{ours:.3f}", peer, f"{theirs:.3f}", outcome])
    return rows


def _peers(grid: Grid) -> list[str]:
    return [name for name in grid.contenders if name in PEERS]


def _best_peer(grid: Grid, case: Case) -> str:
    return max(_peers(grid), key=lambda name: grid.mean(case, name))


def _share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)}/{len(flags)} ({sum(flags) / len(flags):.0%})" if flags else ""


def _offset(result: Result, actions: Collection[str]) -> str:
    # The start-up warning about an absurd rate is no prediction.
    made = (each for each in result.run.decisions if each.reason != "absurd_lr")
    first = next((each.step for each in made if each.action in actions), None)
    failure = result.failure_step
    return "none" if first is None or failure is None else f"{first - failure:+d}"
