"""Checks for weights that should train, and stand still."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.optim import Optimizer

from autoguard.act.state import TrainingState
from autoguard.diagnose.diagnosis import Fault
from autoguard.diagnose.ranges import dtype_name
from autoguard.diagnose.settings import largest_rate
from autoguard.measure import gradients
from autoguard.measure.ranks import Ranks
from autoguard.measure.sample import Sampler, spread_values
from autoguard.measure.shards import is_dense_float, is_sharded, is_share, local, whole_shape
from autoguard.record.verdict import MUCH

FIRST_LOOK = 8  # steps; by then the layers behind one that starts at zero have a gradient
IDLE_STEPS, LOOK_AGAIN = 64, 512
NAMED = 4  # parameters

ROUNDING_STEPS = 32  # updates; enough for stochastic rounding or a rare large update to show
ROUNDING_WINDOWS = 2  # in a row; a rollback can undo the moves of one
LOST_SHARE = 0.75  # at a sound rate, large weights such as embeddings lose their updates too
SAMPLED_TENSORS = 16
PEAK_SHARE = 0.5  # of the initial rate; below it a schedule is warming up or winding down


class IdleCheck:
    """Finds trainable parameters that get no gradient, or never move.

    It looks ever more rarely, and ends once none is in doubt. In a healthy run that is at the first
    look, which costs no read of its own. An expert or a task may have its turn between two looks,
    so the gradients of those in doubt are followed at every step, on the device.
    """

    def __init__(self, state: TrainingState) -> None:
        self._state = state
        self._steps = 0
        self._params: list[Tensor] = []
        self._owned: set[Tensor] = set()
        self._doubted: list[Tensor] = []
        self._pushed: set[Tensor] = set()
        self._lately: Tensor | None = None  # for each in doubt: any gradient since the last look?
        self._flags: Tensor | None = None  # at a look: that, and has it moved?

    @property
    def is_watching(self) -> bool:
        return bool(self._doubted)

    def screen(self, params: Sequence[Tensor]) -> Tensor | float:
        """Above zero if `find` has something to look at. `params` are the step's. No host read."""
        self._steps += 1
        if self._steps == 1:
            self._choose(params)
        if not self._doubted or self._steps < FIRST_LOOK:
            return 0.0
        none = torch.zeros(1)
        grads = [none if p.grad is None else gradients.values_of(p.grad) for p in self._doubted]
        pushed = gradients.stack(gradients.norm_of_each(grads)) != 0
        if self._lately is not None:
            pushed |= self._lately.to(pushed.device)
        if self._steps.bit_count() > 1 and self._steps % LOOK_AGAIN:
            self._lately = pushed
            return 0.0
        self._lately, self._flags = None, torch.stack([pushed, self._moved().to(pushed.device)], 1)
        return (~self._flags).sum() + (self._steps > FIRST_LOOK)

    def find(self, in_doubt: bool, ranks: Ranks) -> Fault | None:
        """Collective. `in_doubt` says whether any rank's screen was above zero."""
        if self._flags is None:
            return None
        flags, self._flags, was_much = self._flags, None, self._share() > MUCH
        if in_doubt:
            # Of a sharded parameter, one rank's part may be empty, or hold only unused rows.
            views = torch.tensor(ranks.gather(flags.tolist())).any(0).tolist()
            seen = dict(zip(self._doubted, views, strict=True))
            self._pushed.update(param for param, (pushed, _) in seen.items() if pushed)
            self._doubted = [p for p, (_, moved) in seen.items() if not self._trains(p, moved)]
        else:
            self._doubted = []
        # A model that grows in stages may yet wake them, and the verdict must hear of that.
        is_much = self._share() > MUCH
        is_news = self._steps == IDLE_STEPS or (self._steps > IDLE_STEPS and was_much != is_much)
        fault = self._fault() if is_news else None
        if not self._doubted or (self._steps >= IDLE_STEPS and not is_much):
            self._choose([])
        return fault

    def _choose(self, params: Sequence[Tensor]) -> None:
        state = self._state
        stepped = set(state.optimized())
        own = [param for param in params if param.requires_grad]
        others = state.parameters() if own and not is_sharded(stepped) else []
        strays = [p for p in others if p.grad is not None and p not in stepped]
        self._params = [p for p in (*own, *strays) if is_dense_float(p) and _has_values(p)]
        self._owned, self._doubted, self._pushed = set(own), self._params, set()
        self._first = Sampler(spread_values).take(self._params)

    def _moved(self) -> Tensor:
        """For each in doubt: does it differ from what it was at the first step?"""
        now = Sampler(spread_values).take(self._params)
        if now.places != self._first.places:
            return torch.ones(len(self._doubted), dtype=torch.bool)
        differs = now.finite != self._first.finite.to(now.values.device)
        changes = pad(differs.cumsum(0), (1, 0))
        place_of = dict(zip(self._params, now.places, strict=True))
        places = [place_of[param] for param in self._doubted]
        return changes[[at.stop for at in places]] > changes[[at.start for at in places]]

    def _trains(self, param: Tensor, moved: bool) -> bool:
        if not param.requires_grad or (moved and param.grad is None):
            return True  # it has been frozen, or it trains at other steps
        if param not in self._pushed:
            return False  # it may move all the same, by weight decay
        # Rounding has its own check, and so has a rate of zero, which may be meant.
        groups = (group for each in self._state.optimizers for group in each.param_groups)
        held = any(param is p for g in groups if not g.get("lr") for p in g["params"])
        # A gain starts at one, where a warm-up's first updates round to nothing.
        coarse = param.dtype in gradients.HALVES or len(whole_shape(param)) < 2
        return moved or held or (coarse and param in self._owned)

    def _share(self) -> float:
        return sum(param in self._owned for param in self._doubted) / max(len(self._owned), 1)

    def _fault(self) -> Fault | None:
        """A bias that a norm layer cancels has no gradient, so vectors alone are not named."""
        idle, names = self._doubted, self._state.names()
        named = [p for p in idle if len(whole_shape(p)) > 1] or idle
        if self._steps == IDLE_STEPS and self._share() <= MUCH and named is idle:
            return None
        kinds = {
            "no_gradient": [p for p in named if p not in self._pushed and p in self._owned],
            "unmoved": [p for p in named if p in self._pushed and p in self._owned],
            "no_optimizer": [p for p in named if p not in self._owned],
        }
        details = {kind: [names[id(p)] for p in found[:NAMED]] for kind, found in kinds.items()}
        numbers = {"count": len(idle), "share": self._share(), "steps": self._steps}
        return Fault("idle_parameters", None, {**details, **numbers})


