"""Says how a run went, as far as its log can show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

from autoguard.record.causes import CLIPS
from autoguard.record.evidence import blames_weights, measure
from autoguard.record.incidents import INTENDED, SETBACK, Incident, find_incidents
from autoguard.record.lineage import Lineage
from autoguard.record.segments import Segment
from autoguard.record.text import capital, count, number, plain
from autoguard.record.types import Decision

SHORTEST = 128  # steps; a shorter run may be a smoke test, or still in its warm-up
LEAST_GAIN = 0.02  # of the first loss
CLEAR_NOISE = 0.05  # of the first loss
ZERO_RATE = 1e-6  # of the peak; a decay that is stepped too often never quite gets there
RECOVERED = 0.01  # of the loss at which a run was seen to diverge
SOME_LOST, MOST_LOST = 0.25, 0.75  # of what a run had gained from its first loss to its best
BY_SIGNAL = range(129, 193)  # by custom, these exit statuses name a signal
MUCH = 0.3  # of the steps at that rate, or of the trainable tensors idle

# Reasons: bugs that spoil a run whatever its loss does, and suspicions left unanswered.
BUGS = ("uncleared_gradients", "unbounded_loss", "lost_updates")
_SUSPICIONS = ("too_fast", "too_late", "stood_down", "no_better")
# Warnings that come with a change: a rate held at zero, or buffers put back.
_REPAIRS = ("negative_lr", "non_finite_buffer")
_TONES = {"clean": "good", "rescued": "good", "troubled": "bad", "stopped": "bad", "crashed": "bad"}

Finding = tuple[str, str]  # what ends the headline, and its evidence


@dataclass(frozen=True)
class Verdict:
    """`status` is one of those that `diagnose/terms.md` explains."""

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
    last, past, incidents = run[-1], Lineage(run), find_incidents(run)
    outcome = (last.summary or {}).get("outcome")
    finished = outcome == "finished"
    unwell = "troubled" if finished else "unfinished"
    if stop := next((d for d in last.decisions if d.action == "stop"), None):
        status, verb = ("stopped", "stopped") if stop.applied else (unwell, "would have stopped")
        headline = f"The guard {verb} the run at step {stop.step:,}"
        return Verdict(status, headline, stop.message, is_bad=True)
    if outcome == "stopped":
        message = plain((last.summary or {}).get("message"))
        return Verdict("stopped", "The guard stopped the run", message, is_bad=True)
    if has_crashed(last.summary or {}):
        headline = f"The run crashed{_where(last)}{how_it_ended(last.summary or {})}"
        problem = next(_problems(past, incidents), None)
        detail = problem[1] if problem else "The guard saw nothing in the training to explain that."
        return Verdict("crashed", headline, detail, is_bad=problem is not None)
    if last.last_step is None and len(run) == 1 and not finished:
        return NOTHING_RECORDED

    ending = "The run finished"
    if not finished:
        ending = "The run was interrupted" if outcome == "interrupted" else "The record ends"
        ending += _where(last) + how_it_ended(last.summary or {})
    for what, evidence in _problems(past, incidents):
        return Verdict(unwell, f"{ending}, but {what}", evidence, is_bad=True)
    trouble = count(len(incidents), "incident") if incidents else "no incident"
    remedies = _kept_remedies(past)
    observing = {segment.index for segment in run if segment.config.get("mode") == "observe"}
    if proposed := [d for d in remedies if not d.applied or d.segment in observing]:
        seen = trouble if incidents else "a fault"
        return Verdict(unwell, f"The guard saw {seen} and changed nothing", _at(proposed[0]))
    if not finished:
        return Verdict("unfinished", f"{ending}, with {trouble}", _cost(incidents))
    for doubt in _doubts(past):
        return Verdict("unjudged", f"{ending}, but the guard cannot tell how well", doubt)
    headline = f"{ending} {'after' if incidents else 'with'} {trouble}"
    return Verdict("rescued" if remedies else "clean", headline, _cost(incidents))


def judge_last_launch(runs: Sequence[Sequence[Segment]]) -> Verdict:
    """That of the last run, unless it went well and another model of the same script did not."""
    if not runs:
        return NOTHING_RECORDED
    last, launch = judge(runs[-1]), runs[-1][-1].launch
    others = (run for run in runs[:-1] if launch and run[-1].launch == launch)
    for run in others if last.status in ("clean", "rescued", "unjudged") else ():
        if (verdict := judge(run)).status in ("troubled", "stopped"):
            return replace(verdict, headline=f"{verdict.headline} (run {plain(run[-1].run_id)})")
    return last


def has_crashed(summary: Mapping[str, Any]) -> bool:
    """What a pre-emption brings down with it, such as a loader's worker, is no crash."""
    cause = summary.get("ended_by")
    if not isinstance(cause, dict) or "signal" in cause:
        return False
    status = cause.get("exit_status")
    return "exception" in cause or (isinstance(status, int) and status not in BY_SIGNAL)


