"""Keeps the risk up to date, and answers a high one: with a tighter clip, or with a warning."""

import math

from autoguard import thresholds as t
from autoguard.decide import messages
from autoguard.decide.actions import Action, Log, TightenClip
from autoguard.decide.context import StepContext
from autoguard.decide.phases import Phases
from autoguard.predict import risk, trend


def measure_trend(step: StepContext) -> None:
    """The slow signals. They change little from one step to the next."""
    run, recent, progress = step.run, step.recent, step.run.progress
    run.trend = None
    if progress.history_buckets and not run.cannot_judge:
        age, pace = run.budgets.updates - progress.since, progress.blocks[-1]
        now = recent.level, recent.noise, recent.norm, pace.rate, pace.relative_update
        bucket = trend.Bucket(age - t.BLOCK, age, *now)
        run.trend = trend.measure(progress.history_buckets, bucket, step.untrained_loss)
    run.trend_evidence = risk.trend_evidence(run.trend)


def assess(step: StepContext, phases: Phases) -> list[Action]:
    """For each step whose update goes ahead, before it does."""
    run, recent = step.run, step.recent
    step.spike = recent.note_spike(step.seen, step.sgd_rate)
    from_spikes = risk.spike_evidence(recent.spike_signals)
    run.risk = risk.estimate(run.trend_evidence + from_spikes, step.caution)
    if run.risk < t.WARN_RISK / 2:
        run.has_warned = False
    actions = _warning(step, from_spikes) if run.risk >= t.WARN_RISK else []
    if run.risk >= threshold(step) and recent.norms and step.seen.optimizer not in phases.at_risk:
        actions.append(TightenClip(t.LEAST_SPIKE * recent.usual_norm))
    return actions


def _warning(step: StepContext, from_spikes: float) -> list[Action]:
    """A spike that is clipped is logged as that. One that the user's clip catches is no news."""
    run = step.run
    if run.has_warned:
        return []
    if run.trend is not None and run.trend_evidence > from_spikes:
        finding, numbers = messages.about_trend(run.trend, run.risk)
    elif step.spike is not None and threshold(step) == math.inf:
        finding, numbers = messages.about_spike(step.spike, run.risk)
    else:
        return []
    run.has_warned = True
    return [Log("warn", finding, numbers)]


def is_low(step: StepContext) -> bool:
    return step.run.risk < max(threshold(step) / 2, t.CALM_RISK)


def threshold(step: StepContext) -> float:
    """The risk at which the clip is tightened."""
    config = step.config
    return math.inf if config.mode == "stop" else config.clip_at_risk or math.inf
