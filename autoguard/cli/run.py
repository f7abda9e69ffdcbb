"""`autoguard run`, and its settings."""

import argparse
import json
from pathlib import Path
from typing import Any

from autoguard.record.format import InputError


def add_run(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="guard a training command, without editing it",
        description="Run a command, and guard whatever it trains with torch.",
        usage="%(prog)s [options] -- COMMAND ...",
    )
    parser.add_argument("--log", type=Path, metavar="PATH", help="the file for the decisions")
    parser.add_argument("--mode", choices=("protect", "observe", "stop"), help="as in GuardConfig")
    parser.add_argument(
        "--set",
        action="append",
        type=_setting,
        default=[],
        metavar="NAME=VALUE",
        help="a setting of GuardConfig, such as max_rollbacks=4; may be repeated",
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="a JSON object of settings")
    parser.add_argument(
        "--alert",
        metavar="COMMAND",
        help="a shell command to run for each rollback, learning rate cut or stop; it gets the "
        "decision as JSON on its standard input",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=_run, refuse=parser.error)


def _run(args: argparse.Namespace) -> int:
    from pydantic import ValidationError

    from autoguard.config import GuardConfig
    from autoguard.launch.command import become

    if not (command := args.command[args.command[:1] == ["--"] :]):
        args.refuse("give a command, as in: autoguard run -- python train.py")
    if args.log and args.log.is_dir():
        args.refuse(f"--log needs a file, such as {args.log / 'decisions.jsonl'}")
    given = {**_read(args.config), **dict(args.set), **({"mode": args.mode} if args.mode else {})}
    try:
        config = GuardConfig.model_validate(given)
    except ValidationError as error:
        problems = (": ".join(map(str, (*each["loc"], each["msg"]))) for each in error.errors())
        args.refuse("; ".join(problems).replace("Value error, ", ""))
    become(command, config.model_dump(exclude_defaults=True), args.log, args.alert)


def _setting(text: str) -> tuple[str, str | None]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not like max_rollbacks=4")
    return name.strip().replace("-", "_"), None if value.lower() in ("none", "null") else value


def _read(path: Path | None) -> dict[str, Any]:
    try:
        settings = json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise InputError(f"{path}: this is not JSON ({error})") from error
    if not isinstance(settings, dict):
        raise InputError(f'{path}: the settings must be one object, such as {{"mode": "stop"}}')
    return settings
