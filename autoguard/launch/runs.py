"""The guards that `autoguard run` gives to a plain loop, and to a DeepSpeed engine."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autoguard.act.optimizers import is_stock
from autoguard.engine.core import Engine
from autoguard.integrations.base import Method
from autoguard.integrations.closures import Closure, Closures
from autoguard.integrations.deepspeed import GuardedEngine
from autoguard.integrations.saving import state_with_guard
from autoguard.launch import losses, models
from autoguard.launch.attached import Attached, mark_guarded, settings
from autoguard.launch.calls import Calls
from autoguard.launch.schedules import Schedules
from autoguard.measure.gradients import parameters_of
from autoguard.record.format import DEFAULT_NAME, OWN_FOLDER

MOST_LOSSES = 4096  # of one step
LOG = str(Path(OWN_FOLDER, DEFAULT_NAME).absolute())
NO_LOSS = "it sees no loss, so only the gradient is watched"
LOSS_ALONE = (
    "no module returns the loss, so the guard cannot evaluate a batch again, and will seldom act "
    "on a loss that is merely high"
)


class Watched:
    """One optimizer of the script.

    Attributes:
        twin: It has the very same attributes, so the guard can hold it in the optimizer's place.
            The script can then still drop the optimizer, and the guard hears of that.
        find: Gives the optimizer itself, while it lives.
        born_in: The guards that were at work when it was made.
        ignored: Something else guards it, or nothing can.
        was_evicted: Its guard has been ended to make room for another.
        saved: The guard's state from a checkpoint that it has loaded.
        losses: Those of the backward passes that have reached it since its last step.
        partners: The others that one of its backward passes has reached too.
    """

    def __init__(self, optimizer: Optimizer, born_in: set["LoopGuard"]) -> None:
        self.twin = object.__new__(type(optimizer))
        self.twin.__dict__ = vars(optimizer)
        self.find = weakref.ref(optimizer)
        self.born_in = weakref.WeakSet(born_in)
        self.guard: LoopGuard | None = None
        self.ignored = self.is_dropped = self.was_evicted = False
        self.steps = 0
        self.saved: dict[str, Any] | None = None
        self.losses: deque[losses.Loss] = deque(maxlen=MOST_LOSSES)
        self.partners: weakref.WeakSet[Watched] = weakref.WeakSet()
        self.schedules, self.closures = Schedules(), Closures(self.twin)

    def forget_cleared_losses(self) -> None:
        """Before a backward pass. The script may have thrown the last ones' gradients away."""
        if self.losses and all(param.grad is None for param in parameters_of(self.twin)):
            self.losses.clear()

    def note_loss(self, loss: losses.Loss, reached: Sequence["Watched"]) -> None:
        self.losses.append(loss)
        self.partners.update(other for other in reached if other is not self)


