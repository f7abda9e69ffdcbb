import json
import random
import subprocess
import sys

import pytest

from autoguard.cli import main
from autoguard.thresholds import PATIENCE

FIRST, EVERY, BLOW_UP = 5000, 10, 8000


def write_run(path, blow_up=None, header="step,loss,grad_norm,lr"):
    noise = random.Random(0)
    lines = [header]
    for row in range(400):
        step = FIRST + row * EVERY
        growth = 1.3 ** min((step - blow_up) // EVERY, 20) if blow_up and step > blow_up else 1
        loss = (2 + 0.99**row + noise.gauss(0, 0.02)) * growth
        lines.append(f"{step},{loss},{noise.lognormvariate(0, 0.1) * growth**2},0.001")
    path.write_text("\n".join(lines) + "\n")
    return str(path)


@pytest.fixture
def lost(tmp_path):
    return write_run(tmp_path / "lost.csv", BLOW_UP)


@pytest.mark.parametrize("flags", [[], ["--grad-norm", "none", "--lr", "none"]])
def test_a_blow_up_gets_a_heavy_remedy_at_the_files_own_step(lost, capsys, flags):
    assert main(["replay", lost, "--json", *flags]) == 0
    out, err = capsys.readouterr()
    decisions = [json.loads(line) for line in out.splitlines()]
    heavy = [d["step"] for d in decisions if d["action"] in ("rollback", "lower_lr")]
    assert BLOW_UP < heavy[0] <= BLOW_UP + (PATIENCE + 10) * EVERY
    assert all(d["kind"] == "decision" and d["step"] % EVERY == 0 for d in decisions)
    assert "cannot know" in err


def test_a_calm_run_gets_none(tmp_path, capsys):
    assert main(["replay", write_run(tmp_path / "calm.csv"), "--json"]) == 0
    assert capsys.readouterr().out == ""


def test_plain_output_has_the_columns_the_timeline_and_the_caveat(lost, capsys):
    assert main(["replay", lost]) == 0
    out = capsys.readouterr().out
    assert "400 logged steps, 5000 to 8990: step from 'step', loss from 'loss'" in out
    assert out.index("loss from") < out.index("Incident 1") < out.index("cannot know")


def test_a_column_name_cannot_control_the_terminal(tmp_path, capsys):
    log = write_run(tmp_path / "log.csv", header="step,loss\x1b[2J,grad_norm,lr")
    assert main(["replay", log]) == 0
    assert "loss\\x1b[2J" in capsys.readouterr().out


def test_the_report(lost, tmp_path, capsys):
    pytest.importorskip("plotly")
    page = tmp_path / "report.html"
    assert main(["replay", lost, "--json", "-o", str(page)]) == 0
    assert "cannot know" in page.read_text(encoding="utf-8")
    assert "Wrote" in capsys.readouterr().err


def test_the_report_never_replaces_the_log(lost, capsys):
    assert main(["replay", lost, "-o", lost]) == 1
    assert "the log itself" in capsys.readouterr().err


def test_an_ambiguous_file_gets_one_line(tmp_path, capsys):
    log = write_run(tmp_path / "gan.csv", header="step,d_loss,g_loss,lr")
    assert main(["replay", log]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert main(["replay", log, "--loss", "d_loss"]) == 0


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "high"])
def test_sensitivity_must_be_above_zero(lost, capsys, value):
    with pytest.raises(SystemExit):
        main(["replay", lost, "--sensitivity", value])
    assert "above 0" in capsys.readouterr().err


def test_replay_needs_no_torch_and_the_other_commands_do_not_load_it(lost):
    script = """
import sys
from autoguard.cli import main
assert not {"autoguard.replay", "pydantic", "scipy"} & set(sys.modules)
assert main(["replay", sys.argv[1]]) == 0
assert not {"torch", "lightning"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, lost], check=True, capture_output=True)
