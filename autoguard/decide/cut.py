"""How far to go back for a cut of the learning rate, and how deep that cut is."""

import math
from itertools import zip_longest

from autoguard import thresholds as t
from autoguard.decide.run_state import RunState
from autoguard.decide.snapshot_history import Snapshot


def aim(run: RunState, sound: Snapshot, share: float) -> tuple[Snapshot, list[float]]:
    """The snapshot, and each group's rate: `share` of it at most, less if updates are large.

    Damage comes before the loss shows it. So weights that were moving far are passed over, back to
    a steady rate that has been left, if there is one.
    """
    rates, lower = run.lr_cap.rates, _lower_rates(run, share)
    usable = [snapshot for snapshot in run.history.usable() if snapshot.step <= sound.step]
    for snapshot in reversed(usable):
        block, worked = snapshot.block, snapshot.progress.worked_rate
        if worked and snapshot.progress.is_steady and 2 * worked < max(rates):
            return snapshot, [rate * worked / max(rates) for rate in rates]
        calm = block is None or block.rate <= 2 * max(lower) or block.relative_update <= 2 * t.AIM
        if calm or (snapshot.progress.is_steady and snapshot.updates >= t.WAIT):
            return snapshot, lower
    return usable[0], lower


def _lower_rates(run: RunState, share: float) -> list[float]:
    rates, best = run.lr_cap.rates, run.progress.best
    mildest = share * min(run.progress.worked_rate / max(rates) or 1.0, 1.0)
    seen = [
        [t.SETTLED * each for each in run.update_per_lr],
        *(block.update_per_lr for block in run.progress.blocks[-t.LAST_BLOCKS :]),
    ]
    update_per_lr = [max(group) for _, *group in zip_longest(rates, *seen, fillvalue=0.0)]
    first = run.recents[run.lead].first if run.lead in run.recents else None
    left = run.progress.left(best.loss, first or 0.0) if best else 1.0
    aims = [t.AIM / left / (each or max(update_per_lr) or math.ulp(1.0)) for each in update_per_lr]
    return [min(mildest * rate, aim) for rate, aim in zip(rates, aims, strict=False)]
