"""A tiny regression job that runs the same way in a plain loop and under a Trainer."""

import copy
import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from inspect import signature
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn, optim

from autoguard import AutoGuard, GuardedOptimizer
from autoguard.act.state import TrainingState
from autoguard.decide import loss_check
from autoguard.decide.context import LIVE
from autoguard.decide.policy import Policy
from autoguard.record.reader import read_records

OPTIMIZERS = {
    "SGD": partial(optim.SGD, lr=0.02, momentum=0.5),
    "Adam": partial(optim.Adam, lr=3e-3),
    "AdamW": partial(optim.AdamW, lr=3e-3),
    "RMSprop": partial(optim.RMSprop, lr=1e-3),
    "LBFGS": partial(optim.LBFGS, lr=0.02, max_iter=2, history_size=2),
}
for name, settings in (("Adafactor", {"lr": 1e-2}), ("Muon", {"lr": 5e-3, "ns_steps": 2})):
    if hasattr(optim, name):  # older releases of torch lack them
        OPTIMIZERS[name] = partial(getattr(optim, name), **settings)
FUSED = partial(optim.AdamW, lr=3e-3, fused=True)
ENTRIES = ["wrapper", "callback"]


def make_model() -> nn.Sequential:
    """It has buffers, draws random numbers, and has only matrices, which Muon needs."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(4, 8, bias=False),
        nn.BatchNorm1d(8, affine=False),
        nn.Dropout(0.05),
        nn.Linear(8, 1, bias=False),
    )


class Lookup(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(6, 4), nn.Linear(4, 1)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.head(self.table(ids))


class CountingBackend:
    """For `torch.compile`. Making one forgets what was compiled before."""

    def __init__(self) -> None:
        torch.compiler.reset()
        self.graphs = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: Any) -> Any:
        self.graphs += 1
        return graph.forward


@cache
def batch(index: int) -> tuple[torch.Tensor, torch.Tensor]:
    values = torch.randn(64, 5, generator=torch.Generator().manual_seed(index))
    return values[:, :4], 0.5 * values[:, :1] + values[:, 4:]


def loss_on(model: nn.Module, index: int) -> torch.Tensor:
    x, y = batch(index)
    return nn.functional.mse_loss(model(x), y)


def train(model: nn.Module, optimizer: Any, steps: range, nan_at: Any = ()) -> None:
    for index in steps:
        optimizer.zero_grad()
        loss = loss_on(model, index) * (math.nan if index in nan_at else 1.0)
        loss.backward()
        optimizer.step(**{"loss": loss} if isinstance(optimizer, GuardedOptimizer) else {})


def train_with_recompute(model: nn.Module, optimizer: Any, steps: Any, forward: Any = None) -> None:
    """`forward` gives the loss of a batch by its number."""
    forward = forward or partial(loss_on, model)
    for index in steps:
        optimizer.zero_grad()
        (loss := forward(index)).backward()
        given = {"loss": loss, "recompute": partial(forward, index)}
        optimizer.step(**given if isinstance(optimizer, GuardedOptimizer) else {})


def saved(*parts: Any) -> list[Any]:
    """Their state dicts, as they come back from a file."""
    file = io.BytesIO()
    torch.save([part.state_dict() for part in parts], file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def load(parts: Any, stored: list[Any]) -> Any:
    for part, own in zip(parts, copy.deepcopy(stored), strict=True):
        part.load_state_dict(own)
    return parts


def training_state(model: nn.Module, optimizer: optim.Optimizer) -> TrainingState:
    training = TrainingState()
    training.add(optimizer, model)
    training.scan()
    return training


def state(model: nn.Module, *optimizers: optim.Optimizer) -> dict[str, Any]:
    moments = [
        [o.state.get(p, {}) for group in o.param_groups for p in group["params"]]
        for o in optimizers
    ]
    # Not `state_dict`, before which the guard repairs what is not finite.
    tensors = dict([*model.named_parameters(), *model.named_buffers()])
    return clone({"model": tensors, "moments": moments})


def clone(tree: Any) -> Any:
    """Several times faster than `copy.deepcopy`."""
    if isinstance(tree, dict):
        return {key: clone(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [clone(value) for value in tree]
    return tree.detach().clone() if isinstance(tree, torch.Tensor) else tree


def same(a: Any, b: Any) -> bool:
    """Bit for bit. NaN is never the same."""
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a.to_dense(), b.to_dense())
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


def assert_same(a: Any, b: Any) -> None:
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def finite(tree: Any) -> bool:
    if isinstance(tree, torch.Tensor):
        return bool(tree.to_dense().isfinite().all())
    if isinstance(tree, dict | list | tuple):
        return all(map(finite, tree.values() if isinstance(tree, dict) else tree))
    return True


def spoil(model: nn.Module, value: float = math.nan) -> None:
    with torch.no_grad():
        list(model.parameters())[-1].view(-1)[0] = value


def in_step(optimizer: optim.Optimizer, action: Callable[[], Any]) -> None:
    """Does it once, inside the next update. That is damage; between steps it would be an edit."""

    def hook(*_: Any) -> None:
        if pending:
            with torch.no_grad():
                pending.pop()()

    pending = [action]
    optimizer.register_step_post_hook(hook)


def actions(guard: Any) -> list[tuple[int, str]]:
    return [(decision.step, decision.action) for decision in guard.decisions]


def first(guard: Any, action: str) -> Any:
    return next(decision for decision in guard.decisions if decision.action == action)


def records(path: Any, kind: str) -> list[dict[str, Any]]:
    return [record for record in read_records(path) if record["kind"] == kind]


def total_norm(tensors: Any) -> float:
    return math.hypot(*(tensor.norm().item() for tensor in tensors))


@contextmanager
def comparing(steps: Any) -> Iterator[dict[int, Any]]:
    """Has the policy ask for a comparison at these steps, and then go on as it would have.

    Yields, by step: the step's loss, and that on the live and the first weights, or None.
    """
    heard, decide = {}, Policy.decide

    def compare_first(policy, seen, evaluator=None):
        if seen.step in steps and seen.can_compare:
            key = min(policy.history.keys())
            losses = evaluator.losses((LIVE, key))
            heard[seen.step] = losses and (seen.loss, losses[LIVE], losses[key])
        return decide(policy, seen, evaluator)

    with mock.patch.object(Policy, "decide", compare_first):
        yield heard


@contextmanager
def probing(steps: Any) -> Iterator[list[float | None]]:
    """Has the policy measure the loss's slope at these steps. Yields the readings."""
    readings, answer = [], Policy._answer

    def ask_first(policy, step, planner):
        if step.seen.step in steps and step.seen.can_compare:
            loss_check.read_slope(step)
            readings.append(policy.run.slopes.pop())
        answer(policy, step, planner)

    with mock.patch.multiple(Policy, _answer=ask_first, may_probe=True):
        yield readings


