"""`autoguard report`: a log as one self-contained web page."""

import argparse
from pathlib import Path
from typing import Any

from autoguard.record.format import InputError
from autoguard.record.locate import find_log
from autoguard.record.reader import read_records, to_decision, to_metrics
from autoguard.record.text import printable
from autoguard.report import write_report


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="write a page with charts of a run",
        description="Write one HTML page, with a verdict and charts, that works offline.",
    )
    parser.add_argument("path", metavar="PATH", help="a log, or the folder of a run")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    log = find_log(args.path)
    if args.output.exists() and args.output.samefile(log):
        raise InputError(f"{args.output}: this is the log itself; give -o another name")
    decisions, metrics, summaries = [], [], []
    unfinished = False
    for record in read_records(log):
        kind = record["kind"]
        if kind == "decision":
            decisions.append(to_decision(record))
        elif kind == "metrics":
            metrics.append(to_metrics(record))
        elif kind == "summary":
            summaries.append(record)
        if kind in ("start", "summary"):
            unfinished = kind == "start"
    write_report(
        args.output,
        title=str(log),
        decisions=decisions,
        metrics=metrics,
        summaries=summaries,
        note="The log has no summary yet: the run is still going, or it was killed."
        if unfinished
        else None,
    )
    print(f"Wrote {printable(args.output)}")
    return 0
