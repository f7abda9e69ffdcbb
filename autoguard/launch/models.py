"""Finds the modules that an optimizer trains, among all that are alive."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from autoguard import upstream
from autoguard.engine.support import Unsupported
from autoguard.measure import shards
from autoguard.measure.ranks import Ranks


class Found(NamedTuple):
    """Attributes:
    roots: The outermost that hold any of its parameters.
    called: Those whose calls may make the loss: the roots, what they wrap, and criteria.
    """

    roots: list[nn.Module]
    called: list[nn.Module]
    is_sharded: bool

    def process_group(self, bypassed: Collection[nn.Module] = ()) -> Any:
        """None for the default one. With ranks that nothing ties together, a guard could hang."""
        replicated = [part for part in wrappers_in(self.roots) if part not in bypassed]
        if Ranks().size > 1 and not (replicated or self.is_sharded):
            raise Unsupported(
                "there are several ranks, but no DDP or FSDP shows which of them train this model; "
                "wrap the optimizer in GuardedOptimizer"
            )
        return replicated[0].process_group if replicated else None


def wrappers_in(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    parts = (part for module in modules for part in module.modules())
    return [part for part in parts if isinstance(part, DistributedDataParallel)]


def find(params: list[Tensor]) -> Found:
    owned = {id(param): place for place, param in enumerate(params)}
    modules = [module for module in shards.instances(nn.Module) if upstream.is_built(module)]
    inner = {id(child) for module in modules for child in module.children()}
    outer = [module for module in modules if id(module) not in inner]

    def places(module: nn.Module) -> set[int]:
        return {owned[id(param)] for param in module.parameters() if id(param) in owned}

    owners = [module for module in outer if places(module)]
    roots: list[nn.Module] = []
    # The largest first, and in an order that all ranks have.
    for module in sorted(
        owners, key=lambda m: (-len(places(m)), -len([*m.modules()]), min(places(m)))
    ):
        if places(module).difference(*map(places, roots)):
            roots.append(module)
    for module in owners:  # the list grows by each wrapper's child
        owners += [child for child in module.children() if places(child) == places(module)]
    criteria = [module for module in outer if next(module.parameters(), None) is None]
    return Found(roots, owners + criteria, shards.is_sharded(params))
