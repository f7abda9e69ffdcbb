"""The filters of `autoguard log`."""

import argparse
import re
import sys
from dataclasses import dataclass

from autoguard.record.types import Decision


@dataclass(frozen=True)
class Selection:
    """The decisions to show. No actions means all of them."""

    actions: frozenset[str] = frozenset()
    steps: range | None = None

    def __contains__(self, decision: Decision) -> bool:
        if self.actions and decision.action not in self.actions:
            return False
        return self.steps is None or decision.step in self.steps


def parse_actions(text: str) -> list[str]:
    """Read `skip` or `skip,rollback`."""
    return [name.strip() for name in text.split(",") if name.strip()]


def parse_steps(text: str) -> range:
    """Read `N`, `FIRST:LAST`, `FIRST:` or `:LAST`. Both ends are included."""
    match = re.fullmatch(r"(\d*)([:-]?)(\d*)", text.strip())
    if match is None or not (match[1] or match[3]) or text.strip().startswith("-"):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 400, 400:500, 400: or :500")
    first, last = match[1], match[3] if match[2] else match[1]
    steps = range(int(first or 0), int(last) + 1 if last else sys.maxsize)
    if not steps:
        raise argparse.ArgumentTypeError(f"{text!r} ends before it starts")
    return steps
