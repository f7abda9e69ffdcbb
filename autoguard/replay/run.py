"""Says what happened in a past run, and what the guard would have tried."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from autoguard import thresholds as t
from autoguard.config import GuardConfig
from autoguard.decide.policy import HEAVY, Policy
from autoguard.predict.observation import Observation
from autoguard.record.text import number
from autoguard.record.types import Decision, Metrics
from autoguard.replay.history import Point
from autoguard.replay.setbacks import Setback, find_setbacks

FIRST_OVERFLOWS = 24  # rows
MOST_METRICS = 100_000  # rows that are kept for the charts and the advice; the policy sees all


def replay(
    points: Iterable[Point], config: GuardConfig, with_metrics: bool = True
) -> tuple[list[Decision], list[Metrics]]:
    """The results bear the file's step numbers."""
    points = list(points)
    finite = [point for point in points if point.loss is not None and math.isfinite(point.loss)]
    steps, losses = [point.step for point in finite], [point.loss or 0.0 for point in finite]
    # First, so that their arrays are gone before the metrics take their memory.
    setbacks = list(find_setbacks(steps, losses, _norms(finite), config.sensitivity**-0.5))
    decisions, metrics = _run_policy(points, config, with_metrics)
    # With no comparison the policy must take a lasting rise for the data's. The log shows more.
    decisions = [
        d for d in decisions if not (d.action == "rebaseline" and "old_loss" in d.evidence)
    ]
    remedies = [d.step for d in decisions if d.action in HEAVY]
    ending = next((point.loss for point in reversed(points) if point.loss is not None), 0.0)
    for setback in setbacks:
        answered = any(steps[setback.onset] <= step <= steps[setback.seen] for step in remedies)
        decisions.append(_what_was_seen(setback, steps, ending))
        decisions += () if answered or not setback.sign else _what_to_try(setback, finite)
    return sorted(decisions, key=lambda decision: decision.step), metrics


def _run_policy(
    points: list[Point], config: GuardConfig, with_metrics: bool
) -> tuple[list[Decision], list[Metrics]]:
    """The policy counts rows, however far apart."""
    policy = Policy(config.model_copy(update={"mode": "observe"}))
    policy.begin(0)
    decisions: list[Decision] = []
    metrics, bad_norms, stride = [], 0, 1 + len(points) // MOST_METRICS
    for row, (step, loss, norm, rate) in enumerate(points):
        rates = [rate] if rate is not None and math.isfinite(rate) else []
        seen = Observation(row, loss, norm, rates)
        # A log does not say whether a scaler was at work, but that is the usual cause of a lone
        # non-finite norm, and of a run of them at the start.
        finite_loss = loss is None or math.isfinite(loss)
        bad_norms = bad_norms + 1 if norm is not None and not math.isfinite(norm) else 0
        seen.overflow = finite_loss and 0 < bad_norms <= (FIRST_OVERFLOWS if bad_norms > row else 1)
        for made in policy.decide(seen).decisions:
            decisions.append(_in_file_steps(made, points))
        if with_metrics and (row % stride == 0 or not seen.is_finite):
            metrics.append(
                Metrics(step=step, loss=loss, grad_norm=norm, risk=policy.run.risk, lr=rate)
            )
    return decisions, metrics


def _in_file_steps(decision: Decision, points: list[Point]) -> Decision:
    row, evidence, message = decision.step, dict(decision.evidence), decision.message
    step = points[row].step
    if "to_step" in evidence:
        to_step = points[min(evidence["to_step"], row)].step
        evidence |= {"to_step": to_step, "discarded_steps": step - to_step}
        message = re.sub(r"to step \d+", f"to step {to_step}", message)
    if "over_steps" in evidence:
        evidence["over_steps"] = step - points[max(row - evidence["over_steps"], 0)].step
        message = re.sub(r"within \d+", f"within {evidence['over_steps']}", message)
    return replace(decision, step=step, message=message, evidence=evidence)


def _norms(points: list[Point]) -> list[float]:
    """Where one is missing or not finite, the one before it stands in."""
    norms = [math.nan if point.grad_norm is None else point.grad_norm for point in points]
    first = next(filter(math.isfinite, norms), 0.0)
    return list(accumulate(norms, lambda a, b: b if math.isfinite(b) else a, initial=first))[1:]


def _what_was_seen(setback: Setback, steps: list[int], ending: float) -> Decision:
    last = setback.last if math.isfinite(ending) else ending
    onset, back = steps[setback.onset], setback.recovered and steps[setback.recovered]
    how = "jumped" if setback.sudden else "crept up"
    how = "rose" if setback.sudden and setback.peak_row - setback.onset > t.BLOCK else how
    rose = f"{how} from {number(setback.before)} to {number(setback.peak)}"
    fate = f"was back by step {back}" if back else "never got back"
    rose_again = back and not last < (setback.before + setback.peak) / 2
    message = (
        f"the run got worse from step {onset}: the loss {rose} "
        f"(at step {steps[setback.peak_row]}), {fate}, "
        f"{'but later rose again, and' if rose_again else 'and'} ended at {number(last)}"
    )
    if not setback.sign:
        message += (
            ". A log cannot tell damage from harder data: the live guard would have tried "
            "older weights on the same batches, and gone back if they did better"
        )
    evidence = {"onset_step": onset, "recovered_step": back, "final_loss": last}
    evidence |= {"loss": setback.peak, "typical_loss": setback.before}
    return Decision(
        step=steps[setback.seen],
        action="warn",
        reason="got_worse",
        message=message,
        evidence=evidence,
        applied=False,
    )


def _what_to_try(setback: Setback, points: list[Point]) -> Iterator[Decision]:
    sound, (step, _, _, rate) = points[max(setback.onset - 1, 0)], points[setback.seen]
    reason = "loss_jump" if setback.sudden else "loss_drift"
    rollback = Decision(
        step=step,
        action="rollback",
        reason=reason,
        message=f"{setback.sign}, so the guard would have tried going back to step {sound.step}",
        evidence={"to_step": sound.step, "discarded_steps": step - sound.step},
        applied=False,
    )
    yield rollback
    # As in training, only what comes out of the blue, at a rate that has worked, gets no cut.
    early = points[: setback.onset // 2] if setback.onset >= t.HISTORY else []
    worked = max((point.lr or 0.0 for point in early), default=0.0)
    if rate and math.isfinite(rate) and (not setback.sudden or rate > t.LR_RISE * worked):
        lower = t.CUT * min(rate, sound.lr or rate)
        message = f"it would have capped the learning rate at {lower:.3g}, in place of {rate:.3g}"
        cut = replace(rollback, action="lower_lr", message=message, evidence={})
        yield replace(cut, lr_before=rate, lr_after=lower)
