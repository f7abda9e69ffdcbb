import re
from pathlib import Path

from autoguard import Diagnosis
from autoguard.diagnose.explain import PAGE, WORDS, section


def test_the_manual_has_one_section_for_each_cause():
    text = (Path(__file__).parents[2] / PAGE).read_text()
    titles = re.findall(r"^### (.+)$", text, re.MULTILINE)
    anchors = [f"{PAGE}#{title.lower().replace(' ', '-')}" for title in titles]
    assert anchors == [section(cause) for cause in WORDS]


def test_every_cause_is_in_the_reference():
    assert [cause for cause in WORDS if f"`{cause}`" not in Diagnosis.__doc__] == []
