"""Reads what a training script prints: names followed by numbers, with any text between.

One rule serves every trainer. The training line is the commonest kind of line that holds a loss
and does not speak of evaluation. What it lacks, such as the step, comes from the lines beside it.
"""

import math
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from statistics import median_low
from typing import NamedTuple

from autoguard.record.text import count
from autoguard.replay import columns
from autoguard.replay.columns import PROGRESS, TITLES, Options, evaluation_words, is_epoch, rank
from autoguard.replay.table import Table

REPEATS = 3  # lines; what is printed less often is a setting or a summary
MOST = 0.8  # of the training lines; what is printed for this many is printed for every step
SAME_TOTAL = 0.2  # relative; a bar whose length differs more belongs to another loop

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Dates read like n/total, and times and log levels like parts of a pair.
_DATE = r"(?:\d{4}[-/])?\d\d[-/]\d\d(?:[-/]\d{2,4})?"
_STAMP = re.compile(rf"\b(?:(?:{_DATE}[ T_]\d\d:\d\d|\d+):\d\d(?::\d\d)?|INFO|DEBUG)\b")
_GLUED = re.compile(r"\b(epoch|step|iter)-?(?=\d)", re.IGNORECASE)
# In "loss at step 10: 2.5", the counter stands between the name and its value.
_CLAUSE = re.compile(r" (?:\([a-z ]+\) )?(?:at|after|in|for) (\w+ )?(\d+)( \w+)?( ?[:=].*| is .*)")
_WORD = r"[^\W\d][\w./@-]{0,60}(?:\([\w/ ]{1,12}\))?"
_LINK = (
    r"""['"]?(?:\s*[:=|\u2192\u2502\uff1a]\s*|\s+(?:is |-> |- )?|(?=[\[(]))"""
    r"""(?:[a-z][\w.]{4,9}\(|[\['"(#] *){0,3}"""  # such as tensor(
)
_NUMBER = (
    r"[-+]?(?:(?:(?:\d{1,3}(?:,\d{3})+|\d+)(?![^\We])(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?"
    r"(?![\d%]|\.\d|[km]\b)|(?:nan|inf|infinity)\b)"
)
_PAIR = re.compile(
    rf"(?<![\w./@-])(?:({_WORD}(?: {_WORD}){{0,2}}?){_LINK}({_NUMBER})(?: */ *(\d{{1,15}})\b)?"
    r"|(\d+)(?: ?/ *(?:(\d{1,15})|\?|Unknown)(?![\w/])|it\b))",
    re.IGNORECASE,
)
_COUNTERS = ("step", "epoch")
_BAR = re.compile(r"%\||it/s|s/it")


class _Line(NamedTuple):
    place: int
    cells: dict[str, str]
    marks: frozenset[str]  # words of evaluation that come before the loss
    counters: tuple[str, ...]  # names of steps and epochs
    total: int  # of its n/total; 0 if there is none
    is_bar: bool


