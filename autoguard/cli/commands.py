"""The subcommands. Each sets a default `run(args)`, which returns the exit status.

This module is imported at every start, so what is slow is imported where it is used.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from autoguard.cli import export
from autoguard.cli.timeline import Selection, Timeline
from autoguard.diagnose import guide
from autoguard.record.format import InputError
from autoguard.record.reader import Record, find_logs, follow_records, read_records, typed
from autoguard.record.segments import Segments
from autoguard.record.text import count, printable
from autoguard.record.types import Decision
from autoguard.record.verdict import has_crashed, judge_last_launch
from autoguard.report import write_report

if TYPE_CHECKING:
    from autoguard.replay.read import History

# 1 is a log that cannot be read, and 2 a wrong option.
CHECK_STATUSES = {"clean": 0, "rescued": 3, "stopped": 4, "unfinished": 5, "troubled": 6}
CHECK_STATUSES |= {"unjudged": 7, "crashed": 8}

FEWEST_ROWS = 16  # for a replay to give the all-clear

CAVEAT = (
    "Replay cannot know how the run would have answered a remedy, and cannot try older weights. "
    "It says what the log shows, and what the live guard would have tried first."
)

_COLUMNS = {"step": "step", "loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}


def add_commands(subparsers: Any) -> None:
    for add in (_add_log, _add_report, _add_replay, _add_explain):
        add(subparsers)


def _add_log(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "log",
        help="print a run's incidents and decisions",
        description="Print a run's decisions, grouped into incidents.",
    )
    _add_path(parser)
    parser.add_argument(
        "--action",
        action="extend",
        type=_actions,
        default=[],
        help="show only these actions, such as skip,rollback; may be repeated",
    )
    parser.add_argument(
        "--step",
        type=_steps,
        metavar="RANGE",
        help="show only these steps: 400, 400:500 (both included), 400: or :500",
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="keep printing until the run ends, or Ctrl-C"
    )
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print one JSON object a line")
    formats.add_argument("--csv", action="store_true", help="print CSV with a header")
    for flag, printer, text in (
        ("--advice", export.print_advice, "print the advice for the next run as JSON"),
        ("--schedule", export.print_schedule, "print the learning rates really used, as CSV"),
    ):
        formats.add_argument(flag, dest="print_run", action="store_const", const=printer, help=text)
    statuses = ", ".join(f"{code} {status}" for status, code in CHECK_STATUSES.items())
    parser.add_argument(
        "--check", action="store_true", help=f"exit with the run's status: {statuses}"
    )
    parser.set_defaults(run=_log)


def _log(args: argparse.Namespace) -> int:
    selection = Selection(frozenset(args.action), args.step)
    records: Iterable[Record | None]
    if args.follow:
        records = _until_the_run_ends(follow_records(args.path, args.run_id))
    else:  # read to the end first: a script must not get half of a damaged log
        records = list(read_records(args.path, args.run_id))
    segments = Segments()
    timeline = None if args.json or args.csv or args.print_run else Timeline(segments, selection)
    print_decision = export.print_csv if args.csv else export.print_json
    if args.csv:
        export.print_csv_header()
    for record in records:
        if record is None:
            if timeline:
                timeline.print_new()
            sys.stdout.flush()
            continue
        segments.add(record)
        listed = (args.json or args.csv) and record["kind"] == "decision"
        if listed and (decision := typed(Decision, record)) in selection:
            print_decision(decision)
    if timeline:
        timeline.print_rest()
    if (runs := segments.by_run()) and args.print_run:
        args.print_run(runs[-1])
    if not args.check:
        return 0
    verdict = judge_last_launch(runs)
    _print(sys.stdout if timeline else sys.stderr, "", f"{verdict.status}: {verdict.headline}.")
    return CHECK_STATUSES[verdict.status]


def _until_the_run_ends(records: Iterable[Record | None]) -> Iterator[Record | None]:
    """Pass on the records, with one None after each burst of them.

    An interrupted run is waited for, since a scheduler may resume it.
    """
    ended, fresh = False, True
    for record in records:
        if record is not None:
            if record["kind"] in ("start", "summary"):
                ended = record.get("outcome") in ("finished", "stopped") or has_crashed(record)
            fresh = True
            yield record
        elif ended:
            return
        elif fresh:
            fresh = False
            yield None


def _actions(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _steps(text: str) -> range:
    match = re.fullmatch(r"(\d*)([:-]?)(\d*)", text.strip())
    if match is None or not (match[1] or match[3]) or text.strip().startswith("-"):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 400, 400:500, 400: or :500")
    first, last = match[1], match[3] if match[2] else match[1]
    steps = range(int(first or 0), int(last) + 1 if last else sys.maxsize)
    if not steps:
        raise argparse.ArgumentTypeError(f"{text!r} ends before it starts")
    return steps


def _add_report(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "report",
        help="write a page with charts of a run",
        description="Write one HTML page, with a verdict and charts, that works offline.",
    )
    _add_path(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("report.html"),
        metavar="FILE",
        help="the page to write (default: %(default)s)",
    )
    parser.set_defaults(run=_report)


def _report(args: argparse.Namespace) -> int:
    logs = find_logs(args.path, args.run_id)
    _refuse_to_overwrite(args.output, logs)
    segments = Segments.of(read_records(args.path, args.run_id))
    note = None
    if any(run[-1].summary is None for run in segments.by_run()[-1:]):
        note = "The log has no summary yet: the run is still going, or it was killed."
    write_report(args.output, str(logs[0] if len(logs) == 1 else args.path), segments, note)
    print(f"Wrote {printable(args.output)}")
    return 0


def _add_replay(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="show what the guard would have done to a past run",
        description="Run the guard over the log of a past run, and show what it would have done.",
        epilog=CAVEAT,
    )
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="console output, CSV, JSON Lines, trainer_state.json, TensorBoard events, or a folder",
    )
    columns = parser.add_argument_group(
        "columns", "Found by their usual names. Give a name to override, or 'none' to do without."
    )
    for field, title in _COLUMNS.items():
        columns.add_argument("--" + field.replace("_", "-"), metavar="NAME", help=f"the {title}")
    parser.add_argument(
        "--sensitivity",
        type=_positive,
        default=1.0,
        metavar="X",
        help="as in GuardConfig: higher acts sooner (default: %(default)s)",
    )
    parser.add_argument(
        "--json", action="store_true", help="print one decision a line; the rest goes to stderr"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="HTML", help="also write a page with charts"
    )
    parser.set_defaults(run=_replay)


def _replay(args: argparse.Namespace) -> int:
    from autoguard.config import GuardConfig
    from autoguard.replay.read import read_history
    from autoguard.replay.run import replay

    if args.output:
        _refuse_to_overwrite(args.output, [args.file])
    remarks = sys.stderr if args.json else sys.stdout
    history = read_history(args.file, **{field: getattr(args, field) for field in _COLUMNS})
    account = _describe(history)
    _print(remarks, *account, "")

    config = GuardConfig(sensitivity=args.sensitivity)
    with_metrics = bool(args.output or not args.json)
    decisions, metrics = replay(history.points, config, with_metrics=with_metrics)
    segments = Segments.of([*metrics, *decisions])
    if args.json:
        for decision in decisions:
            export.print_json(decision)
    else:
        timeline = Timeline(segments, Selection())
        if len(history.points) < FEWEST_ROWS:
            timeline.print_rest("the log is too short to judge")
        else:
            timeline.print_rest()
        print()
    _print(remarks, CAVEAT)
    if args.output:
        write_report(args.output, f"Replay of {args.file}", segments, " ".join([CAVEAT, *account]))
        _print(remarks, f"Wrote {args.output}")
    return 0


def _describe(history: "History") -> list[str]:
    points = history.points
    sources = ", ".join(f"{_COLUMNS[field]} from '{n}'" for field, n in history.columns.items())
    lines = [
        f"Read {count(len(points), 'logged step')}, {points[0].step} to {points[-1].step}: "
        f"{sources}."
    ]
    lines += [
        f"Note: Without a {_COLUMNS[field]}, replay sees less than the guard does in training."
        for field in ("loss", "grad_norm")
        if field not in history.columns
    ]
    return lines + [f"Note: {note}" for note in history.notes]


def _print(stream: TextIO, *lines: str) -> None:
    for line in lines:
        print(printable(line), file=stream)


def _positive(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return number


def _add_explain(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "explain",
        help="explain an action, a reason, a status or a cause",
        description="Explain a name that the log or a diagnosis shows, or list the names.",
    )
    parser.add_argument("cause", nargs="?", metavar="NAME", help="such as rollback or bad_input")
    parser.set_defaults(run=_explain)


def _explain(args: argparse.Namespace) -> int:
    print("\n".join(guide.names()) if args.cause is None else guide.section_text(args.cause))
    return 0


def _add_path(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a log, or the folder of a run")
    parser.add_argument(
        "--run", dest="run_id", metavar="ID", help="read only this run, where PATH holds several"
    )


def _refuse_to_overwrite(output: Path, logs: Sequence[Path]) -> None:
    if output.exists() and any(map(output.samefile, logs)):
        raise InputError(f"{output}: this is the log itself; give -o another name")
