"""The demos and the code in the README and the manual, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from autoguard import read_log

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("script", ["lightning_demo.py", "plain_loop.py"])
def test_the_unguarded_run_diverges_and_the_guarded_one_learns(
    script, tmp_path, capsys, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [script, "--out", str(tmp_path)])
    monkeypatch.setattr("char_transformer.STEPS", 300)  # half the demo, to keep the tests short
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    losses = dict(re.findall(r"(\w+) validation loss: (\S+)", capsys.readouterr().out))
    assert float(losses["guarded"]) < 2.75  # the text differs between versions of Python
    assert float(losses["unguarded"]) > 3.1
    decisions = read_log(next(tmp_path.rglob("*.jsonl")))
    assert "rollback" in [decision.action for decision in decisions]
    warning = next(decision for decision in decisions if decision.reason == "rising_risk")
    assert warning.step < next(d.step for d in decisions if d.action == "rollback")
    assert ("grew most in" in warning.message) == ("modules" in warning.evidence)
    assert (tmp_path / "demo.png").exists() == (script == "lightning_demo.py")


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_code_on_a_first_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), {"__name__": "__main__"})
    assert "50 skip the loss was NaN" in capsys.readouterr().out
