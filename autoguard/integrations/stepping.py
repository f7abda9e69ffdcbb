"""What the integrations share: closures, the loss scaler, and taking over an optimizer's `step`."""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

Closure = Callable[[], Any]


def evaluate(closure: Closure) -> tuple[Any, Closure]:
    """Runs the closure now. The closure returned gives that result once, then runs as before."""
    with torch.enable_grad():
        first = [closure()]
    return first[0], lambda: first.pop() if first else closure()


def patch(stack: ExitStack, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Until `stack` closes, `owner.name(...)` calls `replacement(original, ...)`."""
    original, own = getattr(owner, name), vars(owner).get(name)
    active = True

    def method(_: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs) if active else original(*args, **kwargs)

    def undo() -> None:
        nonlocal active
        active = False  # a scheduler that was made later may have wrapped ours, and still call it
        if vars(owner).get(name) is bound:
            delattr(owner, name) if own is None else setattr(owner, name, own)

    # Schedulers expect a bound method, and look for the mark that they left on the original.
    vars(method).update(getattr(original, "__dict__", {}))
    bound = MethodType(method, owner)
    setattr(owner, name, bound)
    stack.callback(undo)


def scaler_marks(optimizer: Optimizer) -> tuple[Any, Any]:
    """`grad_scale` and `found_inf`, which a GradScaler sets on a fused optimizer for one step."""
    own = vars(optimizer)
    return own.get("grad_scale"), own.get("found_inf")
