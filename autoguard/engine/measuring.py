"""From a step's tensors to the policy's observation."""

import math
from dataclasses import dataclass

from torch import Tensor

from autoguard.act import scale as loss_scale
from autoguard.act.rates import scheduled_rates, sgd_rate
from autoguard.act.scale import Scaling
from autoguard.diagnose.diagnosis import Fault
from autoguard.engine.run import Run
from autoguard.measure import gradients
from autoguard.measure.gradients import parameters_of
from autoguard.measure.meter import Reading, Scalar
from autoguard.predict.observation import Observation

Member = tuple[list[Tensor], Tensor | None]
# What the slow path sums over the ranks, beside the loss and the norm.
TOTALS = (
    *("regrouped", "cannot_compare", "in_part", "micro_batches", "passes", "failed"),
    *("clipped_away", "idle", "written", "last_update", "untrained_changed"),
)


@dataclass(slots=True)
class Measured:
    """One step on the slow path, alike on all ranks.

    Attributes:
        params: Those of all the optimizers that share the step.
        members: The same for each of them, with the loss scale that its gradients still carry.
        totals: By the names in `TOTALS`.
        doubts: The sums of those of the snapshots.
        fault: Where a non-finite value was born, if that was seen.
    """

    seen: Observation
    reading: Reading
    params: list[Tensor]
    members: list[Member]
    totals: dict[str, float]
    doubts: list[float]
    fault: Fault | None = None


# For both paths.


def gradient_norm(
    run: Run, index: int, params: list[Tensor], carried: Tensor | None, scaling: Scaling
) -> tuple[Tensor | None, Scalar]:
    """This rank's share, and what a clip that nobody announced took from its square."""
    norm = run.meter.true_norm(index, params, carried)
    is_known = index in run.meter.early_norms or (scaling.active and scaling.scale is None)
    if norm is None or is_known:
        return norm, 0.0
    factor = run.backward.clip_factor(index, scaling.scale if carried is None else None)
    return norm, 0.0 if factor is None else norm.square() * (factor.to(norm.device).square() - 1)


def has_news(run: Run) -> bool:
    """Whether this rank has something that all of them must look at together."""
    is_lost = run.store is not None and run.store.lost
    return bool(is_lost or run.boundary.unreported or run.ids.fault or run.inspector.has_news)


def note_update(run: Run, same_step: bool = False) -> None:
    run.weights.updated(same_step)
    run.state.note_own_settings()


# For the slow path.


def measure(run: Run, indices: list[int], scaling: Scaling) -> Measured:
    """Collective, with one host read. The optimizer that leads the step comes first."""
    meter, optimizers = run.meter, run.state.optimizers
    members = _members(run, indices, scaling)
    params = [param for own, _ in members for param in own]
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    rates = [rate for optimizer in optimizers for rate in scheduled_rates(optimizer)]
    doubts = run.store.doubts() if run.store else []
    totals: dict[str, Scalar] = {**dict.fromkeys(TOTALS, 0.0), "failed": 1.0}
    moves: list[Scalar] = [0.0] * len(groups) if run.policy.relative_updates_due else []
    norm = None
    with run.boundary:  # after an error here, a rank still joins the others' read
        norm, totals["clipped_away"] = _norm_of_all(run, indices, members, scaling)
        totals["failed"] = 0.0
        totals |= _about_the_batch(run) | _about_the_model(run, indices, params)
        if moves:
            moves = [*run.movement.measure(), *moves][: len(groups)]
    all_totals = [*doubts, *totals.values(), *moves]
    reading = meter.read(norm, rates, scaling.scale, has_news(run), all_totals)
    sums = iter(reading.totals)
    doubt_sums = [next(sums) for _ in doubts]
    total = {name: next(sums) for name in totals}
    if total["clipped_away"] and reading.grad_norm:
        reading.grad_norm = run.backward.norm_before_clip(reading.grad_norm, total["clipped_away"])
    reading.idle = total["idle"]
    seen = Observation(
        run.step,
        reading.loss,
        reading.grad_norm,
        reading.rates,
        optimizer=indices[0],
        decay=sum([d for g in groups if isinstance(d := g.get("weight_decay"), float)]),
        has_scheduler="initial_lr" in groups[0],
        sgd_rate=sgd_rate(optimizers, indices, reading.rates),
        relative_updates=[move / run.ranks.size for move in sums],
        weight_norm=None if reading.state_suspect else reading.state_screen or None,
        remaining=run.remaining,
        may_end_unseen=run.may_end_unseen,
        regrouped=bool(total["regrouped"]),
        can_compare=not total["cannot_compare"],
    )
    return Measured(seen, reading, params, members, total, doubt_sums)