def how_it_ended(summary: Mapping[str, Any]) -> str:
    """In brackets: the exception, the signal or the exit status. Empty if the log has none."""
    cause = summary.get("ended_by")
    names = {"exception": "", "signal": "", "exit_status": "exit status "}
    known = (
        [(word, cause.get(key)) for key, word in names.items()] if isinstance(cause, dict) else []
    )
    words = ", ".join(word + plain(value) for word, value in known if value is not None)
    return words and f" ({words})"


def back_to_untrained(past: Lineage) -> str:
    """Says from which step the loss was back towards the untrained model's, if it stayed there.

    The data may be the cause. The model is no better for that.
    """
    loss = _gain_lost(past)
    if loss is None or not MOST_LOST <= loss.share <= 2 - MOST_LOST or _why_blind(past):
        return ""
    return f"{loss.words}, about where the untrained model began ({number(past.curve.start)})"


def share_of_gain_lost(past: Lineage) -> float:
    """By the end of the run, whatever the cause. It is 1 at the untrained model's loss."""
    loss = _gain_lost(past)
    return 0.0 if loss is None or _why_blind(past) else loss.share


def no_gain(past: Lineage) -> str:
    """Says how a whole run ended no better than it began, if its loss is steady enough to tell."""
    curve = past.curve
    if not _is_flat(past) or _why_blind(past):
        return ""
    # In noisy batches a real gain can hide, unless the loss has clearly risen.
    least = -curve.noise if curve.noise > CLEAR_NOISE * curve.start else LEAST_GAIN * curve.start
    went = f"the loss went from {number(curve.start)} to {number(curve.end)}"
    return went if curve.start - curve.end < least else ""


def _problems(past: Lineage, incidents: Sequence[Incident]) -> Iterator[Finding]:
    """What was still wrong at the end, the likeliest cause first."""
    last = past.run[-1]
    warnings = {d.reason: d for d in last.decisions if d.action == "warn"}
    for bug in (d for reason, d in warnings.items() if reason in BUGS):
        yield "the guard saw a bug", _at(bug)
    if (idle := warnings.get("idle_parameters")) and (measure(idle, "share") or 0.0) > MUCH:
        yield "much of the model did not train", _at(idle)
    zero = ZERO_RATE * max((row.lr or 0.0 for row in past.rows), default=0.0)
    at_zero = list(takewhile(lambda row: row.lr is not None and row.lr <= zero, past.rows[::-1]))
    has_rate = zero or "zero_lr" in warnings  # some optimizers have none
    if has_rate and at_zero and (since := at_zero[-1].step) < (1 - MUCH) * past.rows[-1].step:
        yield "it stopped learning", f"The learning rate was zero from step {since:,} on."
    if past.logged and all(row.step in past.lost for row in past.logged):
        yield "no update survived", "Every logged step was skipped or discarded."
    if past.curve.is_dead:
        yield "it got worse", "The loss was not finite at the end."
    runaway = warnings.get("runaway")
    if runaway and past.curve and past.curve.end > RECOVERED * (measure(runaway, "loss") or 0.0):
        yield "it diverged", _at(runaway)
    if _why_blind(past):
        return
    if evidence := back_to_untrained(past):
        yield "it lost what it had learnt", f"{capital(evidence)}."
    evidence = past.curve.setback(past.last_rebaseline)
    for incident in incidents[-1:]:
        if incident.segment is last and incident.until is None and incident.outcome == "worse":
            evidence = evidence or incident.stayed_worse
    if evidence:
        yield "it got worse", f"{capital(evidence)}."
    if last.summary and (evidence := no_gain(past)):
        yield "it has not learnt", f"{capital(evidence)}."


