"""The package as it is installed, away from the checkout."""

import ast
import shutil
import subprocess
import sys
import zipfile
from graphlib import TopologicalSorter
from pathlib import Path

ROOT = Path(__file__).parent.parent
CHECK = """
import sys
sys.path.insert(0, sys.argv[1])
import autoguard
from autoguard.cli import main

assert autoguard.__file__.startswith(sys.argv[1])
assert main(["log", sys.argv[2]]) == 0
assert not {"torch", "lightning", "scipy", "pydantic"} & set(sys.modules)
assert main(["report", sys.argv[2], "-o", "report.html"]) == 0
"""


def test_the_wheel_holds_every_file_and_reads_a_log_without_torch(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "autoguard", source / "autoguard", ignore=lambda *_: ["__pycache__"])
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert files | {"autoguard/py.typed"} <= set(wheel.namelist())
        wheel.extractall(tmp_path / "site")
    log = ROOT / "tests/fixtures/log-v1.jsonl"
    subprocess.run([sys.executable, "-c", CHECK, tmp_path / "site", log], check=True, cwd=tmp_path)
    assert (tmp_path / "report.html").exists()


def test_imports_point_one_way():
    root = ROOT / "autoguard"
    modules = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py")
        if path.name != "__init__.py"
    }
    needs = {}
    for name, path in modules.items():
        found = (n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom))
        named = {m for n in found for a in n.names for m in (n.module, f"{n.module}.{a.name}")}
        needs[name] = named & modules.keys()
    assert len(list(TopologicalSorter(needs).static_order())) == len(
        modules
    )  # it raises on a cycle
