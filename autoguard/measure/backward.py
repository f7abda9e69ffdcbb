"""Notices backward passes, and what a clip that the guard cannot see has done since the last."""

import math
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import upstream
from autoguard.measure.gradients import grads_of, parameters_of, without_scale
from autoguard.measure.sample import first_values
from autoguard.measure.shards import is_capturing, is_plain, local

PROPORTIONAL_WITHIN = 0.02  # a clip by norm keeps the direction, but for bf16's rounding
ROUND_WITHIN = 1e-4
MOST_VOTES = 8  # so that a clip whose limit changes now and then stays one
LEAST_FACTOR = 1.001  # less is the rounding of a loss scale


class BackwardWatch:
    """It changes no gradient, and reads nothing from the device.

    Attributes:
        passes: Those since the last step, unless it is resting.
    """

    def __init__(self) -> None:
        self.passes = 0
        self._handles: dict[Tensor, Any] = {}
        self._last_pass = -1
        # For whether the gradients are clipped, and their norm when they were last shrunk.
        self._votes: tuple[int, float | None] = 0, None
        self._new_votes: tuple[int, float | None] = self._votes
        self._has_seen_write = False
        self._resting_version: int | None = None
        self._probes: list[list[Tensor]] = []  # for each optimizer, the parameters that are noted
        self._notes: dict[int, tuple[list[Tensor], int, Tensor]] = {}

    def watch(self, optimizers: Sequence[Optimizer]) -> None:
        owned = [list(filter(_can_be_hooked, parameters_of(each))) for each in optimizers]
        trained = ([p for p in own if p.requires_grad or p in self._handles] for own in owned)
        self._probes = [own[:: len(own) // 2 or 1][:2] + own[2:][-1:] for own in trained]
        # Between several optimizers no pass may be missed, even if each is frozen in its turn.
        self._hook(chain(*(owned if owned[1:] else self._probes)))

    @property
    def is_resting(self) -> bool:
        return self._resting_version is not None

    def rest_if_idle(self) -> None:
        """Takes the hooks off while nothing writes to the gradients between backward and the step.

        Call it now and then, after an update. If a gradient has had more writes than it used to, as
        when a clip has come in, the hooks go on again.
        """
        version = upstream.total_version(grads_of(chain(*self._probes)))
        if self.is_resting and version != self._resting_version:
            self._hook(chain(*self._probes))
        elif not self._has_seen_write:
            self.remove()
            self._resting_version = version

    def _hook(self, params: Iterable[Tensor]) -> None:
        self._resting_version = None
        for param in params:
            if param not in self._handles:
                trains = param.requires_grad
                handle = param.requires_grad_().register_post_accumulate_grad_hook(_Hook(self))
                self._handles[param.requires_grad_(trains)] = handle

    def remove(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def end_step(self) -> None:
        self.passes, self._votes = 0, self._new_votes
        self._notes.clear()

    def clip_factor(self, index: int, removed_scale: Tensor | None) -> Tensor | None:
        """By how much this optimizer's gradients have all been shrunk. None if untouched.

        `removed_scale` is the loss scale, if that has been divided out meanwhile.
        """
        if index not in self._notes:
            return None
        grads, version, before = self._notes[index]
        counts = all(type(grad) is Tensor for grad in grads)  # a DTensor's version may stay
        if counts and upstream.total_version(grads) == version:
            return None
        self._has_seen_write = True
        before, now = without_scale(before, removed_scale), _sample(grads)
        size = torch.linalg.vector_norm(before)
        factor = size / torch.linalg.vector_norm(now)
        proportional = torch.dist(before, now * factor) < PROPORTIONAL_WITHIN * size
        return torch.where(proportional & (factor > LEAST_FACTOR), factor, 1.0)

    def norm_before_clip(self, norm: float, clipped_away: float) -> float:
        """`clipped_away` is what has been taken from its square, by a clip or by something else.

        A clip leaves the same norm each time, and a round one. A division by the count of tokens,
        say, does not, and is a part of the gradient.
        """
        if not (clipped_away > 0 and math.isfinite(norm)):
            return norm
        votes, last_norm = self._votes
        if last_norm is None:
            votes = 1 if math.isclose(norm, float(f"{norm:.2g}"), rel_tol=ROUND_WITHIN) else 0
        else:
            same = math.isclose(norm, last_norm, rel_tol=PROPORTIONAL_WITHIN / 2)
            votes = max(min(votes + (1 if same else -1), MOST_VOTES), -MOST_VOTES)
        self._new_votes = votes, norm
        return math.sqrt(norm * norm + clipped_away) if votes > 0 else norm

    def during_pass(self) -> None:
        if (current := upstream.backward_pass()) not in (-1, self._last_pass):
            self._last_pass = current
            self.passes += 1
            # In two hops, to come after the callback in which DDP or FSDP finishes its averaging.
            upstream.after_backward(lambda: upstream.after_backward(self._note))

    @torch.compiler.disable
    def _note(self) -> None:
        with suppress(Exception):  # it would come out of the user's backward pass
            for index, probes in enumerate(self._probes):
                grads = [grad for grad in grads_of(probes) if _is_readable(grad)]
                if grads := [grad for grad in grads if grad.device == grads[0].device]:
                    self._notes[index] = grads, upstream.total_version(grads), _sample(grads)


class _Hook:
    """Weak, so that a model does not keep a guard alive."""

    def __init__(self, watch: BackwardWatch) -> None:
        self._watch = weakref.ref(watch)

    @torch.compiler.disable
    def __call__(self, _: Tensor) -> None:
        if (watch := self._watch()) is not None and not is_capturing():
            watch.during_pass()


def has_other_hooks(params: Sequence[Tensor]) -> bool:
    """Such as those of an optimizer that steps during backward."""
    return any(not isinstance(hook, _Hook) for p in params for hook in upstream.gradient_hooks(p))


def _can_be_hooked(param: Tensor) -> bool:
    floats = param.requires_grad or (type(param) is nn.Parameter and param.is_floating_point())
    return floats and param.is_leaf and not nn.parameter.is_lazy(param)


def _is_readable(grad: Tensor) -> bool:
    values = grad if type(grad) is Tensor else local(grad)
    return values.is_floating_point() and not values.is_sparse and is_plain(values)


def _sample(grads: list[Tensor]) -> Tensor:
    return torch.cat([first_values(grad) for grad in grads]).float()
