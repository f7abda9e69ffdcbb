"""The loss of a script's step, from the tensors that it calls `backward` on."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autoguard import upstream
from autoguard.act.comparison import Recompute
from autoguard.launch.calls import Output


class Loss(NamedTuple):
    """That of one backward pass.

    Attributes:
        value: Free of any loss scale.
        is_share: The script has divided it, as for accumulation.
        output: What a module returned, of which it is a multiple, if that is known.
    """

    value: Tensor
    is_share: bool
    output: Output | None


def read(tensor: Tensor, output: Output | None) -> Loss:
    """A last factor above 1 is taken for a loss scale, whichever class or line has applied it."""
    value, is_share, node = tensor.detach().clone(), False, tensor.grad_fn
    while node is not None and len(inputs := [n for n, _ in node.next_functions if n]) == 1:
        if node.name().startswith("MulBackward"):
            operand = upstream.constant_operand(node)
            if operand is None or (factor := torch.as_tensor(operand)).numel() != 1:
                break
            value = value / factor.detach().reshape(()).clamp(min=1)
            is_share = is_share or (factor.is_cpu and bool(factor < 1))
        elif node.name().startswith("DivBackward") and node.next_functions[0][0]:
            is_share = True
        elif not node.name().startswith("ToCopyBackward"):
            break
        node = inputs[0]
    return Loss(value, is_share, output)


def of_step(losses: Sequence[Loss]) -> tuple[list[Tensor], Recompute | None]:
    """Values whose mean is the step's loss, and a way to compute the last of them again."""
    count = len(losses) if all(loss.is_share for loss in losses) else 1
    values = [loss.value * count if count > 1 else loss.value for loss in losses]
    output = losses[-1].output if losses else None
    if output is None or output.call is None:
        return values, None
    return values, Recompute(partial(_again, output, values[-1]))


def _again(output: Any, value: Tensor) -> Tensor:
    return output.again() * (value / output.loss).nan_to_num(1.0, 1.0, 1.0)
