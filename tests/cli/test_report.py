import shutil
import sys
from pathlib import Path

import pytest

from autoguard.cli import main

FIXTURE = Path(__file__).parents[1] / "fixtures" / "log-v1.jsonl"


@pytest.fixture
def log(tmp_path):
    return shutil.copy(FIXTURE, tmp_path / "decisions.jsonl")


def test_a_run_folder_becomes_a_page_in_a_new_folder(log, tmp_path):
    page = tmp_path / "new" / "page.html"
    assert main(["report", str(tmp_path), "-o", str(page)]) == 0
    text = page.read_text(encoding="utf-8")
    assert "The run finished after 2 incidents" in text and "stable at 0.0015" in text


def test_the_log_is_never_overwritten(log, capsys):
    assert main(["report", str(log), "-o", str(log)]) == 1
    assert "the log itself" in capsys.readouterr().err
    assert log.read_bytes() == FIXTURE.read_bytes()


def test_an_unwritable_output_is_named(log, capsys):
    assert main(["report", str(log), "-o", str(log / "page.html")]) == 1
    assert capsys.readouterr().err.startswith(f"autoguard: {log}")


def test_a_missing_extra_says_how_to_install_it(log, tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "autoguard.report.page", raising=False)
    monkeypatch.setitem(sys.modules, "jinja2", None)
    assert main(["report", str(log), "-o", str(tmp_path / "page.html")]) == 1
    assert "pip install" in capsys.readouterr().err