@contextmanager
def vouching_for_the_start() -> Iterator[None]:
    """Has the policy hold its first snapshot to be better than the live state."""
    with mock.patch.object(
        Policy, "best_known_snapshot", lambda policy: policy.history.snapshots[0]
    ):
        yield


def make_trainer(folder: Any, *callbacks: Any, package: Any = pl, **options: Any) -> pl.Trainer:
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    defaults = {**quiet, "accelerator": "cpu", "devices": 1, "max_epochs": 1}
    return package.Trainer(
        default_root_dir=folder, callbacks=list(callbacks), **{**defaults, **options}
    )


@dataclass
class Job:
    """A run with faults at chosen batches.

    Attributes:
        nan_inputs: Batches whose inputs are NaN.
        factors: What the loss of a batch is multiplied by.
        spoil_at: A value to write into one weight before a batch.
        precision: "32-true", "bf16-mixed", "bf16-true", or "fp16" with a real GradScaler.
        history: Filled in: the state before each batch, and at the end.
    """

    steps: int = 30
    optimizer: Callable[..., optim.Optimizer] = OPTIMIZERS["AdamW"]
    scheduler: Callable[..., Any] | None = None
    nan_inputs: Any = ()
    factors: dict[int, float] = field(default_factory=dict)
    spoil_at: dict[int, float] = field(default_factory=dict)
    shape_loss: Callable[[torch.Tensor, int], Any] = lambda loss, index: loss
    precision: str = "32-true"
    first_scale: float = 1024.0
    accumulate: int = 1
    clip: float | None = None
    keep_history: bool = True

    def __post_init__(self) -> None:
        self.model = make_model()
        self.history: dict[int, Any] = {}
        self.scaler = torch.amp.GradScaler(
            "cpu", self.first_scale, enabled=self.precision == "fp16"
        )

    def run(self, entry: str, folder: Any, guarded: bool = True, **settings: Any) -> "Job":
        torch.manual_seed(1)
        try:
            if entry == "wrapper":
                self._loop(folder, guarded, settings)
            else:
                self.guard = AutoGuard(**settings)
                self.fit(folder, *[self.guard] * guarded)
        finally:
            self.end = self.history[self.steps] = state(self.model, self.inner)
        self.rng = torch.get_rng_state()
        return self

    def fit(self, folder: Any, *callbacks: Any, ckpt_path: Any = None, **options: Any) -> None:
        if self.precision == "fp16":
            options["plugins"] = [MixedPrecision("16-mixed", "cpu", self.scaler)]
        else:
            options["precision"] = self.precision
        options |= {"accumulate_grad_batches": self.accumulate, "gradient_clip_val": self.clip}
        self.trainer = make_trainer(folder, *callbacks, **options)
        safely = (
            {"weights_only": True} if "weights_only" in signature(pl.Trainer.fit).parameters else {}
        )
        self.trainer.fit(Module(self), ckpt_path=ckpt_path, **safely)

    def before(self, index: int) -> None:
        if self.keep_history:
            self.history[index] = state(self.model, self.inner)
        if index in self.spoil_at:
            spoil(self.model, self.spoil_at[index])

    def loss(self, index: int, model: nn.Module) -> Any:
        x, y = batch(index)
        x = x * (math.nan if index in self.nan_inputs else 1.0)
        loss = nn.functional.mse_loss(model(x.to(model[0].weight.dtype)).float(), y)
        return self.shape_loss(loss * self.factors.get(index, 1.0), index)

    def _loop(self, folder: Any, guarded: bool, settings: dict[str, Any]) -> None:
        if self.precision == "bf16-true":
            self.model.bfloat16()
        optimizer = self.inner = self.optimizer(self.model.parameters())
        if guarded:
            optimizer = GuardedOptimizer(
                optimizer, self.model, log_path=folder, scaler=self.scaler, **settings
            )
        self.guard = optimizer
        scheduler = self.scheduler and self.scheduler(optimizer)
        for start in range(0, self.steps, self.accumulate):
            self.before(start)
            closure = partial(self._backward, optimizer, range(start, start + self.accumulate))
            if isinstance(self.inner, optim.LBFGS):
                optimizer.step(closure)
            else:
                loss = closure()
                if self.clip and guarded:
                    optimizer.clip_grad_norm_(self.clip)
                elif self.clip:
                    self.scaler.unscale_(optimizer)
                    nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
                self.scaler.step(optimizer, **{"loss": loss} if guarded else {})
                self.scaler.update()
            if scheduler:
                scheduler.step()
        if guarded:
            optimizer.close()

    def _backward(self, optimizer: optim.Optimizer, window: range) -> torch.Tensor:
        optimizer.zero_grad()
        dtype = {"fp16": torch.float16, "bf16-mixed": torch.bfloat16}.get(self.precision)
        total = torch.zeros(())
        for index in window:
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = self.loss(index, self.model) / len(window)
            self.scaler.scale(loss).backward()
            total += loss.detach()
        return total


class Module(pl.LightningModule):
    """A job as Lightning takes it. A batch is only its number, which goes on across epochs."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model = job.model
        self.job = lambda: job  # a function, so that SWA's copy of the module leaves the job out
        self.lr = 0.0  # for the learning-rate finder

    def train_dataloader(self) -> Any:
        return range(self.job().steps)

    def on_train_batch_start(self, index: int, batch_idx: int) -> None:
        self.job().before(self.number(index))

    def training_step(self, index: int) -> Any:
        return self.job().loss(self.number(index), self.model)

    def number(self, index: int) -> int:
        return self.current_epoch * self.job().steps + index

    def configure_optimizers(self) -> Any:
        job = self.job()
        job.inner = job.optimizer(self.parameters())
        if job.scheduler is None:
            return job.inner
        return [job.inner], [{"scheduler": job.scheduler(job.inner), "interval": "step"}]
