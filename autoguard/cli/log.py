"""`autoguard log`: the decisions of a run, for people or for scripts."""

import argparse
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from autoguard.cli import export
from autoguard.cli.selection import Selection, parse_actions, parse_steps
from autoguard.cli.timeline import Timeline
from autoguard.record.locate import find_log
from autoguard.record.parser import Record
from autoguard.record.reader import follow_records, read_records, to_decision
from autoguard.record.segments import Segments


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "log",
        help="print a run's incidents and decisions",
        description="Print a run's decisions, grouped into incidents.",
    )
    parser.add_argument("path", metavar="PATH", help="a log, or the folder of a run")
    parser.add_argument(
        "--action",
        action="extend",
        type=parse_actions,
        default=[],
        help="show only these actions, such as skip,rollback; may be repeated",
    )
    parser.add_argument(
        "--step",
        type=parse_steps,
        metavar="RANGE",
        help="show only these steps: 400, 400:500 (both included), 400: or :500",
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the run ends, or Ctrl-C"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON object a line")
    formats.add_argument("--csv", action="store_true", help="print CSV with a header")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    log = find_log(args.path)
    selection = Selection(frozenset(args.action), args.step)
    records = _until_the_run_ends(follow_records(log)) if args.follow else read_records(log)
    if args.json or args.csv:
        if not args.follow:
            # Read to the end first: a script must not get half of a damaged log.
            records = iter([r for r in records if r is not None and r["kind"] == "decision"])
        _export(records, selection, as_csv=args.csv)
    else:
        _show(records, selection)
    return 0


def _show(records: Iterable[Record | None], selection: Selection) -> None:
    segments = Segments()
    timeline = Timeline(segments, selection)
    for record in records:
        if record is None:
            timeline.print_new()
            sys.stdout.flush()
        else:
            segments.add(record)
    timeline.print_rest()


def _export(records: Iterable[Record | None], selection: Selection, *, as_csv: bool) -> None:
    if as_csv:
        export.print_csv_header()
    print_decision = export.print_csv if as_csv else export.print_json
    for record in records:
        if record is None:
            sys.stdout.flush()
        elif record["kind"] == "decision" and (decision := to_decision(record)) in selection:
            print_decision(decision)


def _until_the_run_ends(records: Iterable[Record | None]) -> Iterator[Record | None]:
    """Pass on the records, with one None after each burst of them.

    An interrupted run is waited for, since a scheduler may resume it.
    """
    ended, fresh = False, True
    for record in records:
        if record is not None:
            if record["kind"] in ("start", "summary"):
                ended = record.get("outcome") in ("finished", "stopped")
            fresh = True
            yield record
        elif ended:
            return
        elif fresh:
            fresh = False
            yield None
