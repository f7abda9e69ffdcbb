"""A cut is a ceiling on the rate, since a rising warm-up would outgrow a multiplier."""

from collections.abc import Sequence
from dataclasses import dataclass, field

ABRUPT = 4.0  # a factor between two steps
CORRECTION = 20.0  # a drop that is steeper than a step decay's: someone has mended the rate
# A deep cut is for the group that was far too fast. The others lose at most this factor.
BYSTANDER_CUT = 0.3
# A rate just short of failure trains badly, so a deep cut is never wholly taken back.
MOST_RELAXED = 2.0
DEEP_CUT_SHARE, DEEP_CUT_RELAXED = 0.1, 30.0  # a very deep one was a guess, and gets more room


@dataclass(slots=True)
class Group:
    """The rate of one parameter group.

    Attributes:
        scheduled: The rate that the schedule asks for now.
        ceiling: The most that it may have; None when it is not cut.
        peak: The highest scheduled rate since the cut. Dividing by it keeps the decay's shape.
        jumped: The schedule rose abruptly, and has not come back.
        proven: The highest effective rate on the way to a trusted snapshot.
    """

    scheduled: float = 0.0
    ceiling: float | None = None
    peak: float = 0.0
    jumped: bool = False
    proven: float = 0.0

    @property
    def scale(self) -> float:
        return (
            1.0 if self.ceiling is None or self.peak <= self.ceiling else self.ceiling / self.peak
        )

    @property
    def rate(self) -> float:
        return self.scheduled * self.scale

    def follow(self, scheduled: float) -> None:
        if 0 < ABRUPT * self.scheduled < scheduled:
            self.proven = self.proven or self.rate  # the best guess at what was meant
            self.jumped = scheduled > ABRUPT * self.proven
        elif 0 < scheduled * (ABRUPT if self.jumped else CORRECTION) < self.scheduled:
            # The rate that failed is gone. Its cut would leave the rest of the run far too slow.
            self.ceiling, self.jumped = None, False
        self.scheduled, self.peak = scheduled, max(self.peak, scheduled)


@dataclass(slots=True)
class Ceiling:
    """The rates of one optimizer.

    Attributes:
        schedule: The scheduled rates at the last step.
        rate: The effective rate of the fastest group.
        failed: The last effective rate that had to be cut.
        limit: The most that the ceiling may be relaxed to.
        guessed: The last cut was very deep.
    """

    groups: list[Group] = field(default_factory=list)
    schedule: list[float] = field(default_factory=list)
    rate: float = 0.0
    is_cut: bool = False
    failed: float | None = None
    limit: float = 0.0
    guessed: bool = False

    def follow(self, scheduled: Sequence[float]) -> None:
        if not scheduled or scheduled == self.schedule:
            return
        self.schedule = list(scheduled)
        while len(self.groups) < len(scheduled):  # a group added after a cut obeys it too
            ceilings = [group.ceiling for group in self.groups if group.ceiling is not None]
            self.groups.append(Group(ceiling=max(ceilings, default=None)))
        del self.groups[len(scheduled) :]
        for index, group in enumerate(self.groups):
            group.follow(scheduled[index])
        self._refresh()

    @property
    def proven(self) -> float:
        return max((group.proven for group in self.groups), default=0.0)

    @property
    def scheduled(self) -> float:
        return max(self.schedule, default=0.0)

    def prove(self, rates: Sequence[float]) -> None:
        for group, rate in zip(self.groups, rates, strict=False):
            group.proven = max(group.proven, rate)

    def cut(self, to: float) -> None:
        """Brings the fastest group down to this rate."""
        twice = self.failed is not None and self.rate <= 2 * self.failed
        jumped = any(group.jumped for group in self.groups)  # that rate was never meant
        room = max(MOST_RELAXED * to, min(DEEP_CUT_SHARE * self.rate, DEEP_CUT_RELAXED * to))
        self.limit = to if jumped else min(room, self.rate / (2 if twice else 1))
        self.failed, self.guessed = self.rate, to < DEEP_CUT_SHARE * self.rate
        bases = [min(group.rate, group.proven or group.rate) for group in self.groups]
        factor = max(to / (max(bases, default=0.0) or 1.0), BYSTANDER_CUT)
        for group, base in zip(self.groups, bases, strict=True):
            # A group that is still at rest has no rate to take a share of.
            group.ceiling = min(to, base * factor) if base else to
            group.peak, group.proven = group.scheduled, min(group.proven, group.ceiling)
        self.is_cut = True
        self._refresh()

    def relax(self, factor: float) -> bool:
        """Raises the ceiling, but not near a rate that has failed twice. Returns whether it did."""
        top = max((group.ceiling or 0.0 for group in self.groups), default=0.0)
        factor = min(factor, self.limit / top) if top else 1.0
        if factor <= 1.001 or all(group.scale == 1 for group in self.groups):
            return False
        for group in self.groups:
            group.ceiling = group.ceiling and group.ceiling * factor
        self._refresh()
        return True

    def _refresh(self) -> None:
        self.rate = max([group.rate for group in self.groups] if self.is_cut else self.schedule)
