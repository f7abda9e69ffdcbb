"""The installed peers, with their defaults, called as their own READMEs show."""

from torch import Tensor

from benchmarks.rescue.contenders.guard import Guard, Stopped
from benchmarks.rescue.workloads.tasks import Learner, Loss


class ZClip(Guard):
    package = "zclip"

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        import zclip

        super().__init__(learner, first)
        self.clipper = zclip.ZClip()

    def allows(self, loss: Tensor) -> bool:
        self.clipper.step(self.learner.model)
        return True


class Arc(Guard):
    """Trains on after a fault is called unrecoverable, since the score can only gain from it."""

    package = "arc-training"

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        import arc

        super().__init__(learner, first)
        self.controller = arc.Controller(
            learner.model,
            learner.optimizer,
            scheduler=learner.scheduler,
            scaler=learner.scaler,
            verbose=False,
        )

    def step(self, loss: Tensor, recompute: Loss) -> None:
        # The controller unscales the gradients, and updates the scaler when it skips.
        try:
            if self.controller.step(loss).should_skip:
                return
        except RuntimeError as error:  # as when layers are unfrozen; it would end a user's run
            raise Stopped from error
        self.apply()
        if self.learner.scaler:
            self.learner.scaler.update()

    def close(self) -> None:
        self.controller.close()
