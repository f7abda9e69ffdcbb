"""Becomes the user's command, so that its arguments, signals, streams and status are its own."""

import json
import os
import select
import shutil
import signal
import sys
import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from autoguard.record.format import InputError

# DeepSpeed's launcher passes only some prefixes on to other hosts, and this is one of them.
VARIABLE = "PYTHON_AUTOGUARD_RUN"
SITE = Path(__file__).with_name("site")
POLL_SECONDS = 0.2
NOTHING_GUARDED = (
    "autoguard: nothing was guarded. No Python process of this command made a step with a torch "
    "optimizer that the guard could attach to."
)


def become(
    command: Sequence[str], config: Mapping[str, Any], log: Path | None, alert: str | None
) -> NoReturn:
    if not hasattr(os, "fork"):
        raise InputError("autoguard run needs Linux or macOS; here, add the guard to the script")
    if shutil.which(command[0]) is None:
        hint = f"; for a script, try: python {command[0]}" if command[0].endswith(".py") else ""
        raise InputError(f"{command[0]}: no such command{hint}")
    folder = tempfile.mkdtemp(prefix="autoguard-run-")
    order = {"config": config, "log": log and str(log.absolute()), "mark": f"{folder}/guarded"}
    order |= {"alert": alert, "launch": uuid.uuid4().hex[:12]}
    paths = [str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]
    changes = {VARIABLE: json.dumps(order), "PYTHONPATH": os.pathsep.join(paths)}
    _start_watcher(Path(folder, "guarded"))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(command[0], list(command), {**os.environ, **changes})


def _start_watcher(mark: Path) -> None:
    """It waits for a guard's mark, or the command's end. It is no child, and gets no signal."""
    command, (reading, writing) = os.getpid(), os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.set_inheritable(writing, True)
        return
    try:
        os.setsid()
        if not os.fork():
            for descriptor in (writing, 0, 1):
                os.close(descriptor)
            with suppress(OSError):  # the command is gone, but a child of it holds the pipe
                while not (mark.exists() or select.select([reading], [], [], POLL_SECONDS)[0]):
                    os.kill(command, 0)
            if not mark.exists():
                print(NOTHING_GUARDED, file=sys.stderr, flush=True)
            shutil.rmtree(mark.parent)
    finally:
        os._exit(0)
