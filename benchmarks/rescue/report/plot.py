"""The plot: one cell for each case and contender."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.rescue.report.grid import Grid


def save_plot(grid: Grid, contenders: Sequence[str], path: Path) -> None:
    groups = {"Failing runs": grid.failing, "Healthy runs": grid.healthy}
    panels = {title: cases for title, cases in groups.items() if cases}
    height = 2 + 0.25 * max(map(len, panels.values()))
    figure = Figure(figsize=(6 * len(panels), height), layout="constrained")
    figure.suptitle("Mean score over seeds. Bold: every seed passed.")
    for index, (title, cases) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), index, title=title)
        means = [[grid.mean(case, name) for name in contenders] for case in cases]
        # Wider than the scores, so that black text stays legible at both ends of the scale.
        axes.imshow(means, cmap="RdYlBu", vmin=-0.1, vmax=1.3, aspect="auto")
        axes.set_xticks(range(len(contenders)), contenders, rotation=30, ha="right")
        axes.set_yticks(range(len(cases)), [case.name for case in cases])
        for row, case in enumerate(cases):
            for column, name in enumerate(contenders):
                passed = all(result.passed for result in grid.select([case], name))
                style = {"ha": "center", "va": "center", "weight": "bold" if passed else "normal"}
                axes.text(column, row, f"{means[row][column]:.2f}", size=9, **style)
    figure.savefig(path, dpi=110)
