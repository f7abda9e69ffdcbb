"""Says how a run went, what to change for the next one, and what the guard did not watch."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from autoguard.record.incidents import (
    CALM_STEPS,
    Incident,
    bad_rows,
    batch_name,
    find_incidents,
    measure,
    standing_remedies,
)
from autoguard.record.segments import LossCurve, Segment, lasting_rows
from autoguard.record.text import count, number, plain
from autoguard.record.types import Decision, Metrics

SAME_RATE = 0.99  # of a rate; closer than this, two rates count as one
SAME_NORM = 1e-3  # relative; how far rounding moves a norm that was clipped to a limit
CLIPPED_ROWS = 10  # logged norms at one round limit, which chance does not give
FREQUENT_CLIPS = 3  # clipped steps; fewer are accidents, and no reason to change a recipe
BATCHES_NAMED = 5  # for each origin; `autoguard log` lists them all
ORIGINS_NAMED = 3

# Origins that put the fault in the batch, even if the weights were rolled back as well.
_IN_THE_DATA = ("bad_input", "ids_out_of_range", "no_targets")
_NO_LOSS = "The guard was given no loss, so it could not see the run get worse."
# Reasons of a `warn`: bugs that spoil a run whatever its loss does, and faults that it can survive.
_BUGS = ("negative_lr", "uncleared_gradients", "unbounded_loss", "lost_updates")
_FAULTS = (*_BUGS, "non_finite_loss", "non_finite_buffer", "loss_function", "initial_state")
_UNWATCHED = ("unchecked_state", "stood_down")


@dataclass(frozen=True)
class Verdict:
    """How a run went.

    Attributes:
        status: For scripts: `clean`, `rescued`, `troubled`, `stopped` or `unfinished`.
        tone: `good`, `unsure` or `bad`; it picks the colour.
    """

    status: str
    tone: str
    headline: str
    detail: str


NOTHING_RECORDED = Verdict("unfinished", "unsure", "Nothing recorded yet", "No step was logged.")


def judge(run: Sequence[Segment], incidents: Sequence[Incident]) -> Verdict:
    """Judge a run by its last segment: a stop that was resumed is history."""
    last = run[-1]
    outcome = (last.summary or {}).get("outcome")
    finished = outcome == "finished"
    unwell = "troubled" if finished else "unfinished"
    if stop := next((d for d in last.decisions if d.action == "stop"), None):
        status, verb = ("stopped", "stopped") if stop.applied else (unwell, "would have stopped")
        headline = f"The guard {verb} the run at step {stop.step:,}"
        return Verdict(status, "bad", headline, stop.message)
    if outcome == "stopped":
        message = plain((last.summary or {}).get("message"))
        return Verdict("stopped", "bad", "The guard stopped the run", message)
    if last.last_step is None and len(run) == 1 and not finished:
        return NOTHING_RECORDED

    ending = "The run finished"
    if not finished:
        ending = "The run was interrupted" if outcome == "interrupted" else "The record ends"
        ending += "" if last.last_step is None else f" at step {last.last_step:,}"
    if problem := _lasting_problem(run, incidents):
        return Verdict(unwell, "bad", f"{ending}, but it {problem[0]}", problem[1])
    if bugs := _warnings(last.decisions, _BUGS):
        return Verdict(unwell, "bad", f"{ending}, but the guard saw a bug", bugs[0].message)
    trouble = count(len(incidents), "incident") if incidents else "no incident"
    changes = [d for incident in incidents for d in incident.decisions if _intervenes(d)]
    if incidents and all(incident.outcome == "observed" for incident in incidents):
        first = incidents[0].decisions[0]
        return Verdict(
            "clean" if finished and not changes else unwell,
            "unsure",
            f"The guard saw {trouble} and changed nothing",
            f"Its first decision, at step {first.step:,}: {first.message}",
        )
    tone, detail = "good", _how_it_went(incidents)
    if incidents and incidents[-1].segment is last and incidents[-1].outcome == "open":
        tone, detail = "unsure", "The last incident is too close to the end to tell how it went."
    if not finished:
        return Verdict("unfinished", "unsure", f"{ending}, with {trouble}", detail)
    if _has_no_loss(run):
        tone = "unsure"
    headline = f"{ending} {'after' if incidents else 'with'} {trouble}"
    return Verdict("rescued" if changes else "clean", tone, headline, detail)


def _lasting_problem(
    run: Sequence[Segment], incidents: Sequence[Incident]
) -> tuple[str, str] | None:
    """Return what was still wrong at the end: what the run did, and the evidence."""
    curve = LossCurve(lasting_rows(run))
    warnings = [d for segment in run for d in segment.decisions if d.reason == "not_learning"]
    if warnings and not curve.has_fallen(warnings[-1].step):
        return "has not learnt", f"At step {warnings[-1].step:,}: {warnings[-1].message}"
    evidence = curve.setback(max(segment.last_rebaseline() for segment in run))
    if not evidence and incidents and incidents[-1].until is None:
        last = incidents[-1]
        if last.segment is run[-1] and last.is_over and last.outcome != "data changed":
            evidence = last.stayed_worse
    if evidence:
        return "got worse", f"{evidence[0].upper()}{evidence[1:]}."
    return None


def closing_notes(run: Sequence[Segment]) -> list[tuple[str, str]]:
    """Return what someone should read before the next run, as pairs of a label and its text."""
    incidents = find_incidents(run)
    stopped = any(d.action == "stop" and d.applied for d in run[-1].decisions)
    problem = None if stopped else _lasting_problem(run, incidents)
    advice = _advise(run, incidents, went_well=not (stopped or problem))
    return [("Warning", f"The run {problem[0]}. {problem[1]}"), *advice] if problem else advice


def _advise(
    run: Sequence[Segment], incidents: Sequence[Incident], *, went_well: bool
) -> list[tuple[str, str]]:
    """Return the advice for the next run. Nothing is said to have held unless the run went well."""
    decisions = [decision for segment in run for decision in segment.decisions]
    rows = lasting_rows(run)
    topics = {
        "Fault": [f"At step {d.step:,}: {d.message}" for d in _warnings(decisions, _FAULTS)],
        "Rate": [*_rate_advice(decisions, rows, went_well), *_cut_at_the_end(run[-1], rows)],
        "Clipping": _clip_advice(decisions) if went_well else (),
        "Data": _data_advice(incidents),
        "Unwatched": _unwatched(run, decisions, rows),
    }
    return [(label, text) for label, texts in topics.items() for text in texts]


def _warnings(decisions: Sequence[Decision], reasons: Sequence[str]) -> list[Decision]:
    """Return the first warning for each of these reasons."""
    first: dict[str, Decision] = {}
    for decision in decisions:
        if decision.action == "warn" and decision.reason in reasons:
            first.setdefault(decision.reason, decision)
    return list(first.values())


def _intervenes(decision: Decision) -> bool:
    return decision.action not in ("warn", "rebaseline")


def _how_it_went(incidents: Sequence[Incident]) -> str:
    if not incidents:
        return "The guard saw no reason to intervene."
    costliest = max(incidents, key=lambda incident: incident.cost.total)
    if not costliest.cost.total:
        return "No step was lost."
    which = "It" if len(incidents) == 1 else "The costliest"
    return f"{which} began at step {costliest.first_step:,} and cost {costliest.cost}."


def _rate_advice(
    decisions: Sequence[Decision], rows: Sequence[Metrics], went_well: bool
) -> Iterator[str]:
    standing = standing_remedies(decisions)
    cuts = [d for d in standing if d.action == "lower_lr" and d.lr_before and d.lr_after]
    if not cuts:
        return
    first, lowest = cuts[0], number(min(cut.lr_after or 0 for cut in cuts))
    failed = first.lr_before or 0
    cut = f"cut the learning rate from {number(failed)} at step {first.step:,}"
    if not first.applied:
        yield f"The guard would have {cut}. Try a peak of {number(first.lr_after or 0)}."
        return
    if not went_well:
        yield f"The guard {cut}, as far as {lowest}, and that was not enough."
        return
    # A rate has held if the run went on calmly after using it.
    since, until = standing[-1].step, rows[-1].step - CALM_STEPS if rows else 0
    tried = [r.lr for r in rows if since < r.step <= until and r.lr and math.isfinite(r.lr)]
    if not tried:
        yield f"The guard {cut}, as far as {lowest}. Too few steps followed to tell what holds."
    elif (held := max(tried)) >= SAME_RATE * failed:
        yield f"The guard {cut}, but {number(held)} held later. Try a longer warm-up."
    else:
        yield f"The guard {cut}. The highest rate that held was {number(held)}: try it as the peak."


def _cut_at_the_end(segment: Segment, rows: Sequence[Metrics]) -> Iterator[str]:
    for decision in reversed(segment.decisions):
        scheduled = measure(decision, "scheduled_lr")
        if scheduled is None and decision.action == "lower_lr":
            scheduled = decision.lr_before
        if decision.applied and (scheduled or decision.lr_before != decision.lr_after):
            rate = decision.lr_after or (rows[-1].lr if rows else None)
            if scheduled and rate and rate < SAME_RATE * scheduled:
                yield (
                    f"The run {'ended' if segment.summary else 'was last'} under a cut: at step "
                    f"{decision.step:,} the rate was {number(rate)} in place of "
                    f"{number(scheduled)}. A resumed run keeps the cut; a new run does not."
                )
            return


def _clip_advice(decisions: Sequence[Decision]) -> Iterator[str]:
    # A clip norm did not hold if a heavier remedy had to follow it.
    heavier = standing_remedies(decisions)[-1:]
    applied = [d for d in decisions[decisions.index(heavier[0]) if heavier else 0 :] if d.applied]
    limits = [d.clip_after for d in applied if d.action == "tighten_clip" and d.clip_after]
    clips = [measure(d, "clipped_to") or d.clip_after for d in applied if d.action == "clip"]
    norms = [norm for norm in clips if norm]
    if limits:
        yield f"The guard set a clip norm of {number(limits[-1])}, which held: try clipping there."
    elif len(norms) >= FREQUENT_CLIPS:
        yield (
            f"The guard clipped {count(len(norms), 'step')}, mostly to a norm of about "
            f"{number(median(norms))}, which held: try clipping there."
        )


def _data_advice(incidents: Sequence[Incident]) -> Iterator[str]:
    skips: dict[tuple[str, ...], list[Decision]] = {}
    for incident in incidents:
        # Where the weights had to be rolled back or the run stopped, any batch would have failed.
        bad_weights = incident.outcome == "stopped" or any(
            d.action == "rollback" for d in standing_remedies(incident.decisions)
        )
        for skip in (d for d in incident.decisions if d.action == "skip"):
            found = tuple(plain(skip.evidence.get(key)) for key in ("origin", "module", "input"))
            if found[0] in _IN_THE_DATA or not bad_weights:
                skips.setdefault(found, []).append(skip)
    commonest = sorted(skips.items(), key=lambda item: -len(item[1]))[:ORIGINS_NAMED]
    for (origin, module, name), group in commonest:
        what = "".join(
            f" {word} {text}" for word, text in (("for", origin), ("in", name or module)) if text
        )
        verb = "skipped" if group[0].applied else "would have skipped"
        places = list(dict.fromkeys(map(_place, group)))  # a resume meets a batch again
        if len(places) > BATCHES_NAMED:
            places[BATCHES_NAMED:] = [f"and {len(places) - BATCHES_NAMED:,} more"]
        paths = [plain(skip.evidence.get("batch_path")) for skip in group]
        saved = next((f" A batch is saved in {path}" for path in paths if path), "")
        yield (
            f"The guard {verb} {count(len(group), 'step')}{what}. "
            f"Look at {'; '.join(places)}.{saved}"
        )


def _place(skip: Decision) -> str:
    rows = bad_rows(skip)
    rank = "" if skip.rank is None else f" on rank {skip.rank}"
    place = batch_name(skip) if skip.batch is not None else f"step {skip.step}"
    return place + rank + (f" ({rows})" if rows else "")


def _unwatched(
    run: Sequence[Segment], decisions: Sequence[Decision], rows: Sequence[Metrics]
) -> Iterator[str]:
    yield from (warning.message for warning in _warnings(decisions, _UNWATCHED))
    if _has_no_loss(run):
        yield _NO_LOSS
    norms = [row.grad_norm for row in rows if row.grad_norm and math.isfinite(row.grad_norm)]
    top = max(norms, default=0)
    limit = float(f"{top:.2g}")
    at_limit = sum(math.isclose(norm, limit, rel_tol=SAME_NORM) for norm in norms)
    if at_limit >= CLIPPED_ROWS and math.isclose(top, limit, rel_tol=SAME_NORM):
        yield (
            f"The gradient norm was {number(limit)} at {at_limit / len(norms):.0%} of the logged "
            "steps and never higher. It seems to have been clipped before it was measured, which "
            "hides its spikes."
        )


def _has_no_loss(run: Sequence[Segment]) -> bool:
    losses = [row.loss for segment in run for row in segment.rows]
    return bool(losses) and all(loss is None for loss in losses)
