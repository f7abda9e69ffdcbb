"""The command line."""

import argparse
import sys
from pathlib import Path

from benchmarks.rescue import classic, kinds, report
from benchmarks.rescue.contenders import CONTENDERS, OURS, PEERS
from benchmarks.rescue.families import FAMILIES
from benchmarks.rescue.pools import POOLS, Selection
from benchmarks.rescue.runner import run_pool
from benchmarks.rescue.scoring import Result

KINDS = {kind.name for kind in kinds.FAILING + kinds.HEALTHY} | {*classic.FAILING, *classic.HEALTHY}
GROUPS = {"all": list(CONTENDERS), "ours": list(OURS), "peers": list(PEERS)}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.rescue", description="Compare guards on real training runs."
    )
    parser.add_argument(
        "--pool",
        default="quick",
        help=f"{POOLS} (default: quick)",
    )
    parser.add_argument(
        "--size", type=int, help="failing draws, and as many healthy ones (default: one a kind)"
    )
    for flag, choices, default in (
        ("--contenders", [*GROUPS, *CONTENDERS], ["ours"]),
        ("--kinds", ["failing", "healthy", "gradual", *sorted(KINDS)], []),
        ("--families", list(FAMILIES), []),
    ):
        text = f"any of {', '.join(choices)} (default: {default[0] if default else 'all'})"
        parser.add_argument(
            flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text
        )
    parser.add_argument("--indices", nargs="+", type=int, default=[], help="only these draws")
    parser.add_argument("--workers", type=int, default=1, help="processes, of one thread each")
    parser.add_argument("--verbose", action="store_true", help="print each run and its decisions")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every result here")
    parser.add_argument("--report", type=Path, metavar="DIR", help="write tables and a plot here")
    return parser


def show_progress(result: Result, verbose: bool) -> None:
    if not verbose:
        if sys.stderr.isatty():
            print(f"\033[K{result.contender} {result.case}", end="\r", file=sys.stderr)
        return
    case, job, run = result.case, result.case.job, result.run
    print(report.describe(result))
    print(f"  rate {case.sound_rate:.3g}, peak {case.peak_rate:.3g}; {job.schedule}; {job.event}")
    print(f"  {run.recomputes:g} extra passes; lead {result.lead}; {run.seconds:.1f} s")
    for each in run.decisions:
        print(f"  {each.step:4} {each.action} ({each.reason}): {each.message}")
    sys.stdout.flush()


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    try:
        selection = Selection(args.pool, args.size, args.kinds, args.families, args.indices)
    except ValueError as error:
        parser.error(str(error))
    names = dict.fromkeys(each for name in args.contenders for each in GROUPS.get(name, [name]))
    results = []
    for result in run_pool(selection, list(names), args.workers):
        show_progress(result, args.verbose)
        results.append(result)
    if not results:
        sys.exit(f"no confirmed draw of the pool {args.pool} passes the filters")
    print(report.summary(results))
    if args.json:
        report.write_json(results, args.json)
    if args.report:
        report.write_report(results, args.pool, args.report)


if __name__ == "__main__":
    main()
