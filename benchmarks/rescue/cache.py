"""Keeps finished runs on disk, in the folder that `AUTOGUARD_BENCH_CACHE` names."""

import hashlib
import json
import os
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.rescue.contenders.guard import Decision, Guard
from benchmarks.rescue.training import Curve, Run, train
from benchmarks.rescue.workloads.job import Job

# Raise it when a change to the code alters the run of an unchanged job: the key holds the job's
# fields and the names of its functions, but not their source.
VERSION = 2
DEFAULT_FOLDER = Path(__file__).parent.parent / ".cache"

_version = cache(version)


def cached_train(job: Job, guard_type: type[Guard] = Guard) -> Run:
    if not guard_type.cacheable:
        return train(job, guard_type)
    packages = [_version(name) for name in ("scikit-learn", guard_type.package) if name]
    return cached([job, guard_type, packages], lambda: train(job, guard_type))


def cached(recipe: object, make: Callable[[], Run]) -> Run:
    """Read the run that `recipe` describes, or make and keep it."""
    # Python's version counts because the text ships with it.
    text = json.dumps([VERSION, sys.version_info[:3], _version("torch"), recipe], default=_plain)
    folder = Path(os.environ.get("AUTOGUARD_BENCH_CACHE") or DEFAULT_FOLDER)
    path = folder / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.npz"
    if path.exists():
        return _read(path)
    run = make()
    folder.mkdir(parents=True, exist_ok=True)
    # Another process may be reading the cache, and must never see half a file.
    draft = path.with_suffix(f".{os.getpid()}.npz")
    _write(run, draft)
    draft.replace(path)
    return run


def _plain(value: Any) -> object:
    return value.__name__ if callable(value) else [type(value).__name__, vars(value)]


def _write(run: Run, path: Path) -> None:
    fields = {**vars(run), "decisions": [asdict(each) for each in run.decisions]}
    curve = fields.pop("curve")
    np.savez(path, fields=json.dumps(fields), **vars(curve))


def _read(path: Path) -> Run:
    with np.load(path) as file:
        arrays = dict(file)
    fields = json.loads(arrays.pop("fields").item())
    fields["decisions"] = [Decision(**decision) for decision in fields["decisions"]]
    curve = Curve(**{name: array.tolist() for name, array in arrays.items()})
    return Run(**fields, curve=curve)
