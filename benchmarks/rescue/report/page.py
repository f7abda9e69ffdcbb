"""Writes the report: one markdown file of tables, and the plot."""

from pathlib import Path

from benchmarks.rescue.contenders import ABLATIONS, AUTOGUARD
from benchmarks.rescue.report import tables
from benchmarks.rescue.report.grid import Grid
from benchmarks.rescue.report.plot import save_plot
from benchmarks.rescue.scoring import FAILURE_RISE, FAILURE_STREAK, LEVEL_WINDOW

SCORES = (
    "Each cell is the mean score, with a negative score counted as 0, and in brackets the number "
    "of seeds that passed. S marks a run that the guard stopped."
)
LEAD_TIMES = (
    "For each seed, the step of the first warning minus the step at which the unguarded run "
    "visibly fails: negative is early. A warning is any of "
    f"{', '.join(f'`{action}`' for action in tables.WARNINGS)}; the last three are heavy remedies. "
    f"A run fails at its first loss that is not finite, or exceeds its best {LEVEL_WINDOW}-step "
    f"median by the reference's whole gain, or begins {FAILURE_STREAK} in a row that exceed it by "
    f"{FAILURE_RISE:.0%} of that gain."
)
TIES = f"Mean scores within {tables.MARGIN} tie. Ties on healthy cases are left out."


def write_report(grid: Grid, directory: Path) -> None:
    main = [name for name in grid.contenders if name not in ABLATIONS]
    ours = [name for name in grid.contenders if name == AUTOGUARD or name in ABLATIONS]
    sections = {
        "Totals": [f"Seeds: {', '.join(map(str, grid.seeds))}.", tables.totals(grid, main)],
        "Failing runs": [SCORES, tables.mean_scores(grid, grid.failing, main)],
        "Healthy runs": [tables.mean_scores(grid, grid.healthy, main)],
    }
    if any(name in ABLATIONS for name in ours):
        sections["Each signal switched off"] = [
            tables.totals(grid, ours),
            tables.mean_scores(grid, grid.failing, ours),
        ]
    if AUTOGUARD in ours:
        sections["Lead times"] = [LEAD_TIMES, tables.lead_times(grid, ours)]
        sections["Where autoguard loses or ties"] = [TIES, tables.losses_and_ties(grid)]

    blocks = []
    for title, parts in sections.items():
        blocks.append(f"## {title}")
        blocks.extend(part if isinstance(part, str) else tables.render(part) for part in parts)
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "rescue.md").write_text("\n\n".join(blocks) + "\n")
    save_plot(grid, main or ours, directory / "rescue.png")
