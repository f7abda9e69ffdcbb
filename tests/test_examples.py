"""The demos and the code in the README and the manual, run as a user would."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from autoguard import read_log
from autoguard.cli import main
from autoguard.cli.commands import CHECK_STATUSES

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run_demo(tmp_path, capsys, monkeypatch):
    """Gives the validation losses that it printed, in their order."""

    def run(script):
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [script, "--out", str(tmp_path)])
        monkeypatch.setattr("char_transformer.STEPS", 450)  # to keep the tests short
        runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
        return list(map(float, re.findall(r"validation loss: (\S+)", capsys.readouterr().out)))

    return run


def assert_rescued_by_a_rollback(unguarded, guarded, log):
    assert guarded < 2.75 and not unguarded < 3.1  # the text differs between versions of Python
    decisions = read_log(log)
    assert {"rollback", "lower_lr"} <= {decision.action for decision in decisions}
    warning = next(decision for decision in decisions if decision.reason == "rising_risk")
    assert warning.step < next(d.step for d in decisions if d.action == "rollback")
    assert ("grew most in" in warning.message) == ("modules" in warning.evidence)


def test_in_a_plain_loop_the_unguarded_run_diverges_and_the_guarded_one_learns(run_demo, tmp_path):
    assert_rescued_by_a_rollback(*run_demo("plain_loop.py"), next(tmp_path.rglob("*.jsonl")))


def test_the_lightning_demo_shows_a_clip_and_then_a_rollback(run_demo, tmp_path):
    unclipped, clipped, *others = run_demo("lightning_demo.py")
    rnn, transformer = sorted(tmp_path.rglob("*.jsonl"))
    if sys.version_info >= (3, 11) or clipped < 2.4:
        assert clipped < 2.4 and not unclipped < clipped
    else:  # Python 3.10 has another text, on which the clip can come too late
        assert main(["log", str(rnn), "--check"]) == CHECK_STATUSES["unjudged"]
    assert next(d.action for d in read_log(rnn) if d.action != "warn") == "tighten_clip"
    assert_rescued_by_a_rollback(*others, transformer)
    assert (tmp_path / "demo.png").exists()


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_code_on_a_first_page_runs(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    exec("\n".join(blocks), {"__name__": "__main__"})
    assert "50 skip the loss was NaN" in capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", "docs/how-it-decides.md"])
def test_the_lines_that_a_page_quotes_are_from_the_log_of_a_real_run(page):
    logged = read_log(ROOT / "tests/cli/example-log.jsonl")
    quoted = re.findall(r"^(?:autoguard: )?step (\d+): ([^[\n]+)", (ROOT / page).read_text(), re.M)
    assert len(quoted) >= 3
    for step, text in quoted:
        assert any(d.step == int(step) and d.message.startswith(text.strip()) for d in logged)
