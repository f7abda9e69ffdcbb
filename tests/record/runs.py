"""Made-up records of a run."""

import math
import random

from autoguard.record.segments import Segments
from autoguard.record.types import Decision, Metrics


def at(step, action, **fields):
    return Decision(step=step, action=action, **{"reason": "r", "message": "m", **fields})


def notice(step, reason, **evidence):
    return at(step, "warn", reason=reason, evidence={"notice": True, **evidence})


def falling(step):
    return 1 + 3 * math.exp(-step / 40)


def raised(by, first, last=math.inf):
    return lambda step: falling(step) + (by if first <= step < last else 0)


def finished(*decisions, loss=falling, noise=0.1, lr=lambda step: 0.1, norm=abs, **summary):
    """A noisy run of 600 steps."""
    draw = random.Random(0)
    metrics = [
        Metrics(
            step=step,
            loss=loss and loss(step) + draw.gauss(0, noise),
            grad_norm=norm(draw.lognormvariate(0, 0.3)),
            lr=lr(step),
        )
        for step in range(600)
    ]
    ending = {"kind": "summary", "outcome": "finished", **summary}
    (run,) = Segments.of([*decisions, *metrics, ending]).by_run()
    return run


SKIP = at(300, "skip", evidence={"typical_loss": 1.0})
CUT = [
    at(300, "rollback", evidence={"to_step": 250}),
    at(300, "lower_lr", lr_before=0.1, lr_after=0.01),
]
UNDO = [at(400, action, reason="no_better") for action in ("undo_rollback", "relax")]
