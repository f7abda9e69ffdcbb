"""The optimizers, by name."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop


class Lion(Optimizer):
    """Steps by the sign of a blend of the gradient and its running mean (Chen et al., 2023)."""

    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            blend, memory = group["betas"]
            for param in group["params"]:
                if param.grad is None:
                    continue
                if not (state := self.state[param]):
                    state["exp_avg"] = torch.zeros_like(param)
                param.sub_(param.grad.lerp(state["exp_avg"], blend).sign_(), alpha=group["lr"])
                state["exp_avg"].lerp_(param.grad, 1 - memory)


# Adam is fused, because the Python loop over tensors would be a third of a step on these models.
OPTIMIZERS: dict[str, Callable[[Iterable[Tensor], float], Optimizer]] = {
    "sgd": SGD,
    "momentum": partial(SGD, momentum=0.9),
    "adam": partial(Adam, fused=True),
    "adamw": partial(AdamW, fused=True),
    "rmsprop": RMSprop,
    "lion": Lion,
    "gan_adam": partial(Adam, betas=(0.5, 0.999), fused=True),
    "unfused_adam": Adam,
}
