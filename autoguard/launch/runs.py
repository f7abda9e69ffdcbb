"""The guards that `autoguard run` gives to a plain loop, and to a DeepSpeed engine."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard.act.comparison import Recompute
from autoguard.engine.core import Engine
from autoguard.integrations.base import Method
from autoguard.integrations.closures import Closure, Closures
from autoguard.integrations.deepspeed import GuardedEngine
from autoguard.integrations.optimizer import state_with_guard
from autoguard.launch import models
from autoguard.launch.attached import Attached, mark_guarded, settings
from autoguard.launch.calls import Calls
from autoguard.record.format import DEFAULT_NAME, OWN_FOLDER

LOG = str(Path(OWN_FOLDER, DEFAULT_NAME).absolute())
NO_LOSS = "it sees no loss, so only the gradient is watched"
LOSS_ALONE = (
    "it cannot evaluate a batch again, as no module returns the loss, so a loss that merely stays "
    "high is seldom answered"
)


class Run(Attached):
    """`losses` gives those of the coming step, and a way to compute the last of them again."""

    limit = NO_LOSS

    def __init__(
        self, losses: Callable[[], tuple[list[Tensor], Recompute | None]], group: Any
    ) -> None:
        super().__init__()
        self._engine, self._patches = Engine(**settings(LOG), process_group=group), ExitStack()
        self.calls, self._losses = Calls(self._engine), losses
        self._patches.callback(self.calls.remove)
        self.roots: list[nn.Module] = []
        self._closure: Closure | None = None

    @property
    def replaying(self) -> bool:
        return self._engine.replaying

    @property
    def steps(self) -> int:
        return self._engine.step

    @property
    def is_over(self) -> bool:
        return self._patches is None

    def guards(self, optimizer: Optimizer) -> bool:
        return self._index(optimizer) is not None

    def join(self, optimizer: Optimizer, found: models.Found) -> None:
        new = [root for root in found.roots if root not in self.roots]
        self._engine.attach(optimizer, nn.ModuleList(new) if new[1:] else next(iter(new), None))
        self._optimizers.append(optimizer)
        self.roots += new
        self.calls.watch(found.called)
        names = [
            " and ".join(type(p).__name__ for p in parts)
            for parts in (self._optimizers, self.roots)
        ]
        self.subject = " on ".join(filter(None, names))

    def step_aside(self) -> None:
        for optimizer in self._optimizers:
            vars(optimizer)["_autoguard"].ignored = True
        super().step_aside()

    def end(self) -> None:
        self._end("finished")
        self.roots = []

    def step(
        self, optimizer: Optimizer, closures: Closures, original: Method, *args: Any, **kwargs: Any
    ) -> Any:
        if len(args) == 1 and (args[0] is None or callable(args[0])):
            kwargs["closure"], args = args[0], ()
        self._closure, returned = kwargs.get("closure"), []
        try:
            result = self._step(
                optimizer, closures, lambda **kw: returned.append(original(*args, **kw)), **kwargs
            )
        finally:
            self._closure = None
        return returned[0] if returned else result

    def step_with(
        self, scaler: Any, step: Method, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        self._engine.use_scaler(scaler)
        return self._scaler_step(step, optimizer, *args, **kwargs)

    def save(self, state_dict: Method) -> dict[str, Any]:
        return state_with_guard(self._engine, state_dict)

    def load(self, saved: dict[str, Any] | None) -> None:
        self._engine.load_state_dict(saved)

    def _run(self, index: int, update: Closure) -> None:
        losses, again = self._losses()
        self.calls.forget()
        if self._closure is not None:
            again = Recompute(self._closure, has_backward=True)
        for loss in losses:
            self._engine.observe(loss, last=True)
        self._engine.observe(None, again)
        if losses:  # one that shares a step with another has none
            self.limit = "" if again else LOSS_ALONE
        super()._run(index, update)


class AttachedEngine(Attached, GuardedEngine):
    subject = "a DeepSpeed engine"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine.optimizer, engine, **settings(LOG))
        self._calls = Calls(self._engine)
        self._calls.watch(models.find(list(engine.module.parameters())).called)
        assert self._patches is not None
        self._patches.callback(self._calls.remove)

    def make_way(self) -> None:
        mark_guarded()
        self.step_aside()

    def _observe(self, loss: Tensor, factor: int) -> None:
        own, again = self._calls.behind(loss)
        self._calls.forget()
        self._engine.observe(loss.detach() * factor if own is None else own, again)
        self.limit = "" if again else LOSS_ALONE