def read(text: str, table: Table, options: Options) -> bool:
    """Fill the table. Return False if no kind of line repeats a loss or a gradient norm."""
    reader = _Reader(options)
    lines = list(reader.lines(text))
    table.names |= {name: None for name, seen in reader.unknown.items() if len(seen) >= REPEATS}
    for field in ("loss", "grad_norm"):
        kinds = [(ln.marks, ln.counters, reader.best(field, tuple(ln.cells))) for ln in lines]
        if tally := Counter(kind for kind in kinds if kind[2]):
            break
    else:
        return False
    ranks = {kind: rank(field, kind[2], options[field]) or 0 for kind in tally}
    # A word of evaluation that is on every line is the name of a host, a file or a run.
    standing = {
        kind: (ranks[kind] < 0, n >= REPEATS, -len(kind[0]), ranks[kind] < columns.LAST_RESORT)
        for kind, n in tally.items()
    }
    top = max(tally, key=lambda kind: (standing[kind], tally[kind]))
    # One step's losses may have a line each. Of those, the best name wins.
    peers = [k for k in tally if standing[k] == standing[top] and tally[k] >= MOST * tally[top]]
    marks, counters, name = best = min(peers, key=lambda kind: (ranks[kind], -tally[kind]))
    alike = [ln for ln in lines if (ln.marks, ln.counters) == (marks, counters)]
    rows = _without_redraws([ln for ln in alike if name in ln.cells], reader)
    if len(rows) < min(REPEATS, text.strip().count("\n") + 1):
        return False
    rivals = {kind for kind in peers if ranks[kind] == ranks[best] and kind[2] != name}
    own, others = [], []
    for line, kind in zip(lines, kinds, strict=True):
        is_counted = counters and kind == (marks, counters, "") and not line.is_bar
        if kind in rivals or (is_counted and len(line.cells) > len(counters)):
            own.append(line)  # with a rival in the table, the user is asked to choose
        elif (not kind[2] or kind in peers) and line.marks <= marks:
            others.append(line)
    known = {reader.field(name) for line in rows + own for name in line.cells}
    beside = defaultdict(list)
    for line in others:
        for other, cell in line.cells.items():
            if reader.field(other) not in known:
                beside[other].append((line.place, cell))
    for other, found in beside.items():
        _borrow(rows, other, reader.field(other), found)
    if PROGRESS in beside and reader.best("step", tuple(rows[-1].cells)) == PROGRESS:
        table.notes.append(
            f"Took the counter of the lines like line {beside[PROGRESS][0][0]} for the step, as "
            "the lines with the loss have none. If another name counts steps, give it with --step."
        )

    # Many scripts end with words of their own, such as "Loss is nan, stopping".
    for line, kind in zip(lines, kinds, strict=True):
        is_last_word = kind[2] and line.place > rows[-1].place and line.marks <= marks
        if is_last_word and line.cells[kind[2]].lower().lstrip("+-") in ("nan", "inf"):
            steps = {n: c for n, c in rows[-1].cells.items() if reader.field(n) == "step"}
            cells = {n: str(int(c) + 1) for n, c in steps.items() if c.isdigit() and len(c) < 16}
            rows.append(line._replace(cells={**cells, name: line.cells[kind[2]]}))
            break
    for row in sorted(rows + own, key=lambda row: row.place):
        table.add_row(row.place, row.cells.items())
    if left := sum(n for kind, n in tally.items() if kind[:2] != best[:2] and kind not in peers):
        table.notes.append(
            f"Read the lines like line {rows[0].place}, and left out {count(left, 'other line')} "
            f"with a {TITLES[field]}, taken for evaluations or summaries."
        )
    return True


