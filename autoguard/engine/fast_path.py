"""The healthy step: one read from the device, a check of the policy's bounds, and the update.

The policy sets the bounds at the end of a step on the slow path. Any step within them is one that
it would let pass unchanged, so it need not hear of these steps until later, in `catch_up`.
"""

import math
from collections.abc import Callable
from operator import le
from typing import Any

from autoguard.act.rates import scheduled_rates
from autoguard.act.scale import COLLAPSED, Scaling
from autoguard.engine import measuring
from autoguard.engine.run import Run
from autoguard.measure.gradients import parameters_of
from autoguard.measure.meter import Scalar
from autoguard.predict.observation import Observation


def try_step(run: Run, update: Callable[[], Any], scaling: Scaling) -> bool:
    """Collective. Returns False, with nothing changed, if the step needs the slow path."""
    bounds, optimizer = run.bounds, run.state.optimizers[0]
    if bounds is None or len(run.fast_steps) >= bounds.steps:
        return False

    # Queue all that is to be measured. After an error here, a rank still joins the others' read.
    norm, has_news = None, True
    totals: list[Scalar] = [0.0, 0.0, 0.0, 0.0, 0.0]
    with run.boundary:
        params = parameters_of(optimizer)
        norm, clipped_away = measuring.gradient_norm(run, 0, params, scaling.grad_scale, scaling)
        changes = run.inspector.screen_buffers(True), run.untrained.look(run.age)
        totals = [clipped_away, *changes, *run.weights.look()]
        has_news = run.state.has_grown(0, params) or measuring.has_news(run)

    # The one wait for the device, and the one collective. The device idles until the update.
    reading = run.meter.read(norm, scheduled_rates(optimizer), scaling.scale, has_news, totals)
    clipped_away, spoilt_buffers, untrained_changed, written, last_update = reading.totals
    loss, grad_norm, rates = reading.loss, reading.grad_norm, reading.rates
    if reading.has_news or grad_norm is None or spoilt_buffers or untrained_changed:
        return False
    if clipped_away:
        grad_norm = run.backward.norm_before_clip(grad_norm, clipped_away)
    if not (
        grad_norm <= bounds.grad_norm
        and min(rates) >= 0
        and all(map(le, rates, bounds.rates))
        and written <= bounds.write * last_update
        and (reading.scale is None or reading.scale >= COLLAPSED)
        and (loss is None or -math.inf < loss <= bounds.loss)
    ):
        return False
    if loss is not None and loss > bounds.high_loss:
        bounds.high_losses -= 1
        if bounds.high_losses < 0:
            return False

    try:
        run.state.note_user_settings()
        update()
    finally:
        run.fast_steps.append((loss, grad_norm, rates))
        run.step += 1
        run.end_step(0)
        run.scale.note_good(reading.scale)
        with run.boundary:
            measuring.note_update(run)
            if run.store is not None:
                run.state.buffers.save(only_moving=True)
    return True


def catch_up(run: Run) -> None:
    """Gives the policy, the checks and the log the steps that took the fast path.

    Call it before any of them is read. It touches no tensor, and is not collective.
    """
    if not run.fast_steps:
        return
    with run, run.boundary:
        steps, run.fast_steps = run.fast_steps, []
        if run.bounds is not None:
            run.bounds.steps -= len(steps)
        run.recorder.tally.applied += len(steps)
        for step, (loss, grad_norm, rates) in enumerate(steps, run.step - len(steps)):
            seen = Observation(step, loss, grad_norm, rates, has_scheduler=run.has_scheduler)
            run.inspector.note(seen)
            for decision in run.policy.accept(seen):
                run.recorder.decide(decision, announce=False)
            run.record_metrics(seen)
