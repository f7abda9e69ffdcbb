"""Statistics raise suspicion, and these decide: are the weights damaged, and did a remedy help?"""

import math
from dataclasses import dataclass, field

from autoguard import thresholds as t
from autoguard.decide.ceiling import Ceiling
from autoguard.decide.ladder import Finding
from autoguard.decide.snapshot_history import Snapshot
from autoguard.predict import stats
from autoguard.predict.assessment import Assessment


@dataclass(slots=True)
class Incident:
    """A high loss that is being watched.

    Attributes:
        since: The step at which it was noticed.
        patience: The steps that it is given to heal.
        next_check: The step of the next comparison.
        sudden: The loss jumped, and did not creep up.
        peak_risk: The highest risk in the meantime.
        peak_norm: The highest gradient norm of any window, outliers aside.
        levels: The median loss at the last times that a check was due.
        damage: At each comparison, the share of the gain by which the live weights were worse.
        held: The snapshot's loss in a hold, until the live weights have been seen again after it.
    """

    since: int
    patience: int
    next_check: int
    sudden: bool
    peak_risk: float = 0.0
    peak_norm: float = 0.0
    levels: list[float] = field(default_factory=list)
    damage: list[float] = field(default_factory=list)
    held: float | None = None

    def note(self, live: float, old: float, now: Assessment) -> float:
        self.damage.append(_excess(live, old, now))
        return self.damage[-1]

    def is_due(self, step: int, now: Assessment) -> bool:
        """Whether to check now. Checks come more rarely the longer that they decide nothing."""
        self.peak_risk = max(self.peak_risk, now.risk)
        self.peak_norm = max(self.peak_norm, now.recent.high_norm)
        if now.has_jumped and not (self.sudden or self.shows_damage(now)):
            self.since, self.next_check, self.sudden = step, step, True
        if step < self.next_check:
            return False
        self.next_check = step + max(self.patience // 2, (step - self.since) // 4)
        return True

    def exceeds(self, damage: float, now: Assessment) -> bool:
        return damage > tolerance(now)

    def weigh(self, step: int, now: Assessment) -> Finding | None:
        """The verdict of the comparisons on the same batch, if they have one."""
        last = self.damage[-t.STREAK :]
        if self.exceeds(last[-1], now) and not self.shows_damage(now):
            self.next_check = step + 1  # so that a checkpoint soon gets the better weights
        if step - self.since < self.patience // 2:
            return None
        # Under a rising rate a false acquittal is dear: the best weights would be forgotten.
        needed = t.STREAK if tolerance(now) == t.DAMAGE_AT_NEW_RATE else 2
        if (
            len(last) >= needed
            and (self.sudden or not now.climb or now.risk < t.WARN_RISK)
            and self.blames_data(max(last[-needed:]), now)
            and not self.may_be_junk(step, now)
        ):
            return Finding.DATA_CHANGED
        lasting = len(last) == t.STREAK and step - self.since >= self.patience
        healing = last[-1] < t.HEALING * last[0]
        return Finding.DAMAGED if lasting and self.exceeds(min(last), now) and not healing else None

    def blames_data(self, damage: float, now: Assessment) -> bool:
        """The weights explain little of the rise."""
        rise = max(now.rise, now.latest - now.best.loss)
        return damage * now.unit < rise / (t.STREAK if self.exceeds(damage, now) else 2)

    def may_be_junk(self, step: int, now: Assessment) -> bool:
        """Junk labels look like new data, and bring the loss near an untrained model's.

        Such a level is slow to become normal, so that the snapshot from before it is still the best
        when the junk ends.
        """
        near = now.gain / 3 < now.rise < 1.5 * now.gain and now.has_learnt and self.sudden
        return near and (now.is_untrained or step - self.since < 4 * self.patience)

    def is_lasting(self, now: Assessment) -> bool:
        """Without comparisons: the loss has been clearly high for a while, and is not mending."""
        self.levels = [*self.levels[1 - t.STREAK :], now.rise]
        clear = min(self.levels) > max(tolerance(now), t.DAMAGE_AT_NEW_RATE) * now.unit
        return clear and len(self.levels) == t.STREAK and now.rise > t.HEALING * self.levels[0]

    def shows_damage(self, now: Assessment) -> bool:
        twice = len(self.damage) > 1 and self.exceeds(min(self.damage[-2:]), now)
        return twice or self.held is not None


def _excess(loss: float, other: float, run: Assessment) -> float:
    """As a share of the gain. A batch with a larger loss has larger differences too."""
    unit = max(run.unit, abs(other) / 2)
    return (loss - other) / unit if unit else 0.0


def tolerance(now: Assessment) -> float:
    """The damage that a healthy run may show. A higher rate keeps the loss higher."""
    if now.recent.rate <= t.RATE_RISE * now.best.rate:
        return t.DAMAGE
    known = now.recent.rate <= t.RATE_RISE * now.top_rate
    return t.DAMAGE_AT_RESTART if known else t.DAMAGE_AT_NEW_RATE


@dataclass(slots=True)
class Hold:
    """Stands in for a comparison where a batch cannot be evaluated again.

    Attributes:
        optimizer: Whose losses count.
        steps: The batches that the old weights are to meet.
        deadline: The step at which it ends even if that optimizer has stopped stepping.
        old: The snapshot that is in place.
        for_streak: It asks only whether the old weights can take these batches at all.
        losses: Theirs so far.
        failed: They could not.
    """

    optimizer: int
    steps: int
    deadline: int
    old: Snapshot
    for_streak: bool
    losses: list[float] = field(default_factory=list)
    failed: bool = False


@dataclass(slots=True)
class Trial:
    """A rollback or a cut that must prove itself against the state that it replaced.

    Attributes:
        since: The step at which it began.
        ends: The step by which it must have won.
        next_check: The step of the next comparison.
        updates: Those of the weights that it began from.
        rival: The run as it stood when it was set aside.
        ceilings: The rates before it.
        is_contest: Nothing had shown the state that was set aside to be damaged.
        is_rematch: That state had just won a contest itself.
        leads: At each comparison, the share of the gain by which the remedy was ahead.
    """

    since: int
    ends: int
    next_check: int
    updates: int
    rival: Assessment
    ceilings: list[Ceiling]
    is_contest: bool
    is_rematch: bool = False
    leads: list[float] = field(default_factory=list)

    def is_due(self, step: int) -> bool:
        if step < self.next_check:
            return False
        ahead = bool(self.leads) and self.leads[-1] > t.CLEAR_WIN
        self.next_check = step + (1 if ahead else max((self.ends - step) // t.STREAK, 1))
        return True

    def note(self, live: float, rival: float) -> None:
        lead = -_excess(live, rival, self.rival)
        self.leads.append(lead if math.isfinite(lead) else float(math.isfinite(live)))

    @property
    def lead(self) -> float:
        return stats.median(self.leads[-t.STREAK :] or [0.0])

    @property
    def is_unproven_contest(self) -> bool:
        """The state that was set aside is still the better one."""
        return self.is_contest and self.lead <= 0

    def weigh(self, step: int, now: Assessment, scheduled: float) -> Finding | None:
        if len(self.leads) < t.STREAK:
            return None
        if min(self.leads[-t.STREAK :]) > t.CLEAR_WIN:
            return Finding.REMEDY_WON
        if step < self.ends:
            return None
        won = self.lead > self._lead_needed(now, scheduled)
        return Finding.REMEDY_WON if won else Finding.REMEDY_LOST

    def _lead_needed(self, now: Assessment, scheduled: float) -> float:
        """Where the rival's rate is in doubt as well, a draw goes to the lower one."""
        climbed = scheduled > t.RATE_RISE * max(ceiling.scheduled for ceiling in self.ceilings) > 0
        if climbed and (self.rival.is_high or self.rival.update_size > t.LARGE_UPDATE):
            return -t.DAMAGE  # it would come back to a higher rate than it has met
        if self.is_rematch:
            return 0.0
        # From the start, a sound rate clearly beats a tenth of itself.
        from_start = self.is_contest and not self.updates
        return -t.DAMAGE if from_start and now.has_learnt else t.CLEAR_WIN
