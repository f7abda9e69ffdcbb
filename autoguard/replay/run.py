"""Runs the predictor and the policy of training over the points of a past run."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace

from autoguard.config import GuardConfig
from autoguard.decide.policy import Policy
from autoguard.predict.observation import Observation
from autoguard.record.types import Decision, Metrics
from autoguard.replay.history import Point

FIRST_OVERFLOWS = 24  # rows


def replay(
    points: Iterable[Point], config: GuardConfig, with_metrics: bool = True
) -> tuple[list[Decision], list[Metrics]]:
    """The policy counts rows, however far apart; the results bear the file's step numbers."""
    points = list(points)
    policy = Policy(config.model_copy(update={"mode": "observe"}))
    policy.begin(0)
    decisions: list[Decision] = []
    metrics, bad_norms = [], 0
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
        if with_metrics:
            metrics.append(
                Metrics(step=step, loss=loss, grad_norm=norm, risk=policy.run.risk, lr=rate)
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
