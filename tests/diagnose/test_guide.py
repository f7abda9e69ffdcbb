import re
import subprocess
import sys
from pathlib import Path

import pytest

from autoguard.cli.commands import CHECK_STATUSES
from autoguard.diagnose import guide
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.explain import WORDS, explain

ROOT = Path(__file__).parents[2]


def test_every_cause_has_a_section():
    assert set(guide.causes()) == {*WORDS, "negative_lr"}


def test_the_manual_shows_the_text_that_ships():
    assert (ROOT / guide.PAGE).samefile(Path(guide.__file__).with_suffix(".md"))


def test_a_section_stands_alone():
    text = guide.section_text("FP16-overflow")
    assert text.startswith("FP16 overflow\n\nA value in the forward pass passed 65,504.")
    assert "`autoguard explain forward`" in guide.section_text("backward")
    assert "###" not in text


def test_a_mistyped_cause_gets_a_hint():
    with pytest.raises(ValueError, match=r"did you mean backward\? `autoguard explain` lists"):
        guide.section_text("backwards")


def test_a_diagnosis_points_to_the_command_and_the_page():
    found = explain(Fault("no_targets"), "the loss was NaN", [])
    assert found.docs == "docs/my-loss-is-nan.md#no-targets"
    assert str(found).endswith(f"run `autoguard explain no_targets`, or see {found.docs}")


def test_reading_the_guide_does_not_load_torch():
    code = "import sys, autoguard.diagnose.guide as g; g.causes(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_every_name_that_a_log_can_show_is_explained():
    source = "".join(path.read_text() for path in Path(guide.__file__).parents[1].rglob("*.py"))
    calls = r'(?:Finding|notice|Fault|log|Log|log_here|_accept)\(\s*(?:step, best, )?"(\w+)"'
    found = {*re.findall(calls, source), *re.findall(r'reason ?(?:=|, message =) ?"(\w+)"', source)}
    found |= {
        *re.findall(r'adding\([^()]*(?:\([^()]*\)[^()]*)*, "(\w+)"\)', source),
        *CHECK_STATUSES,
    }
    assert len(found) > 70 and found - set(guide.names()) == set()
    assert "learning rate" in guide.section_text("lower_lr")
