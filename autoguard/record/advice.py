"""What to change for the next run, as data and in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from autoguard.record import causes
from autoguard.record.evidence import bad_rows, batch_name, blames_data, blames_weights
from autoguard.record.incidents import CALM_STEPS, find_incidents
from autoguard.record.lineage import Lineage, standing_remedies
from autoguard.record.segments import Segment
from autoguard.record.text import count, number, plain
from autoguard.record.types import Decision, Metrics
from autoguard.record.verdict import BUGS, MOST_LOST, judge, share_of_gain_lost

SAME_RATE = 0.99  # of a rate; closer than this, two rates count as one
SAME_NORM = 1e-3  # relative; how far rounding moves a norm that was clipped to a limit
CLIPPED_ROWS = 10  # logged norms at one round limit, which chance does not give
WORTH_A_RERUN = 0.1  # of the steps, lost or trained at over twice the rate that held
INNOCENT = 0.2  # of the fastest group's updates; a group whose own were smaller is not to blame
CANNOT_TELL = "Unjudged"  # the topic of a note that says so
BATCHES_NAMED = 5  # for each origin; `autoguard log` lists them all
ORIGINS_NAMED = GROUPS_NAMED = 3

_FAULTS = {*BUGS, "negative_lr", "zero_lr", "too_fast", "idle_parameters", "fresh_optimizer"}
_FAULTS |= {"non_finite_loss", "non_finite_buffer", "loss_function", "backward", "initial_state"}


@dataclass
class Advice:
    """The fields are described in `docs/reading-the-log.md`, as `--advice` prints them."""

    status: str
    steps: int
    lost_steps: int
    rerun: bool
    rates: list[dict[str, Any]]
    notes: list[tuple[str, str]]


def advise(run: Sequence[Segment]) -> Advice:
    """Nothing is said to have held in a run that went badly."""
    verdict, past, summary = judge(run), Lineage(run), run[-1].summary or {}
    steps = summary.get("steps") or (run[-1].last_step or 0) + 1
    lost = sum(step < steps for step in past.lost)  # a rollback may follow the last step
    went_badly = verdict.is_bad or share_of_gain_lost(past) >= MOST_LOST
    text, peak = _rate_that_held(past, went_badly)
    rates = _for_each_group(summary.get("rates"), peak)
    worth_it, why_again = _why_rerun(lost, steps, past.rows, peak)
    unjudged = verdict.status == "unjudged"
    doubtful = unjudged or (verdict.is_bad and verdict.status != "stopped")
    faults = {d.reason: d for d in past.decisions if d.action == "warn" and d.reason in _FAULTS}
    unchecked = {d.message: d for d in past.decisions if d.reason == "unchecked_state"}
    # Where the data may have ruined the run, its spikes say nothing of the settings.
    spikes = [] if unjudged and went_badly else causes.spikes_of_the_model(find_incidents(run))
    topics = {
        CANNOT_TELL if unjudged else "Warning": [f"{verdict.headline}. {verdict.detail}"]
        * doubtful,
        "Weights": [_older_weights(summary.get("weights_before_rise"))],
        "Fault": [
            f"At step {d.step:,}: {d.message}"
            for d in faults.values()
            if not (doubtful and d.message in verdict.detail)
        ],
        "Rate": [" ".join(filter(None, [text, *_peaks_to_try(rates, peak)]))],
        "Rerun": [why_again],
        "Clipping": causes.clip_notes(spikes, past, went_badly),
        "Adam": causes.adam_notes(spikes, past, rates),
        "Targets": causes.runaway_notes(past),
        "Data": _data_notes(run),
        "Unwatched": [*unchecked, _clipped_unseen(past.rows)],
    }
    notes = [(label, each) for label, texts in topics.items() for each in texts if each]
    return Advice(verdict.status, steps, lost, verdict.is_bad or worth_it, rates, notes)


def _rate_that_held(past: Lineage, went_badly: bool) -> tuple[str, float | None]:
    """In words, and as the peak to try for the fastest group, if a lower one is called for."""
    cuts = [d for d in past.remedies if d.action == "lower_lr" and d.lr_before and d.lr_after]
    if not cuts:
        return "", None
    first, lowest = cuts[0], number(min(cut.lr_after or 0 for cut in cuts))
    failed = first.lr_before or 0
    cut = f"cut the learning rate from {number(failed)} at step {first.step:,}"
    if not first.applied:
        peak = first.lr_after or 0
        return f"The guard would have {cut}.", peak
    if went_badly:
        return f"The guard {cut}, as far as {lowest}, and that was not enough.", None
    # A rate has held if the run went on calmly after using it.
    since, until = past.last_remedy, past.rows[-1].step - CALM_STEPS if past.rows else 0
    tried = [r.lr for r in past.rows if since < r.step <= until and r.lr and math.isfinite(r.lr)]
    if not tried:
        return f"The guard {cut}, as far as {lowest}. Too few steps followed to judge that.", None
    if (held := max(tried)) >= SAME_RATE * failed:
        later = f"later the run was stable at {number(held)}"
        return f"The guard {cut}, but {later}. Try a longer warm-up.", None
    return f"The guard {cut}, and the run was stable at {number(held)}.", held


def _for_each_group(logged: Any, peak: float | None) -> list[dict[str, Any]]:
    """The summary's groups. The advised peak is shared out as their caps were."""
    numbers = ("optimizer", "group", "peak_lr", "factor", "final_lr")
    groups = [
        group
        for group in (logged if isinstance(logged, list) else ())
        if isinstance(group, dict) and all(isinstance(group.get(n), int | float) for n in numbers)
    ]
    caps = [cap if isinstance(cap := g.get("cap"), float) else g["peak_lr"] for g in groups]
    # The guard cuts every group, though one of them may have done all the harm.
    updates = [size if isinstance(size := g.get("update_at_peak"), float) else 0.0 for g in groups]
    return [
        {**group, "advised_lr": None}
        if not (peak and cap) or 0 < size < INNOCENT * max(updates)
        else {**group, "advised_lr": min(peak * cap / max(caps), group["peak_lr"])}
        for group, cap, size in zip(groups, caps, updates, strict=True)
    ]