class LoopGuard(Attached):
    """The guard of some optimizers that belong together."""

    limit = NO_LOSS

    def __init__(self, group: Any) -> None:
        super().__init__()
        self._engine, self._patches = Engine(**settings(LOG), process_group=group), ExitStack()
        self.calls = Calls(self._engine)
        self._patches.callback(self.calls.remove)
        self._members: list[Watched] = []
        self._roots: list[nn.Module] = []
        self._interrupted_at = -math.inf

    @property
    def replaying(self) -> bool:
        return self._engine.replaying

    @property
    def steps(self) -> int:
        return self._engine.step

    @property
    def is_over(self) -> bool:
        return self._patches is None

    @property
    def is_alone(self) -> bool:
        return self._engine.alone

    @property
    def is_abandoned(self) -> bool:
        return all(member.is_dropped for member in self._members)

    def is_tied_to(self, watched: Watched, found: models.Found) -> bool:
        if not {*found.roots}.isdisjoint(self._roots):
            return True
        return self.shares_weights(watched) or not watched.partners.isdisjoint(self._members)

    def shares_weights(self, watched: Watched) -> bool:
        own = {id(p) for optimizer in self._optimizers for p in parameters_of(optimizer)}
        return any(id(param) in own for param in parameters_of(watched.twin))

    def bypassed_wrappers(self, has_losses: bool) -> set[Any]:
        """One rank may go on alone, with the module inside the DDP wrapper."""
        called = self.calls.now if has_losses else self.calls.before
        return {*models.wrappers_in(self._roots)} - {*models.wrappers_in(called)}

    def join(self, watched: Watched, optimizer: Optimizer, found: models.Found) -> None:
        is_first = not self._members
        new = [root for root in found.roots if root not in self._roots]
        model = nn.ModuleList(new) if new[1:] else next(iter(new), None)
        index = self._engine.attach(watched.twin, model)
        self._engine.use_wrapper(watched.twin, optimizer)
        if is_first:
            self._engine.load_state_dict(watched.saved)
        self._engine.after_load(index)
        self._engine.note_earlier_passes(len(watched.losses))
        self._optimizers.append(watched.twin)
        self._members.append(watched)
        self._roots += new
        self.calls.watch(found.called)
        watched.guard, watched.ignored, watched.saved = self, False, None
        names = [
            " and ".join(type(p).__name__ for p in parts)
            for parts in (self._optimizers, self._roots)
        ]
        self.subject = " on ".join(filter(None, names))

    def note_interruption(self, within: int) -> None:
        """Another guard's model has stepped since this one's last step."""
        if self.steps - self._interrupted_at <= within:
            self._engine.note_other_loss()
        self._interrupted_at = self.steps

    def step_aside(self) -> None:
        for member in self._members:
            member.guard, member.ignored = None, True
        super().step_aside()

    def give_up_trial(self) -> None:
        self._engine.give_up_trial()

    def note_exit(self) -> None:
        self._engine.note_exit()

    def end(self, evicted: bool = False) -> None:
        """An optimizer that steps again gets a new guard, unless it is `evicted`."""
        self.give_up_trial()
        self._engine.abandon()  # an exception that is being handled has nothing to do with it
        self._end("finished")
        for member in self._members:
            member.guard, member.steps, member.was_evicted = None, 0, evicted
            member.losses.clear()
        self._members, self._roots = [], []

    def step(self, watched: Watched, original: Method, args: Any, kwargs: Any) -> Any:
        """Only torch's own optimizers are known to begin by calling their closure."""
        closure, returned = None, []
        if is_stock(watched.twin) and len(args) + len(kwargs) == 1:
            closure = args[0] if args else kwargs.get("closure")

        def update(**given: Any) -> None:
            returned.append(original(**given) if given else original(*args, **kwargs))

        result = self._step(watched.twin, watched.closures, update, closure)
        return returned[0] if returned else result

    def step_with(self, scaler: Any, watched: Watched, step: Closure) -> Any:
        self._engine.use_scaler(scaler)
        return self._scaler_step(lambda _: step(), watched.twin)

    def save(self, state_dict: Method) -> dict[str, Any]:
        return state_with_guard(self._engine, state_dict)

    def load(self, watched: Watched) -> None:
        self._engine.load_state_dict(watched.saved)
        self._engine.after_load(self._members.index(watched))
        watched.saved = None

    def _run(self, index: int, update: Closure) -> None:
        watched = self._members[index]
        values, again = losses.of_step(watched.losses)
        # A loss belongs to the first step that follows it, though it may have reached others.
        used = set(map(id, watched.losses))
        for member in self._members:
            kept = [loss for loss in member.losses if id(loss) not in used]
            member.losses = deque(kept, MOST_LOSSES)
        self.calls.forget()
        for value in values:
            self._engine.observe(value, last=True)
        self._engine.observe(None, again)
        self._engine.expect_no_close(watched.schedules.steps_left(watched.steps))
        if values:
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
        own = losses.Loss(loss.detach() * factor, False, self._calls.behind(loss))
        (value,), again = losses.of_step([own])
        self._calls.forget()
        self._engine.observe(value, again)
        self._engine.expect_no_close(math.inf)
        self.limit = "" if again else LOSS_ALONE
