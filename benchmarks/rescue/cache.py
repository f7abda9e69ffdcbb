"""Keeps finished runs on disk, under a key that changes when their outcome could."""

import ast
import hashlib
import inspect
import json
import os
import sys
from dataclasses import asdict
from functools import cache
from importlib.metadata import version
from pathlib import Path

from benchmarks.rescue.contenders.guard import Decision, Guard
from benchmarks.rescue.training import Curve, Run, train
from benchmarks.rescue.workloads.job import Job

PACKAGE = Path(__file__).parent
DIRECTORY = PACKAGE.parent / ".cache"
# Not cases.py: the job's fields stand for it, so editing one case leaves the others cached.
SHARED_SOURCES = [
    PACKAGE / "training.py",
    PACKAGE / "contenders" / "guard.py",
    *sorted((PACKAGE / "workloads").glob("*.py")),
]


def cached_train(job: Job, guard_type: type[Guard], seed: int) -> Run:
    if not guard_type.cacheable:
        return train(job, guard_type, seed)
    path = DIRECTORY / f"{_key(job, guard_type, seed)}.json"
    if path.exists():
        return _parse(path.read_text())
    run = train(job, guard_type, seed)
    DIRECTORY.mkdir(exist_ok=True)
    # Another process may be reading the cache, and must never see half a file.
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(asdict(run)))
    draft.replace(path)
    return run


def _parse(text: str) -> Run:
    fields = json.loads(text)
    fields["curve"] = Curve(**fields["curve"])
    fields["decisions"] = [Decision(**decision) for decision in fields["decisions"]]
    return Run(**fields)


def _key(job: Job, guard_type: type[Guard], seed: int) -> str:
    parts = [
        type(job).__name__,
        # Functions go by name, since their `repr` holds an address.
        {name: getattr(value, "__name__", value) for name, value in vars(job).items()},
        guard_type.__name__,
        seed,
        [_code(path) for path in (*SHARED_SOURCES, Path(inspect.getfile(guard_type)))],
        sys.version_info[:3],  # the text ships with Python
        [_version(name) for name in ("torch", "scikit-learn", guard_type.package) if name],
    ]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


_version = cache(version)


@cache
def _code(path: Path) -> str:
    """Hash a file without its layout, comments, docstrings and imports."""
    tree = ast.parse(path.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            if ast.get_docstring(node) is not None:
                del node.body[0]
            node.body = [s for s in node.body if not isinstance(s, ast.Import | ast.ImportFrom)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest()
