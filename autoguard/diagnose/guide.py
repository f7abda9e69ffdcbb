"""The guide "My loss is NaN", which ships in the package. No torch.

The manual's page is a link to `guide.md`. Each third-level heading there is the name of a cause.
The tables of `terms.md` have the log's other names.
"""

import re
from difflib import get_close_matches
from importlib.resources import files

from autoguard.record.format import InputError

PAGE = "docs/my-loss-is-nan.md"
SECTION = re.compile(r"^### ([^\n]+)\n(.*?)(?=^###? |\Z)", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\[([^\]]+)\]\(#([\w-]+)\)")
TERM = re.compile(r"^\| `(\w+)` \| (.*) \|$", re.MULTILINE)


def names() -> list[str]:
    return list({**_sections(), **_terms()})


def causes() -> list[str]:
    """Every cause that has a section, spelt as in `Diagnosis.cause`."""
    return list(_sections())


def section_text(cause: str) -> str:
    """For a terminal. Case, hyphens and spaces in `cause` do not matter."""
    sections = _terms() | _sections()
    if (name := _as_cause(cause)) not in sections:
        close = get_close_matches(name, sections, n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise InputError(f"unknown name {cause!r}: {hint}`autoguard explain` lists the names")
    return LINK.sub(lambda link: command(_as_cause(link[2])), sections[name])


def command(cause: str) -> str:
    """What prints the section, as a message quotes it."""
    return f"`autoguard explain {cause}`"


def anchor(cause: str) -> str:
    """Where the section is in the manual."""
    return f"{PAGE}#{cause.replace('_', '-')}"


def _sections() -> dict[str, str]:
    text = (files("autoguard.diagnose") / "guide.md").read_text(encoding="utf-8")
    return {_as_cause(title): f"{title}\n{body}".strip() for title, body in SECTION.findall(text)}


def _terms() -> dict[str, str]:
    text = (files("autoguard.diagnose") / "terms.md").read_text(encoding="utf-8")
    return {name: f"{name}\n\n{meaning}" for name, meaning in TERM.findall(text)}


def _as_cause(title: str) -> str:
    return re.sub(r"[ -]", "_", title.strip().lower())