def norm_now(run: Run, now: Measured) -> float:
    """Collective. Of the gradient as the optimizer would get it: unscaled, and after clips."""
    norms = (float(run.meter.whole_norm(own)) / float(scale or 1.0) for own, scale in now.members)
    return math.hypot(*norms)


def screen_now(run: Run, now: Measured) -> None:
    """Collective. Adds the size of the weights to a reading that has been made."""
    own = 0.0
    with run.boundary:
        own = float(run.inspector.audit.screen())
    now.reading.state_screen = size = sum(run.ranks.gather(own))
    now.seen.weight_norm = size if 0 < size < math.inf else None


def is_bad(run: Run, now: Measured, scaling: Scaling) -> bool:
    """Tells a fault from a routine overflow, and keeps the loss scale usable."""
    seen, scale = now.seen, now.reading.scale
    if scale is not None and scale < loss_scale.COLLAPSED:
        seen.grad_norm = math.nan
    elif seen.grad_norm is None and scaling.found_inf:  # the norm could not be measured
        seen.grad_norm = math.inf
    if math.isfinite(seen.grad_norm or 0.0):
        run.scale.note_good(scale)
        return False
    finite_loss = math.isfinite(seen.loss or 0.0)
    if scaling.active and finite_loss and (scale is None or scale > loss_scale.LOWEST_USEFUL):
        seen.overflow = True
        run.scale.note_overflow(scale)
        return run.policy.overflows_persist
    # A forward pass cannot show whether older weights would give a finite gradient.
    seen.can_compare &= not finite_loss
    if run.config.mode != "observe":
        run.scale.note_fault(scale)
    return True


def _members(run: Run, indices: list[int], scaling: Scaling) -> list[Member]:
    first, *others = (run.state.optimizers[index] for index in indices)
    members: list[Member] = [(parameters_of(first), scaling.grad_scale)]
    for optimizer in others:
        known = {id(param) for own, _ in members for param in own}
        params = [param for param in parameters_of(optimizer) if id(param) not in known]
        members.append((params, run.scale.carried_by(optimizer) if scaling.active else None))
    return members


def _norm_of_all(
    run: Run, indices: list[int], members: list[Member], scaling: Scaling
) -> tuple[Tensor | None, Scalar]:
    pairs = zip(indices, members, strict=True)
    found = [gradient_norm(run, index, *member, scaling) for index, member in pairs]
    if not found[1:]:
        return found[0]
    norms = [norm for norm, _ in found if norm is not None]
    return gradients.total(norms) if norms else None, sum(taken for _, taken in found)


def _about_the_batch(run: Run) -> dict[str, Scalar]:
    given, kept = len(run.meter.losses), len(run.window.recomputes)
    can_compare = run.config.recompute and run.comparison is not None and run.comparison.available
    return {
        "cannot_compare": float(not (can_compare and kept)),
        "in_part": float(kept < given),
        "micro_batches": given / run.ranks.size,
        "passes": float(run.backward.passes),
    }


def _about_the_model(run: Run, indices: list[int], params: list[Tensor]) -> dict[str, Scalar]:
    meter, inspector, state = run.meter, run.inspector, run.state
    if run.store is not None and run.policy.audit_due and not meter.screened_update:
        meter.state_screen = inspector.audit.screen()
    inspector.pause()
    meter.add_to_screen(inspector.screen_buffers(False) if run.ids.fault is None else math.nan)
    written, last_update = run.weights.look()
    grown = (state.has_grown(index, parameters_of(state.optimizers[index])) for index in indices)
    return {
        "regrouped": float(any(grown)),
        "idle": inspector.screen_idle(indices[0], params),
        "written": written,
        "last_update": last_update,
        "untrained_changed": run.untrained.look(run.age),
    }
