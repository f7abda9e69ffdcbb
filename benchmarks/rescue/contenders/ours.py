"""autoguard with its defaults, in its two ways of use."""

import io
import logging
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from benchmarks.rescue.contenders.guard import Decision, Guard, Stopped
from benchmarks.rescue.workloads.tasks import Learner, Loss


class AutoGuard(Guard):
    """May evaluate the batch again."""

    cacheable = False  # it is the code under test

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        from autoguard import GuardedOptimizer

        super().__init__(learner, first)
        # The runner prints the decisions itself, under the name of their run.
        logging.getLogger("autoguard").setLevel(logging.CRITICAL + 1)
        self.folder = None
        if isinstance(first, AutoGuard):
            options = {"share_with": first.optimizer}
        else:
            self.folder = TemporaryDirectory()
            options = {"on_decision": self._record, "log_path": Path(self.folder.name, "log")}
        self.optimizer = GuardedOptimizer(
            learner.optimizer, learner.model, scaler=learner.scaler, **options
        )

    def _record(self, decision: Any) -> None:
        cost = decision.evidence.get("discarded_steps", 0) - decision.evidence.get(
            "restored_steps", 0
        )
        self.decisions.append(
            Decision(decision.step, decision.action, decision.reason, decision.message, cost)
        )

    def arguments(self, loss: Tensor, recompute: Loss) -> dict[str, Any]:
        return {"loss": loss, "recompute": recompute}

    def step(self, loss: Tensor, recompute: Loss) -> None:
        from autoguard import TrainingDiverged

        scaler, arguments = self.learner.scaler, self.arguments(loss, recompute)
        try:
            if self.learner.clip:
                self.optimizer.clip_grad_norm_(self.learner.clip)
            if scaler is None:
                self.optimizer.step(**arguments)
            else:
                scaler.step(self.optimizer, **arguments)
                scaler.update()
        except TrainingDiverged as error:
            raise Stopped from error
        self.risk = self.optimizer.risk

    def close(self) -> None:
        from autoguard.cli import main
        from autoguard.cli.commands import CHECK_STATUSES

        self.optimizer.close()
        if self.folder is not None:
            with self.folder as folder, redirect_stdout(io.StringIO()):
                code = main(["log", f"{folder}/log", "--check"])
            self.status = next(name for name, each in CHECK_STATUSES.items() if each == code)


class AutoGuardLossAlone(AutoGuard):
    def arguments(self, loss: Tensor, recompute: Loss) -> dict[str, Any]:
        return {"loss": loss}