def _doubts(past: Lineage) -> Iterator[str]:
    decisions, curve = past.decisions, past.curve
    if why := _why_blind(past):
        yield why
    yield from (_at(d) for d in decisions if d.reason in _SUSPICIONS and d.step > past.last_remedy)
    # A skip hides such a batch from the loss's level.
    failed = [d for d in decisions if blames_weights(d) and d.step > past.last_remedy]
    if failed[1:]:
        yield (
            f"From step {failed[0].step:,} on, {len(failed)} batches were skipped on which older "
            "weights had a normal loss. The final weights may fail on such inputs too."
        )
    changes = [d for d in decisions if d.action == "rebaseline" and d.applied]
    for change in (d for d in changes[-1:] if d.reason == "unexplained"):
        if above := curve.above(curve.end, -1, change.step):
            yield f"{_at(change)} The loss ended at {number(curve.end)}, {above}."
    if (loss := _gain_lost(past)) and loss.share > SOME_LOST:
        yield f"{capital(loss.words)}. That may be harder data, or a worse model."
    if _is_flat(past):
        yield f"Any gain is lost in the noise: the loss ended at {number(curve.end)}."


def _why_blind(past: Lineage) -> str:
    """Why the loss does not show how well the run went, if that is so."""
    curve = past.curve
    if not curve:
        return "The guard saw no loss, so it could not see the run get worse."
    if (judges := past.run[-1].config.get("loss_judges")) is not None:
        return "" if judges else "The setting loss_judges says that the loss does not show that."
    if (past.run[-1].summary or {}).get("several_losses"):
        return (
            "Several losses take turns, as in a GAN, so a lower one need not mean a better model."
        )
    said = [d for d in past.decisions if d.reason in ("loss_judges", "loss_cannot_judge")]
    if said and said[-1].reason == "loss_cannot_judge":
        return _at(said[-1])
    # A policy's loss begins at or below zero, and may rise or stay level as the policy learns.
    if curve.start <= curve.noise and curve.end > curve.start - curve.noise:
        return f"A loss that begins at {number(curve.start)} need not fall as the model learns."
    # So may a critic's, whose targets grow. Older weights then do as badly on the same batches.
    moved = [d for d in past.decisions if d.reason == "data_changed" and d.applied]
    if moved and min(curve.levels(-1)) > curve.start - curve.noise < curve.end:
        return f"The loss never clearly fell, and at step {moved[0].step:,} the data had changed."
    return ""


class _GainLost(NamedTuple):
    share: float
    words: str


def _gain_lost(past: Lineage) -> _GainLost | None:
    """How far the loss ended above its best, since the last change that the user announced."""
    announced = [d.step for d in past.decisions if d.reason in INTENDED]
    curve, levels = past.curve, past.curve.levels(max(announced, default=-1))
    if not levels or not curve.is_worse(curve.end, best := min(levels), SETBACK):
        return None
    if not (gain := curve.start - best) > curve.noise:
        return None
    since = curve.high_since((best + curve.end) / 2)
    words = f"from step {since:,} on the loss stayed high, and ended at {number(curve.end)}"
    return _GainLost((curve.end - best) / gain, f"{words} after a best of {number(best)}")


def _where(segment: Segment) -> str:
    return "" if segment.last_step is None else f" at step {segment.last_step:,}"


def _is_flat(past: Lineage) -> bool:
    """Only a log from the first step on, with one baseline, can show it."""
    rows, curve = past.logged, past.curve
    if not curve or rows[0].step or rows[-1].step < SHORTEST - 1 or past.last_rebaseline >= 0:
        return False
    return curve.start - curve.end < max(LEAST_GAIN * curve.start, curve.noise)


def _kept_remedies(past: Lineage) -> list[Decision]:
    light = (d for d in past.decisions if d.action in ("skip", *CLIPS) or d.reason in _REPAIRS)
    return sorted([*light, *past.remedies], key=lambda decision: decision.step)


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
