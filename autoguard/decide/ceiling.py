"""A cut is a ceiling on the rate, since a rising warm-up would outgrow a multiplier."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autoguard.thresholds import CUT, RATE_JUMP, RATE_RISE


@dataclass(slots=True)
class Group:
    """The rate of one parameter group.

    Attributes:
        scheduled: The rate that the schedule asks for now.
        cap: The most that it may have; None when it is not cut.
        peak: The highest scheduled rate since the cut. Dividing by it keeps the decay's shape.
    """

    scheduled: float = 0.0
    cap: float | None = None
    peak: float = 0.0

    @property
    def scale(self) -> float:
        if self.scheduled < 0:  # a decay that was stepped past its end would climb the loss
            return 0.0
        return 1.0 if self.cap is None or self.peak <= self.cap else self.cap / self.peak


@dataclass(slots=True)
class Ceiling:
    """The rates of one optimizer.

    Attributes:
        schedule: The scheduled rates at the last step.
        rate: The effective rate of the fastest group.
        scales: What to multiply each group's rate by; empty if nothing is lowered.
        jumped: The schedule rose abruptly, and has not come back.
        flat: It was the same at the last two steps.
        resumed: It has not been seen since a checkpoint was loaded.
    """

    groups: list[Group] = field(default_factory=list)
    schedule: list[float] = field(default_factory=list)
    rate: float = 0.0
    scales: list[float] = field(default_factory=list)
    jumped: bool = False
    flat: bool = False
    resumed: bool = False

    @property
    def scheduled(self) -> float:
        return max(self.schedule, default=0.0)

    @property
    def cap(self) -> float | None:
        return max((group.cap for group in self.groups if group.cap is not None), default=None)

    def follow(self, scheduled: Sequence[float], has_scheduler: bool = False) -> None:
        if not scheduled or scheduled == self.schedule:
            self.flat, self.resumed = True, False
            return
        before, now = self.scheduled, max(scheduled)
        by_hand = self._is_correction(before, now, has_scheduler)
        # A warm-up from next to nothing begins with a jump too, but goes on rising steeply.
        stays = self.jumped and not by_hand and now < RATE_RISE * before
        self.jumped = 0 < RATE_JUMP * before < now or stays
        self.schedule, self.flat, self.resumed = list(scheduled), False, False
        while len(self.groups) < len(scheduled):  # a group added after a cut obeys it too
            self.groups.append(Group(cap=self.cap))
        del self.groups[len(scheduled) :]
        is_free = True
        for group, rate in zip(self.groups, scheduled, strict=True):
            group.scheduled, group.peak = rate, rate if by_hand else max(group.peak, rate)
            is_free = is_free and group.cap is None and rate >= 0
        if is_free:  # as at nearly every step of nearly every run
            self.scales, self.rate = [], now
        else:
            self.refresh()

    def cut(self, to: float) -> None:
        """Brings the fastest group down to this rate."""
        # A deep cut is for the group that was far too fast. The others lose only a mild one.
        factor = max(to / self.rate, CUT)
        for group in self.groups:
            rate = group.scheduled * group.scale
            group.cap, group.peak = min(to, rate * factor) if rate > 0 else to, group.scheduled
        self.refresh()

    def raise_cap(self, factor: float) -> None:
        for group in self.groups:
            group.cap = group.cap and group.cap * factor
        if all(group.cap is None or group.cap >= group.peak for group in self.groups):
            self.lift()
        self.refresh()

    def lift(self) -> None:
        for group in self.groups:
            group.cap = None
        self.refresh()

    def go_back_to(self, earlier: "Ceiling") -> None:
        """Takes back the cuts made since `earlier` was copied."""
        for group, old in zip(self.groups, earlier.groups, strict=False):
            group.cap, group.peak = old.cap, max(old.peak, group.peak)
        self.refresh()

    def copy(self) -> "Ceiling":
        return replace(self, groups=[replace(group) for group in self.groups])

    def refresh(self) -> None:
        scales = [group.scale for group in self.groups]
        self.scales = scales if min(scales, default=1.0) < 1 else []
        self.rate = max(
            (g.scheduled * s for g, s in zip(self.groups, scales, strict=True)), default=0.0
        )

    def _is_correction(self, before: float, now: float, has_scheduler: bool) -> bool:
        """Someone has lowered the rate. Unlike a decay, that must not take it below the cap."""
        if self.flat and not has_scheduler:
            return now < before
        # No step decay drops as steeply as two jumps.
        drop = RATE_RISE if self.resumed else RATE_JUMP if self.jumped else RATE_JUMP**2
        return 0 < now * drop < before
