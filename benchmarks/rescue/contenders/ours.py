"""autoguard with its defaults, and with one of its signals switched off."""

import importlib
import logging
from typing import Any

from torch import Tensor

from benchmarks.rescue.contenders.guard import Decision, Guard, Stopped
from benchmarks.rescue.workloads.job import Learner

PREDICTOR = "autoguard.predict.predictor"


class AutoGuard(Guard):
    cacheable = False  # it is the code under test

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        from autoguard import GuardConfig, GuardedOptimizer

        super().__init__(learner, first)
        # The runner prints the decisions itself, under the name of their run.
        logging.getLogger("autoguard").setLevel(logging.CRITICAL + 1)
        if isinstance(first, AutoGuard):
            options = {"share_with": first.optimizer}
        else:
            options = {"config": GuardConfig(), "on_decision": self._record}
        self.optimizer = GuardedOptimizer(
            learner.optimizer, learner.model, scaler=learner.scaler, **options
        )

    def _record(self, decision: Any) -> None:
        self.decisions.append(
            Decision(decision.step, str(decision.action), str(decision.reason), decision.message)
        )

    def step(self, loss: Tensor) -> None:
        from autoguard import TrainingDiverged

        scaler = self.learner.scaler
        try:
            if scaler is None:
                self.optimizer.step(loss=loss)
            else:
                scaler.step(self.optimizer, loss=loss)
                scaler.update()
        except TrainingDiverged as error:
            raise Stopped from error


class Ablation(AutoGuard):
    signal: str

    def __init__(self, learner: Learner, first: Guard | None = None) -> None:
        self.predictor = importlib.import_module(PREDICTOR)
        self.signals = self.predictor.SIGNALS
        if first is None and self.signal not in self.signals:
            raise ValueError(f"autoguard has no signal {self.signal!r} to switch off")
        self.predictor.SIGNALS = self.signals - {self.signal}
        super().__init__(learner, first)

    def close(self) -> None:
        self.predictor.SIGNALS = self.signals


class NoNormTrend(Ablation):
    signal = "norm_trend"


class NoLossVariance(Ablation):
    signal = "loss_variance"


class NoUpdateSize(Ablation):
    signal = "update_size"
