"""The command line."""

import argparse
import sys
from pathlib import Path

from benchmarks.rescue.cases import CASES, FAILING, HEALTHY
from benchmarks.rescue.contenders import ABLATIONS, CONTENDERS, PEERS
from benchmarks.rescue.report import tables
from benchmarks.rescue.report.grid import Grid
from benchmarks.rescue.runner import HELD_OUT_SEEDS, TUNING_SEEDS, run_grid
from benchmarks.rescue.scoring import Result

GROUPS = {
    "failing": [case.name for case in FAILING],
    "healthy": [case.name for case in HEALTHY],
    "peers": list(PEERS),
    "ablations": list(ABLATIONS),
}
MOST_SCORES_IN_A_ROW = 12  # past this, the terminal gets means


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rescue", description="Compare guards on real training runs."
    )
    for flag, choices in {
        "--cases": ["failing", "healthy", *CASES],
        "--contenders": ["peers", "ablations", *CONTENDERS],
    }.items():
        parser.add_argument(
            flag,
            nargs="+",
            choices=choices,
            default=choices[2:],
            metavar="NAME",
            help=f"any of {', '.join(choices)} (default: all)",
        )
    parser.add_argument(
        "--seeds",
        nargs="+",
        type=int,
        default=HELD_OUT_SEEDS,
        help=f"default: the held-out {HELD_OUT_SEEDS}; tune only on {TUNING_SEEDS}",
    )
    parser.add_argument("--workers", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--verbose", action="store_true", help="print autoguard's decisions")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write tables and a plot here")
    return parser.parse_args()


def expand(names: list[str]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in GROUPS.get(name, [name])))


def show_progress(result: Result, verbose: bool) -> None:
    line = f"{result.case.name} {result.contender} seed {result.seed}"
    line += f": {tables.marked_score(result)} in {result.run.seconds:.1f} s"
    if not verbose:
        if sys.stderr.isatty():
            print(f"\033[K{line}", end="\r", file=sys.stderr)
        return
    if not result.case.healthy:
        line += f"; unguarded fails at step {result.failure_step}"
    print(line, flush=True)
    for each in result.run.decisions:
        print(f"  {each.step:4} {each.action} ({each.reason}): {each.message}")


def main() -> None:
    args = parse_arguments()
    results = []
    for result in run_grid(expand(args.cases), expand(args.contenders), args.seeds, args.workers):
        show_progress(result, args.verbose)
        results.append(result)
    grid = Grid(results)
    if len(grid.contenders) * len(grid.seeds) <= MOST_SCORES_IN_A_ROW:
        print(tables.render(tables.seed_scores(grid)), tables.LEGEND, sep="\n")
    else:
        print(tables.render(tables.mean_scores(grid, grid.cases, grid.contenders)))
    print("\n" + tables.render(tables.totals(grid, grid.contenders)))
    if args.report:
        from benchmarks.rescue.report.page import write_report  # matplotlib is slow to import

        write_report(grid, args.report)


if __name__ == "__main__":
    main()