class _Reader:
    """Splits lines into pairs. A log repeats its names, so what they mean is worked out once."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.field, self.best = cache(self._field), cache(self._best)
        self.shortened = cache(self._shortened)
        self.unknown: dict[str, set[str]] = defaultdict(set)  # decimals, one of which may be a loss

    def lines(self, text: str) -> Iterator[_Line]:
        totals: Counter[int] = Counter()
        marks_in = cache(evaluation_words)
        heading, depth = None, 0
        text = _GLUED.sub(r"\1 ", _STAMP.sub(";", _COLOUR.sub("", text)))
        for place, line in enumerate(_CLAUSE.sub(r"\4;\3 \1\2", text).split("\n"), 1):
            cells: dict[str, str] = {}
            fractions: dict[int, str] = {}
            prose, end, has_value = "", 0, False
            for match in _PAIR.finditer(line):
                name, value, total, done, done_of = match.groups("")
                if not has_value:  # "Test: 3" and "Val acc 0.9" mark the line; "val_acc=0.9" not
                    prose += f" {line[end : match.start()]} "
                    prose += name if value.isdigit() or " " in name else ""
                end = match.end()
                name = self.shortened(name)
                if field := self.field(name):
                    cells.setdefault(name, value)
                    has_value = has_value or field in ("loss", "grad_norm")
                elif done or (total and value.isdigit()):
                    fractions[int(total or done_of or 0)] = done or value
                elif "." in value and len(self.unknown[name]) < REPEATS:
                    self.unknown[name].add(value)
            totals.update(fractions.keys())
            # A counter's total stays the same, unlike that of a score such as 13/128.
            length = max(fractions, key=lambda total: (totals[total], total), default=0)
            if fractions:
                cells[PROGRESS] = fractions[length]
            counters = tuple(name for name in cells if self.field(name) in _COUNTERS)
            marks = marks_in(re.sub(r"[\d\W]+", " ", prose)) if cells else frozenset()
            found = _Line(place, cells, marks, counters, length, bool(_BAR.search(line)))
            # What is indented under a line with a step belongs to that step.
            indent = len(line) - len(line.lstrip())
            if self.best("step", counters):
                heading, depth = None if found.is_bar else found, indent
            elif indent <= depth:
                heading = None
            elif heading and cells:
                cells |= {name: heading.cells[name] for name in heading.counters}
                found = heading._replace(place=place, cells=cells, marks=marks | heading.marks)
            if cells:
                yield found

    def _field(self, name: str) -> str:
        fits = {f: rank(f, name, self._options[f]) for f in TITLES}
        fields = sorted((f for f in fits if fits[f] is not None), key=lambda f: fits[f] != -1)
        return "epoch" if is_epoch(name) and fits["step"] != -1 else "".join(fields[:1])

    def _shortened(self, name: str) -> str:
        """Drop the words before a counter, as in "Running step 10" but not "warm up 10"."""
        *before, last = name.split(" ")
        is_counter = (
            self.field(last) in _COUNTERS and "per" not in before and last not in ("up", "s")
        )
        return last if is_counter and not self.field(name) else name

    def _best(self, field: str, names: tuple[str, ...]) -> str:
        fitting = (name for name in names if self.field(name) == field)
        return min(fitting, key=lambda n: rank(field, n, self._options[field]) or 0, default="")


def _without_redraws(lines: list[_Line], reader: _Reader) -> list[_Line]:
    """Keep the last drawing of each step of a progress bar, and only the training loop's bar."""
    usual = Counter(line.total for line in lines).most_common(1)[0][0]
    has_own_step = reader.best("step", lines[0].counters) != PROGRESS
    rows: list[_Line] = []
    for line in lines:
        is_other_loop = line.total and not math.isclose(line.total, usual, rel_tol=SAME_TOTAL)
        # At 0, a bar still shows the loss of the epoch before.
        is_stale = line.is_bar and line.cells.get(PROGRESS) == "0"
        if not has_own_step and (is_other_loop or is_stale):
            continue
        same = (line.cells[name] == row.cells[name] for row in rows[-1:] for name in line.counters)
        if rows and line.is_bar and line.counters and all(same):
            rows.pop()
        rows.append(line)
    return rows


def _borrow(rows: list[_Line], name: str, field: str, found: list[tuple[int, str]]) -> None:
    """Give each training line the value that was printed just before it, or else just after."""
    places = [place for place, _ in found]
    edges = [row.place for row in rows]
    gaps = [after - before for before, after in pairwise(edges)]
    reach = median_low(gaps) if gaps and field != "epoch" else math.inf
    leads = any(0 < edges[0] - place <= reach for place in places)
    comes_first = leads or not any(0 < place - edges[-1] <= reach for place in places)
    cells = {}
    bounds = [0, *edges, math.inf]
    for index, own in enumerate(edges):
        nearest = bisect_left(places, own) - comes_first
        if not 0 <= nearest < len(places):
            continue
        if field == "epoch" or bounds[index] < places[nearest] < bounds[index + 2]:
            cells[index] = found[nearest][1]
    if field == "step" and len(set(cells.values())) < MOST * len(rows):
        return
    for index, cell in cells.items() if len(cells) >= min(REPEATS, len(rows)) else ():
        rows[index].cells[name] = cell
