"""What is special about a log that autoguard wrote."""

from autoguard.record.text import count
from autoguard.replay.table import Table
from autoguard.replay.wording import quote

COLUMNS = ("kind", "run_id", "segment")


def recognises(table: Table) -> bool:
    kinds = table.columns.get("kind", {}).values()
    return "segment" in table.columns and ("metrics" in kinds or "decision" in kinds)


def metric_rows(table: Table, rows: list[int]) -> list[int]:
    """Return the metrics of the last run, in the order of training."""
    kinds, runs, segments, steps = (table.columns.get(name, {}) for name in (*COLUMNS, "step"))
    rows = [row for row in rows if kinds.get(row) == "metrics"]
    if not rows:
        return []
    last_run = runs.get(rows[-1])
    kept = [row for row in rows if runs.get(row) == last_run]
    if len(kept) < len(rows):
        table.notes.append(
            f"The log holds several runs. Read the last, {quote(last_run)}, and left out "
            f"{count(len(rows) - len(kept), 'row')} of the others."
        )
    if not all(type(steps.get(row)) is type(segments.get(row)) is int for row in kept):
        return kept  # Edited by hand: the rules for any other log apply.
    # The steps that led up to an incident can be written after later ones.
    kept.sort(key=lambda row: (segments[row], steps[row]))
    lasting: list[int] = []
    for row in kept:
        while lasting and steps[lasting[-1]] >= steps[row]:
            lasting.pop()
        lasting.append(row)
    if len(lasting) < len(kept):
        abandoned = count(len(kept) - len(lasting), "logged step")
        table.notes.append(f"Left out {abandoned} that a resume from a checkpoint replaced.")
    return lasting