class RoundingCheck:
    """Finds half-precision weights that their updates are too small to move.

    It ends for good once the weights have been seen to move, or there are none in half precision.
    """

    def __init__(self) -> None:
        self._done = False
        self._next_look = self._lost_windows = 0
        self._rate = 0.0
        self._sample: list[tuple[Tensor, Tensor, Tensor]] = []  # parameter, values, has gradient

    def after_update(
        self, optimizer: Optimizer, params: Sequence[Tensor], step: int
    ) -> Fault | None:
        if self._done or step < self._next_look:
            return None
        self._next_look = step + ROUNDING_STEPS
        halves = [p for p in params if p.dtype in gradients.HALVES and is_dense_float(p)]
        if not halves or _compensates(optimizer):
            self._done = True
            return None
        earlier, self._rate = self._rate, _rate_near_peak(optimizer)
        share = self._lost_share() if 0 < self._rate <= earlier else None
        self._take_sample(halves)
        if share is None:
            return None
        self._lost_windows += 1
        if share >= LOST_SHARE and self._lost_windows < ROUNDING_WINDOWS:
            return None
        self._done, self._sample = True, []
        if share < LOST_SHARE:
            return None
        details = {"share": share, "steps": ROUNDING_STEPS, "lr": self._rate}
        return Fault("lost_updates", None, {**details, "dtype": dtype_name(halves[0].dtype)})

    def _take_sample(self, halves: list[Tensor]) -> None:
        moving = [p for p in halves if _pushed(p) is not None and local(p).numel()]
        # Gains start at one, where half precision loses their updates in any run.
        chosen = [p for p in moving if p.ndim > 1] or moving
        chosen = chosen[:: math.ceil(len(chosen) / SAMPLED_TENSORS) or 1]
        self._sample = [
            (p, spread_values(p).clone(), g) for p in chosen if (g := _pushed(p)) is not None
        ]

    def _lost_share(self) -> float | None:
        """Of the weights that had a gradient then and have one now. One host read."""
        counts = []
        for param, before, pushed in self._sample:
            if (now := _pushed(param)) is not None:
                both = torch.stack([pushed & now & (spread_values(param) == before), pushed & now])
                counts.append(both.sum(1).float() * (local(param).numel() / len(before)))
        lost, total = gradients.stack(counts).sum(0).tolist() if counts else (0, 0)
        return lost / total if total else None


def _has_values(param: Tensor) -> bool:
    """On some rank, so that all choose alike."""
    return is_share(param) or bool(param.numel())


def _pushed(param: Tensor) -> Tensor | None:
    """Which of the sampled values have a gradient. None if that cannot be told."""
    grad = param.grad
    if grad is None or not is_dense_float(grad) or local(grad).stride() != local(param).stride():
        return None
    return spread_values(grad) != 0


def _rate_near_peak(optimizer: Optimizer) -> float:
    """The largest rate, or zero where a schedule holds it low on purpose."""
    rate = largest_rate(optimizer)
    return rate if rate >= PEAK_SHARE * largest_rate(optimizer, "initial_lr") else 0.0


def _compensates(optimizer: Optimizer) -> bool:
    """Whether the optimizer keeps what rounding cuts off, to add it later."""
    entries = next(iter(optimizer.state.values()), None)
    keys = " ".join(map(str, entries)) if isinstance(entries, dict) else ""
    return any(word in keys for word in ("kahan", "compensation", "master"))
