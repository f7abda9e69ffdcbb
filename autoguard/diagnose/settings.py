"""The settings and the resumed moments that get a warning before the first update."""

from collections.abc import Iterator

from torch.optim import Optimizer

from autoguard.act.optimizers import members_of, state_of
from autoguard.act.state import TrainingState
from autoguard.diagnose.audit import Audit, is_absurd
from autoguard.diagnose.explain import section
from autoguard.measure.gradients import parameters_of
from autoguard.measure.ranks import Ranks

Notice = tuple[str, str]  # a warning's reason and message
# A schedule such as Noam's scales an initial rate of 1 to 10. Far above that, it is mistyped.
LARGEST_FACTOR = 100.0


def largest_rate(optimizer: Optimizer, key: str = "lr") -> float:
    return max(float(group.get(key) or 0.0) for group in optimizer.param_groups)


def check_settings(state: TrainingState, audit: Audit) -> Iterator[Notice]:
    for optimizer in state.optimizers:
        now, initial = largest_rate(optimizer), largest_rate(optimizer, "initial_lr")
        rate = initial if is_absurd(initial / LARGEST_FACTOR, optimizer) else now
        if is_absurd(rate, optimizer):
            yield (
                "absurd_lr",
                f"a learning rate of {rate:g} is far above the usual range for "
                f"{type(optimizer).__name__}; is a minus sign missing in its exponent? "
                f"({section('learning_rate')})",
            )
    if (eps := audit.vanishing_epsilon()) is not None:
        yield (
            "fp16_epsilon",
            f"the optimizer's epsilon, eps={eps:g}, rounds to zero for fp16 weights, so it will "
            "divide by zero; use fp32 weights with autocast, or bf16 "
            f"({section('optimizer_update')})",
        )


def lacks_moments(state: TrainingState, ranks: Ranks) -> bool:
    """Collective. Whether an optimizer keeps averages, as Adam does, and none has any yet."""
    members = (member for each in state.optimizers for member in members_of(each))
    keeps = any("betas" in group for member in members for group in member.param_groups)
    return keeps and not any(ranks.gather(next(state.optimizer_tensors(), None) is not None))


def check_moments(
    state: TrainingState, impossible: list[tuple[int, int]], ranks: Ranks, reset: bool
) -> Iterator[Notice]:
    """Collective. A rollback cannot cure these, since the first snapshot would hold them too."""
    places = sorted({place for own in ranks.gather(impossible) for place in own})
    found = [(state.optimizers[c], parameters_of(state.optimizers[c])[i]) for c, i in places]
    for optimizer, param in found if reset else ():
        state_of(optimizer).pop(param, None)
    if found:
        remedy = "; it starts afresh" if reset else ""
        yield (
            "inconsistent_optimizer_state",
            f"the optimizer state of {len(found)} parameters, first "
            f"{state.names()[id(found[0][1])]!r}, is inconsistent: no gradients give such moments, "
            f"as after a lossy resume{remedy} ({section('initial_state')})",
        )
