"""A cut is a cap on the learning rate, since a rising warm-up would outgrow a multiplier."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from autoguard import thresholds as t


@dataclass(slots=True)
class Group:
    """The rate of one parameter group.

    Attributes:
        scheduled: The rate that the schedule asks for now.
        cap: The most that it may have; None when it is not cut.
        peak: The highest scheduled rate since the cut. Dividing by it keeps the decay's shape.
        top: The highest in the whole run.
    """

    scheduled: float = 0.0
    cap: float | None = None
    peak: float = 0.0
    top: float = 0.0

    @property
    def scale(self) -> float:
        if self.scheduled < 0:  # a decay that was stepped past its end would climb the loss
            return 0.0
        return 1.0 if self.cap is None or self.peak <= self.cap else self.cap / self.peak


@dataclass(slots=True)
class LRCap:
    """The rates of all the groups.

    Attributes:
        flat: The schedule was the same at the last two steps.
        resumed: It has not been seen since a checkpoint was loaded.
    """

    groups: list[Group] = field(default_factory=list)
    flat: bool = False
    resumed: bool = False

    @property
    def scheduled(self) -> float:
        return max([group.scheduled for group in self.groups], default=0.0)

    @property
    def scales(self) -> list[float]:
        return [group.scale for group in self.groups]

    @property
    def rates(self) -> list[float]:
        """The effective ones."""
        return [group.scheduled * group.scale for group in self.groups]

    @property
    def rate(self) -> float:
        return max(self.rates, default=0.0)

    @property
    def cap(self) -> float | None:
        return max((group.cap for group in self.groups if group.cap is not None), default=None)

    def follow(self, scheduled: Sequence[float], has_scheduler: bool = False) -> None:
        if not scheduled or scheduled == [group.scheduled for group in self.groups]:
            self.flat, self.resumed = True, False
            return
        before, now = self.scheduled, max(scheduled)
        by_hand = self._is_correction(before, now, has_scheduler)
        self.flat = self.resumed = False
        while len(self.groups) < len(scheduled):  # a group added after a cut obeys it too
            self.groups.append(Group(cap=self.cap))
        del self.groups[len(scheduled) :]
        for group, rate in zip(self.groups, scheduled, strict=True):
            group.scheduled, group.peak = rate, rate if by_hand else max(group.peak, rate)
            group.top = max(group.top, rate)

    def cut(self, rates: Sequence[float]) -> None:
        """A group that is at rest just now gets the highest of the others' caps."""
        for group, rate in zip(self.groups, rates, strict=True):
            group.cap, group.peak = rate if rate > 0 else max(rates), group.scheduled

    def adopt_cap(self, index: int, rate: float) -> None:
        self.groups += [Group() for _ in range(index + 1 - len(self.groups))]
        self.groups[index] = Group(rate, cap=rate, peak=rate, top=rate)

    def double(self) -> None:
        for group in self.groups:
            group.cap = group.cap and 2 * group.cap
        if all(group.cap is None or group.cap >= group.peak for group in self.groups):
            self.lift()

    def lift(self) -> None:
        for group in self.groups:
            group.cap = None

    def go_back_to(self, earlier: "LRCap") -> None:
        """Takes back the cuts made since `earlier` was copied."""
        self.lift()
        for group, old in zip(self.groups, earlier.groups, strict=False):
            group.cap, group.peak = old.cap, max(old.peak, group.peak)

    def copy(self) -> "LRCap":
        return replace(self, groups=[replace(group) for group in self.groups])

    def _is_correction(self, before: float, now: float, has_scheduler: bool) -> bool:
        """Someone has lowered the rate. Unlike a decay, that must not take it below the cap."""
        if self.flat and not has_scheduler:
            return now < before
        drop = t.LR_RISE if self.resumed else t.STEEPEST_DECAY
        return 0 < now * drop < before
