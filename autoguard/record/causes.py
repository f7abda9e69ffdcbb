"""Advice on the settings that a run's spikes, or its divergence, point to."""

from collections.abc import Iterator, Sequence
from typing import Any

from autoguard.record.evidence import measure
from autoguard.record.incidents import Incident
from autoguard.record.lineage import Lineage
from autoguard.record.text import count, number
from autoguard.record.types import Decision

CLIPS = ("tighten_clip", "clip")  # older logs have the second
FITTED = 1e-3  # of the first loss; below it the data is known by heart, and the gradient vanishes
SMALL_EPSILON = 1e-6
LONG_MEMORY = 0.99  # a beta2 from which the second moment lags a gradient that grows
REPEATED = 3  # spikes; fewer are accidents, and no reason to change a recipe


def spikes_of_the_model(incidents: Sequence[Incident]) -> list[Decision]:
    """The clips, but for those that a change of data explains."""
    own = (each for each in incidents if each.outcome not in ("data changed", "unexplained"))
    return [d for incident in own for d in incident.decisions if d.action in CLIPS]


def clip_notes(spikes: Sequence[Decision], past: Lineage, went_badly: bool) -> Iterator[str]:
    # A clip did not hold if a cut had to follow it.
    cut = max((d.step for d in past.remedies if d.action == "lower_lr"), default=-1)
    later = [d for d in spikes if d.step > cut and measure(d, "clipped_to")]
    if not later or (later[-1].action == "clip" and len(later) < REPEATED):
        return
    first, limit = later[0], number(min(measure(d, "clipped_to") or 0.0 for d in later))
    verb = "clipped" if first.applied else "would have clipped"
    failed = went_badly and first.applied
    outcome = ", and that was not enough. Try a tighter clip" if failed else ". Try that clip"
    yield (
        f"From step {first.step:,} the guard {verb} the gradient, to a norm as low as {limit}"
        f"{outcome} from the first step on, with clip_grad_norm_ or your trainer's setting."
    )


def adam_notes(
    spikes: Sequence[Decision], past: Lineage, groups: Sequence[dict[str, Any]]
) -> Iterator[str]:
    """`groups` are those of the summary."""
    epsilon, beta2 = _setting(groups, "eps"), _setting(groups, "beta2")
    if epsilon is None or beta2 is None or not past.curve:
        return
    fitted = FITTED * past.curve.start
    leaps = [d for d in spikes if 0 <= (measure(d, "typical_loss") or -1.0) < fitted]
    if leaps and epsilon < SMALL_EPSILON:
        yield (
            f"At step {leaps[0].step:,} the loss leapt up from nearly zero. Adam keeps its steps "
            f"full-sized while the gradient vanishes, unless its epsilon ({number(epsilon)}) "
            "damps them. Try eps=1e-4, or decay the learning rate."
        )
    elif len(spikes) >= REPEATED and beta2 >= LONG_MEMORY:
        yield (
            f"The gradient spiked {count(len(spikes), 'time')} under Adam. With a beta2 of "
            f"{beta2:g}, its second moment is slow to follow a gradient that grows, so those "
            "updates are too large. Try a beta2 of 0.95."
        )


def runaway_notes(past: Lineage) -> Iterator[str]:
    for runaway in [d for d in past.decisions if d.reason == "runaway"][:1]:
        yield (
            f"By step {runaway.step:,} the loss had grown by orders of magnitude, and a rollback "
            "was no cure. That is what a moving target does. If the targets come from a target "
            "network, it follows too fast: lower tau, or copy it less often."
        )


def _setting(groups: Sequence[dict[str, Any]], name: str) -> float | None:
    return next((value for group in groups if isinstance(value := group.get(name), float)), None)
