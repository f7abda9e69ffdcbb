"""Says in a line how a run went."""

from collections.abc import Sequence
from dataclasses import dataclass

from autoguard.record.incidents import Incident
from autoguard.record.segments import Segment
from autoguard.record.text import count


@dataclass(frozen=True)
class Verdict:
    """`tone` is `good`, `unsure` or `bad`, and picks the colour."""

    tone: str
    headline: str
    detail: str


NOTHING_RECORDED = Verdict("unsure", "Nothing recorded yet", "There are no steps to show.")


def judge(run: Sequence[Segment], incidents: Sequence[Incident]) -> Verdict:
    """Judge a run by its last segment: a stop that was resumed is history."""
    last = run[-1]
    outcome = (last.summary or {}).get("outcome")
    message = str((last.summary or {}).get("message") or "")
    trouble = count(len(incidents), "incident") if incidents else "no incident"

    if stop := next((d for d in last.decisions if d.action == "stop"), None):
        verb = "stopped" if stop.applied else "would have stopped"
        return Verdict("bad", f"The guard {verb} the run at step {stop.step:,}", stop.message)
    if outcome == "stopped":
        return Verdict("bad", "The guard stopped the run", message)
    if incidents and all(incident.outcome == "observed" for incident in incidents):
        return Verdict(
            "unsure",
            f"The guard saw {trouble} and changed nothing",
            f"Its first decision, at step {incidents[0].first_step:,}: "
            f"{incidents[0].decisions[0].message}",
        )
    unsettled = (
        bool(incidents) and incidents[-1].segment is last and incidents[-1].outcome == "open"
    )
    caveat = "The last incident is too close to the end to tell whether it settled."
    if outcome == "finished":
        headline = f"The run finished {'after' if incidents else 'with'} {trouble}"
        if unsettled:
            return Verdict("unsure", headline, caveat)
        return Verdict("good", headline, _how_it_went(incidents))
    if last.last_step is None and len(run) == 1:
        return NOTHING_RECORDED
    ending = "The run was interrupted" if outcome == "interrupted" else "The record ends"
    where = "" if last.last_step is None else f" at step {last.last_step:,}"
    detail = caveat if unsettled else _how_it_went(incidents)
    return Verdict("unsure", f"{ending}{where}, with {trouble}", detail)


def _how_it_went(incidents: Sequence[Incident]) -> str:
    if not incidents:
        return "The guard saw no reason to intervene."
    costliest = max(incidents, key=lambda incident: incident.cost.total)
    if not costliest.cost.total:
        return "No step was lost."
    which = "It" if len(incidents) == 1 else "The costliest"
    return f"{which} began at step {costliest.first_step:,} and cost {costliest.cost}."
