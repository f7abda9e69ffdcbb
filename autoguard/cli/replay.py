"""`autoguard replay`: what the guard would have done to a past run."""

import argparse
import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from autoguard.cli.export import print_json
from autoguard.cli.timeline import print_timeline
from autoguard.record.format import InputError
from autoguard.record.text import count, printable
from autoguard.report import write_report

if TYPE_CHECKING:
    from autoguard.replay.history import History

CAVEAT = (
    "Replay cannot know how the run would have answered a remedy. It shows each incident up to "
    "its first heavy remedy, then takes the run as it went for the new baseline and reads on."
)

_COLUMNS = {
    "step": "step",
    "loss": "loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
}


def add_parser(subparsers: Any) -> None:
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
        help="CSV, TSV, JSON Lines, trainer_state.json, or a TensorBoard event file or folder",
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
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from autoguard.config import GuardConfig
    from autoguard.replay.read import read_history
    from autoguard.replay.run import replay

    if args.output and args.output.exists() and args.output.samefile(args.file):
        raise InputError(f"{args.output}: this is the log itself; give -o another name")
    remarks = sys.stderr if args.json else sys.stdout
    history = read_history(args.file, **{field: getattr(args, field) for field in _COLUMNS})
    account = _describe(history)
    _print(remarks, *account, "")

    config = GuardConfig(sensitivity=args.sensitivity)
    decisions, metrics = replay(history.points, config, with_metrics=bool(args.output))
    if args.json:
        for decision in decisions:
            print_json(decision)
    else:
        print_timeline(decisions)
        print()
    _print(remarks, CAVEAT)
    if args.output:
        note = " ".join([CAVEAT, *account])
        title = f"Replay of {args.file}"
        write_report(args.output, title=title, decisions=decisions, metrics=metrics, note=note)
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
