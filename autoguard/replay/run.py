"""Runs the predictor and the policy of training over the points of a past run."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from autoguard.config import GuardConfig
from autoguard.decide.modes import Observer
from autoguard.predict.observation import Observation
from autoguard.record.types import Decision, Metrics
from autoguard.replay.history import Point


def replay(points: Iterable[Point], config: GuardConfig) -> tuple[list[Decision], list[Metrics]]:
    """The policy counts rows, however far apart; the results bear the file's step numbers."""
    points = list(points)
    policy = Observer(config.model_copy(update={"mode": "observe"}))
    policy.begin(0)
    decisions: list[Decision] = []
    metrics = []
    for row, (step, loss, norm, rate) in enumerate(points):
        known_rate = rate is not None and math.isfinite(rate)
        seen = Observation(row, loss, norm, (rate,) if known_rate else ())  # type: ignore[arg-type]
        # A log does not say whether a scaler was at work, but that is the usual cause.
        finite_loss = loss is None or math.isfinite(loss)
        seen.overflow = finite_loss and norm is not None and not math.isfinite(norm)
        decisions += (_in_file_steps(made, points) for made in policy.decide(seen).decisions)
        risk, clip = policy.channel.predictor.risk, policy.channel.clip_norm
        metrics.append(
            Metrics(step=step, loss=loss, grad_norm=norm, risk=risk, lr=rate, clip_norm=clip)
        )
    return decisions, metrics


def _in_file_steps(decision: Decision, points: list[Point]) -> Decision:
    step = points[decision.step].step
    if "to_step" not in decision.evidence:
        return replace(decision, step=step)
    to_step = points[min(decision.evidence["to_step"], decision.step)].step
    evidence = {**decision.evidence, "to_step": to_step, "discarded_steps": step - to_step}
    message = re.sub(r"to step \d+", f"to step {to_step}", decision.message)
    return replace(decision, step=step, message=message, evidence=evidence)