def _peaks_to_try(groups: Sequence[dict[str, Any]], peak: float | None) -> Iterator[str]:
    """Groups that differ only in their weight decay share a sentence."""
    changes: dict[str, list[str]] = {}
    for group in (each for each in groups if each["advised_lr"]):
        change = f"{number(group['advised_lr'])} in place of {number(group['peak_lr'])}"
        name = f" ({plain(group['name'])})" if group.get("name") else ""
        place = f"optimizer {group['optimizer']}, group {group['group']}{name}"
        changes.setdefault(change, []).append(place)
    if peak and not groups:
        yield f"Try a peak learning rate of {number(peak)}."
    for change, places in list(changes.items())[:GROUPS_NAMED]:
        where = "" if len(places) == len(groups) else f" for {' and '.join(places)}"
        yield f"Try a peak learning rate of {change}{where}."
    if len(changes) > GROUPS_NAMED:
        yield "`autoguard log --advice` lists every group."
    elif changes and not all(group["advised_lr"] for group in groups):
        yield "The other groups made far smaller updates, so keep their learning rates."


def _older_weights(saved: Any) -> str:
    if not isinstance(saved, dict):
        return ""
    return (
        f"The weights of step {plain(saved.get('step'))}, from before the loss rose, are in "
        f"{plain(saved.get('path'))}. Load them with "
        'model.load_state_dict(torch.load(path)["model"], strict=False).'
    )


def _why_rerun(
    lost: int, steps: int, rows: Sequence[Metrics], peak: float | None
) -> tuple[bool, str]:
    """Whether one is worth it, and why."""
    cost = f"{lost:,} of {count(steps, 'step')} were discarded or skipped"
    fast = [row.step for row in rows if peak and (row.lr or 0) > 2 * peak]
    if lost >= max(WORTH_A_RERUN * steps, CALM_STEPS / 2):
        return True, f"A rerun is worth it: {cost}, so the model had that much less training."
    if fast and fast[-1] - fast[0] >= WORTH_A_RERUN * steps:
        return True, "A rerun is worth it: many steps used over twice that learning rate."
    return False, ""


def _data_notes(run: Sequence[Segment]) -> Iterator[str]:
    skips: dict[tuple[str, ...], list[Decision]] = {}
    for incident in find_incidents(run):
        # Where the weights had to be rolled back or the run stopped, any batch would have failed.
        rolled_back = any(d.action == "rollback" for d in standing_remedies(incident.decisions))
        bad_weights = rolled_back or incident.outcome == "stopped"
        bad_weights |= any(map(blames_weights, incident.decisions))
        for skip in (d for d in incident.decisions if d.action == "skip"):
            found = tuple(plain(skip.evidence.get(key)) for key in ("origin", "module", "input"))
            if blames_data(skip) or not bad_weights:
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


def _clipped_unseen(rows: Sequence[Metrics]) -> str:
    norms = [row.grad_norm for row in rows if row.grad_norm and math.isfinite(row.grad_norm)]
    top = max(norms, default=0)
    limit = float(f"{top:.2g}")
    at_limit = sum(math.isclose(norm, limit, rel_tol=SAME_NORM) for norm in norms)
    if at_limit < CLIPPED_ROWS or not math.isclose(top, limit, rel_tol=SAME_NORM):
        return ""
    return (
        f"The gradient norm was {number(limit)} at {at_limit / len(norms):.0%} of the logged steps "
        "and never higher. It seems to have been clipped before it was measured, hiding its spikes."
    )
