"""The records of the log, as Python sees them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Decision:
    """One thing that the guard did, or would have done, and why.

    Attributes:
        step: Optimizer-step attempts before this one. A rollback does not rewind it.
        action: `warn`, `tighten_clip`, `loosen_clip`, `skip`, `rescale`, `lower_lr`, `rollback`,
            `undo_rollback`, `rebaseline`, `relax` or `stop`. Other releases may log more.
        reason: The cause, for programs. Later releases may add more.
        message: The cause and the response in one sentence, for people.
        evidence: The numbers behind the decision.
        applied: False when the guard only observed.
        batch: Index of the batch in its epoch, where the framework gives it.
        epoch: The epoch, where the framework gives it.
        rank: The rank that saw the fault, when one of several stands out.
        lr_before: Effective learning rate before the decision (the largest of the groups).
        lr_after: The same, after it.
        clip_before: The guard's clip norm before the decision; None when it does not clip.
        clip_after: The same, after it.
        run_id: Names the run. It survives a resume.
        segment: Grows at each resume, since resuming an older checkpoint repeats step numbers.
        time: Seconds since the Unix epoch. No decision depends on it.
    """

    step: int
    action: str
    reason: str
    message: str
    evidence: dict[str, Any] = field(default_factory=dict)
    applied: bool = True
    batch: int | None = None
    epoch: int | None = None
    rank: int | None = None
    lr_before: float | None = None
    lr_after: float | None = None
    clip_before: float | None = None
    clip_after: float | None = None
    run_id: str = ""
    segment: int = 0
    time: float | None = field(default=None, compare=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class Metrics:
    """What the guard measured at one step.

    Attributes:
        step: Counted as in `Decision`.
        loss: The raw loss, averaged over micro-batches and ranks; None when it is not given.
        grad_norm: The true gradient norm: unscaled, and before any clipping.
        risk: The divergence risk, from 0 to 1.
        lr: The effective learning rate (the largest of the groups).
        clip_norm: The guard's clip norm; None when it does not clip.
        run_id: As in `Decision`.
        segment: As in `Decision`.
    """

    step: int
    loss: float | None = None
    grad_norm: float | None = None
    risk: float = 0.0
    lr: float | None = None
    clip_norm: float | None = None
    run_id: str = ""
    segment: int = 0
