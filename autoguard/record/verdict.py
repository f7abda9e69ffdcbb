"""Says how a run went, as far as its log can show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from autoguard.record.curve import LossCurve
from autoguard.record.evidence import measure
from autoguard.record.incidents import Incident, find_incidents
from autoguard.record.lineage import lost_steps, standing_remedies, surviving_rows
from autoguard.record.segments import Segment, lasting_decisions, lasting_rows
from autoguard.record.text import count, number, plain
from autoguard.record.types import Decision

SHORTEST = 128  # steps; a shorter run may be a smoke test, or still in its warm-up
LEAST_GAIN = 0.02  # of the first loss
CLEAR_NOISE = 0.05  # of the first loss
ZERO_RATE = 1e-6  # of the peak; a decay that is stepped too often never quite gets there
MUCH = 0.3  # of the steps at that rate, or of the trainable tensors idle

# Reasons: bugs that spoil a run whatever its loss does, and suspicions left unanswered.
BUGS = ("uncleared_gradients", "unbounded_loss", "lost_updates")
_SUSPICIONS = ("too_fast", "too_late", "stood_down", "no_better")
_TONES = {"clean": "good", "rescued": "good", "troubled": "bad", "stopped": "bad"}

Finding = tuple[str, str]  # what ends the headline, and its evidence


@dataclass(frozen=True)
class Verdict:
    """`status` is `clean`, `rescued`, `unjudged`, `troubled`, `stopped` or `unfinished`."""

    status: str
    headline: str
    detail: str
    is_bad: bool = False

    @property
    def tone(self) -> str:
        return "bad" if self.is_bad else _TONES.get(self.status, "unsure")


NOTHING_RECORDED = Verdict("unfinished", "Nothing recorded yet", "No step was logged.")


def judge(run: Sequence[Segment]) -> Verdict:
    """A stop that was resumed is history."""
    last, incidents = run[-1], find_incidents(run)
    outcome = (last.summary or {}).get("outcome")
    finished = outcome == "finished"
    unwell = "troubled" if finished else "unfinished"
    if stop := next((d for d in last.decisions if d.action == "stop"), None):
        status, verb = ("stopped", "stopped") if stop.applied else (unwell, "would have stopped")
        return Verdict(
            status, f"The guard {verb} the run at step {stop.step:,}", stop.message, True
        )
    if outcome == "stopped":
        message = plain((last.summary or {}).get("message"))
        return Verdict("stopped", "The guard stopped the run", message, True)
    if last.last_step is None and len(run) == 1 and not finished:
        return NOTHING_RECORDED

    ending = "The run finished"
    if not finished:
        ending = "The run was interrupted" if outcome == "interrupted" else "The record ends"
        ending += "" if last.last_step is None else f" at step {last.last_step:,}"
    for what, evidence in _problems(run, incidents):
        return Verdict(unwell, f"{ending}, but {what}", evidence, True)
    trouble = count(len(incidents), "incident") if incidents else "no incident"
    remedies = _kept_remedies(lasting_decisions(run))
    observing = {segment.index for segment in run if segment.config.get("mode") == "observe"}
    if proposed := [d for d in remedies if not d.applied or d.segment in observing]:
        seen = trouble if incidents else "a fault"
        return Verdict(unwell, f"The guard saw {seen} and changed nothing", _at(proposed[0]))
    if not finished:
        return Verdict("unfinished", f"{ending}, with {trouble}", _cost(incidents))
    for doubt in _doubts(run):
        return Verdict("unjudged", f"{ending}, but the guard cannot tell how well", doubt)
    headline = f"{ending} {'after' if incidents else 'with'} {trouble}"
    return Verdict("rescued" if remedies else "clean", headline, _cost(incidents))


def no_gain(run: Sequence[Segment]) -> str:
    """Says how a whole run ended no better than it began, if its loss is steady enough to tell."""
    curve = LossCurve(surviving_rows(run))
    if not _is_flat(run, curve) or _why_blind(run, curve):
        return ""
    # In noisy batches a real gain can hide, unless the loss has clearly risen.
    least = -curve.noise if curve.noise > CLEAR_NOISE * curve.start else LEAST_GAIN * curve.start
    went = f"the loss went from {number(curve.start)} to {number(curve.end)}"
    return went if curve.start - curve.end < least else ""


def _problems(run: Sequence[Segment], incidents: Sequence[Incident]) -> Iterator[Finding]:
    """What was still wrong at the end, the likeliest cause first."""
    rows, warnings = surviving_rows(run), [d for d in run[-1].decisions if d.action == "warn"]
    for bug in (d for d in warnings if d.reason in BUGS):
        yield "the guard saw a bug", _at(bug)
    for idle in [d for d in warnings if d.reason == "idle_parameters"][-1:]:
        if (measure(idle, "share") or 0.0) > MUCH:
            yield "much of the model did not train", _at(idle)
    zero = ZERO_RATE * max((row.lr or 0.0 for row in rows), default=0.0)
    idle_rows = list(takewhile(lambda row: row.lr is not None and row.lr <= zero, rows[::-1]))
    has_rate = zero or any(d.reason == "zero_lr" for d in warnings)  # some optimizers have none
    if has_rate and idle_rows and (since := idle_rows[-1].step) < (1 - MUCH) * rows[-1].step:
        yield "it stopped learning", f"The learning rate was zero from step {since:,} on."
    logged = {row.step for row in lasting_rows(run)}
    if logged and logged <= lost_steps(lasting_decisions(run)):
        yield "no update survived", "Every logged step was skipped or discarded."
    if (curve := LossCurve(rows)).is_dead:
        yield "it got worse", "The loss was not finite at the end."
    if _why_blind(run, curve):
        return
    evidence = curve.setback(max(segment.last_rebaseline() for segment in run))
    for last in incidents[-1:]:
        if last.segment is run[-1] and last.until is None and last.outcome == "worse":
            evidence = evidence or last.stayed_worse
    if evidence:
        yield "it got worse", f"{evidence[0].upper()}{evidence[1:]}."
    if run[-1].summary and (evidence := no_gain(run)):
        yield "it has not learnt", f"{evidence[0].upper()}{evidence[1:]}."


def _doubts(run: Sequence[Segment]) -> Iterator[str]:
    decisions, curve = lasting_decisions(run), LossCurve(surviving_rows(run))
    if why := _why_blind(run, curve):
        yield why
    answered = max((d.step for d in standing_remedies(decisions)), default=-1)
    yield from (_at(d) for d in decisions if d.reason in _SUSPICIONS and d.step > answered)
    changes = [d for d in decisions if d.action == "rebaseline" and d.applied]
    for change in (d for d in changes[-1:] if d.reason == "unexplained"):
        if above := curve.above(curve.end, -1, change.step):
            yield f"{_at(change)} The loss ended at {number(curve.end)}, {above}."
    if _is_flat(run, curve):
        yield f"Any gain is lost in the noise: the loss ended at {number(curve.end)}."


def _why_blind(run: Sequence[Segment], curve: LossCurve) -> str:
    """Why the loss does not show how well the run went, if that is so."""
    if not curve:
        return "The guard saw no loss, so it could not see the run get worse."
    said = [d for d in lasting_decisions(run) if d.reason in ("loss_judges", "loss_cannot_judge")]
    judges = run[-1].config.get("loss_judges")
    if judges is None and said and said[-1].reason == "loss_cannot_judge":
        return _at(said[-1])
    # A policy's loss begins at or below zero, and may rise or stay level as the policy learns.
    if judges is None and curve.start <= curve.noise and curve.end > curve.start - curve.noise:
        return f"A loss that begins at {number(curve.start)} need not fall as the model learns."
    return "The setting loss_judges says that the loss cannot judge." if judges is False else ""


def _is_flat(run: Sequence[Segment], curve: LossCurve) -> bool:
    """Only a log from the first step on, with one baseline, can show it."""
    rows = lasting_rows(run)
    if not curve or rows[0].step or rows[-1].step < SHORTEST - 1:
        return False
    comparable = all(segment.last_rebaseline() < 0 for segment in run)
    return comparable and curve.start - curve.end < max(LEAST_GAIN * curve.start, curve.noise)


def _kept_remedies(decisions: Sequence[Decision]) -> list[Decision]:
    light = (d for d in decisions if d.action in ("skip", "clip") or _is_repair(d))
    return sorted([*light, *standing_remedies(decisions)], key=lambda decision: decision.step)


def _is_repair(decision: Decision) -> bool:
    """These warnings come with a change: a rate held at zero, or buffers put back."""
    return decision.reason in ("negative_lr", "non_finite_buffer")


def _cost(incidents: Sequence[Incident]) -> str:
    if not incidents:
        return "The guard saw no reason to intervene."
    costliest = max(incidents, key=lambda incident: incident.cost)
    if not costliest.cost:
        return "No step was lost."
    which = "It" if len(incidents) == 1 else "The costliest"
    return (
        f"{which} began at step {costliest.first_step:,} and cost {count(costliest.cost, 'step')}."
    )


def _at(decision: Decision) -> str:
    return f"At step {decision.step:,}: {decision.message.removesuffix('.')}."
