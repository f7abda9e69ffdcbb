"""Runs a command of the user's for each rollback, cut or stop."""

import logging
import os
import subprocess
import tempfile
import threading
from dataclasses import asdict

from autoguard.decide.policy import HEAVY
from autoguard.launch.command import VARIABLE
from autoguard.measure.ranks import Ranks
from autoguard.record.format import encode
from autoguard.record.types import Decision

logger = logging.getLogger("autoguard")


def alert(command: str, decision: Decision) -> None:
    """The command gets the decision on its standard input. Nothing waits for it."""
    if decision.action not in HEAVY or Ranks().rank:
        return
    environment = {name: value for name, value in os.environ.items() if name != VARIABLE}
    with tempfile.TemporaryFile() as given:  # a pipe could fill up
        given.write(f"{encode('decision', asdict(decision))}\n".encode())
        given.seek(0)
        # In a session of its own, so that it outlives a run that stops.
        process = subprocess.Popen(
            command,
            shell=True,
            stdin=given,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            start_new_session=True,
        )
    threading.Thread(target=_report_failure, args=(process,), daemon=True).start()


def _report_failure(process: subprocess.Popen[bytes]) -> None:
    if status := process.wait():
        logger.warning("autoguard: the alert command ended with status %d", status)
