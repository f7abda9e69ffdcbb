"""The `autoguard` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from autoguard.cli.commands import add_commands
from autoguard.cli.run import add_run
from autoguard.record.format import InputError
from autoguard.record.text import printable

# What a shell reports for a program that SIGINT or SIGPIPE ended.
EXIT_INTERRUPTED = 130
EXIT_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="autoguard", description="Guard a run, or see what the guard did, or would have done."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    add_run(subparsers)
    add_commands(subparsers)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every terminal speaks UTF-8
    try:
        status: int = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes again at exit, and would complain of the same closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except MemoryError:
        print("autoguard: there is not enough memory for this file; use a part", file=sys.stderr)
        return 1
    except (InputError, OSError) as error:
        print(f"autoguard: {printable(_explain(error))}", file=sys.stderr)
        return 1


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
