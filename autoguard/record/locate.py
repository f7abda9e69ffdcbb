"""Finds the log that a path stands for."""

import os
from pathlib import Path

from autoguard.record.format import DEFAULT_NAME, LogError

SEARCH_DEPTH = 3  # folders; reaches logs/experiment/version_0 without walking a data set
NAMES_SHOWN = 5


def find_log(path: str | os.PathLike[str]) -> Path:
    """Return `path` if it is a file, or else the one log in or below that folder."""
    given = Path(os.path.expanduser(path))
    if not given.exists():
        raise LogError(f"{given}: no such file or folder; give a log or the folder of a run")
    if not given.is_dir():
        return given
    if (given / DEFAULT_NAME).is_file():
        return given / DEFAULT_NAME
    found = sorted(
        log
        for depth in range(1, SEARCH_DEPTH + 1)
        for log in given.glob("*/" * depth + DEFAULT_NAME)
    )
    if not found:
        raise LogError(
            f"{given}: this folder holds no {DEFAULT_NAME}; give the log file itself, or the "
            "run's folder (under Lightning, one like lightning_logs/version_0)"
        )
    if len(found) > 1:
        found.sort(key=lambda log: log.stat().st_mtime, reverse=True)
        names = ", ".join(str(log) for log in found[:NAMES_SHOWN])
        more = ", ..." if len(found) > NAMES_SHOWN else ""
        raise LogError(
            f"{given}: this folder holds {len(found)} logs; give one of them (newest first): "
            f"{names}{more}"
        )
    return found[0]
