"""The files that a stop leaves beside the log."""

import logging
import os
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch

from autoguard.measure.ranks import Ranks

logger = logging.getLogger("autoguard")


def free_name(folder: Path, stem: str, suffix: str, ranks: Ranks) -> Path:
    """Collective. An earlier stop's files are never overwritten."""
    stems = (stem if attempt == 1 else f"{stem}-{attempt}" for attempt in count(1))
    free = next(name for name in stems if not any(folder.glob(f"{name}.*")))
    return folder / f"{ranks.gather(free)[0]}{suffix}"


def save(content: Any, path: Path) -> str | None:
    def write() -> Path:
        partial = path.with_name(f".{path.name}.partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            with suppress(OSError):
                partial.unlink()
        return path

    return attempt(write, path)


def attempt(write: Callable[[], Path | str | None], path: Path) -> str | None:
    """A file that cannot be written must not hide the diagnosis."""
    try:
        written = write()
    except Exception as error:
        logger.warning("autoguard: could not write %s: %s", path, error)
        return None
    return None if written is None else str(written)
