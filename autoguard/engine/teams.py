"""Which optimizers share a step: those that step on the same backward pass, with the same loss."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from autoguard.measure.meter import Scalar
from autoguard.measure.ranks import Ranks

FIRST_STEPS = 16  # in which every optimizer is expected to step; a critic may take five a turn


@dataclass(slots=True)
class Verdict:
    """Made when the first optimizer of a team steps. It holds for the others.

    Attributes:
        team: The optimizers whose gradients were measured, the leader first.
        passes: The backward passes that made them.
        loss: This rank's.
        update: They may step.
        left_to_scaler: Some of the gradients overflowed, and only those optimizers may not.
    """

    team: list[int]
    passes: int
    loss: float | None = None
    update: bool = False
    left_to_scaler: bool = False
    followed: set[int] = field(default_factory=set)


class Teams:
    """It goes by the order of the calls, which is alike on all ranks."""

    def __init__(self) -> None:
        self._last: Verdict | None = None
        self._steps = 0
        self._followers: dict[int, set[int]] = defaultdict(set)
        self._have_stepped: set[int] = set()
        self._same_loss: dict[tuple[int, int], bool] = {}

    def lead(self, index: int, optimizers: int, passes: int) -> Verdict:
        """A new step. An optimizer that has yet to step is taken to be of the team."""
        self._steps += 1
        self._have_stepped.add(index)
        unknown = set(range(optimizers)) - self._have_stepped if self._steps <= FIRST_STEPS else ()
        partners = sorted(self._followers[index].union(unknown)) if passes else []
        self._last = Verdict([index, *partners], passes)
        return self._last

    def follow(self, index: int, losses: list[Scalar], ranks: Ranks) -> Verdict | None:
        """Collective, with no backward pass since the last step. The verdict, if one holds."""
        last = self._last
        if last is None or not last.passes or index in (last.team[0], *last.followed):
            return None
        pair = last.team[0], index
        if losses and pair not in self._same_loss:
            # A GAN may make both of its passes before either step.
            own = sum(map(float, losses)) / len(losses)
            known = last.loss is not None and math.isfinite(own + last.loss)
            differs = (
                known and last.passes > 1 and not math.isclose(own, last.loss or 0.0, rel_tol=1e-3)
            )
            views = ranks.gather((known, differs))
            if any(known for known, _ in views):
                self._same_loss[pair] = not any(differs for _, differs in views)
        if not self._same_loss.get(pair, True):
            self._followers[pair[0]].discard(index)
            return None
        self._have_stepped.add(index)
        self._followers[pair[0]].add(index)
        last.followed.add(index)
        return last if index in last.team else None
