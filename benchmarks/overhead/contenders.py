"""Each contender as a function of the loss, which does all between backward and `zero_grad`."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard import GuardedOptimizer

Step = Callable[[Tensor], object]


def unguarded(_: nn.Module, optimizer: Optimizer) -> Step:
    return lambda _: optimizer.step()


def floor(model: nn.Module, optimizer: Optimizer) -> Step:
    """The least that any guard must do: read the gradients once."""
    params = list(model.parameters())

    def step(_: Tensor) -> None:
        torch.nn.utils.get_total_norm([param.grad for param in params]).item()
        optimizer.step()

    return step


def no_read(model: nn.Module, optimizer: Optimizer) -> Step:
    """The floor, but the host never looks. On a GPU, the gap is what one read costs."""
    params = list(model.parameters())
    return lambda _: (torch.nn.utils.get_total_norm([p.grad for p in params]), optimizer.step())


def clip_and_skip(model: nn.Module, optimizer: Optimizer) -> Step:
    def step(_: Tensor) -> None:
        if math.isfinite(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()):
            optimizer.step()

    return step


def zclip(model: nn.Module, optimizer: Optimizer) -> Step:
    from zclip import ZClip

    clipper = ZClip()
    return lambda _: (clipper.step(model), optimizer.step())


def arc(model: nn.Module, optimizer: Optimizer) -> Step:
    from arc import Controller

    controller = Controller(model, optimizer, verbose=False)
    return lambda loss: controller.step(loss).should_skip or optimizer.step()


def autoguard(model: nn.Module, optimizer: Optimizer) -> Step:
    guarded = GuardedOptimizer(optimizer, model)
    return lambda loss: guarded.step(loss=loss)


CONTENDERS = {f.__name__: f for f in (floor, no_read, clip_and_skip, zclip, arc, autoguard)}
PACKAGES = {"zclip": "zclip", "arc": "arc"}  # what the peers need
