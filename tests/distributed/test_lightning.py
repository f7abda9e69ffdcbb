"""The callback under Lightning's strategies."""

import math

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy, ModelParallelStrategy
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from autoguard import AutoGuard, GuardConfig, TrainingDiverged, read_log, read_metrics
from tests.distributed import jobs
from tests.distributed.jobs import agreed, fully_shard, local, ranks_for
from tests.distributed.launch import (
    COLLECTIVE_TIMEOUT,
    LOOPBACK,
    free_port,
    on_ranks,
    preloaded_context,
)
from tests.helpers import assert_same, make_trainer

LAYOUTS = ["ddp", "zero", "fsdp2", "tp", "fsdp1", "hsdp"]


class CpuFSDPStrategy(FSDPStrategy):
    """The stock strategy insists on a GPU."""

    def _setup_model(self, model):
        options = {"sharding_strategy": self.sharding_strategy, **self.kwargs}
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)

    # The stock versions offload to the CPU, which crashes FSDP1 if it runs on one.
    def lightning_module_state_dict(self):
        with self._without_offload():
            return self.model.state_dict()

    def optimizer_state(self, optimizer):
        with self._without_offload():
            return FullyShardedDataParallel.optim_state_dict(self.model, optimizer)

    def _without_offload(self):
        configs = fsdp.FullStateDictConfig(False), fsdp.FullOptimStateDictConfig(False)
        kind = fsdp.StateDictType.FULL_STATE_DICT
        return FullyShardedDataParallel.state_dict_type(self.model, kind, *configs)


class Module(pl.LightningModule):
    def __init__(self, layout, nan_batches=(), spoil_at=None):
        super().__init__()
        self.net = jobs.Net()
        self.layout, self.nan_batches, self.spoil_at = layout, nan_batches, spoil_at
        self.past = []

    def configure_model(self):
        if self.layout == "fsdp2":
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        elif self.layout == "hsdp":  # the mesh's second dimension shards, and its first replicates
            fully_shard(self.net, mesh=self.device_mesh)
        elif self.layout == "tp":
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(self.net, self.device_mesh["tensor_parallel"], plan)

    def configure_optimizers(self):
        if self.layout == "zero":
            return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=3e-3)
        return torch.optim.AdamW(self.parameters(), lr=3e-3)

    def weights(self):
        return [local(param) for param in self.trainer.optimizers[0].param_groups[0]["params"]]

    def on_train_batch_start(self, *_):
        self.past.append([weight.clone() for weight in self.weights()])
        if self.global_step == self.spoil_at and self.global_rank == 1:
            self.weights()[-1][-1] = math.nan

    def training_step(self, *_):
        ids, x, y = jobs.batch(self.global_step, jobs.data_part(self.layout, self.global_rank))
        if self.global_step in self.nan_batches and (self.global_rank == 1 or self.layout == "tp"):
            x = x * math.nan
        return torch.nn.functional.mse_loss(self.net(ids, x), y)


def strategy_for(layout):
    if layout in jobs.REPLICATED:
        return "ddp"
    if layout.startswith("fsdp1"):
        whole = layout == "fsdp1 unsharded"
        sharding = ShardingStrategy.NO_SHARD if whole else ShardingStrategy.FULL_SHARD
        return CpuFSDPStrategy(sharding_strategy=sharding)
    return ModelParallelStrategy(*{"tp": (1, 2), "hsdp": (2, 2), "fsdp2": (2, 1)}[layout])


def fit(module, folder, *callbacks, steps=8, resume=None, **settings):
    settings.setdefault("strategy", strategy_for(module.layout))
    settings |= {"devices": ranks_for(module.layout), "max_steps": steps, "max_epochs": None}
    trainer = make_trainer(folder, *callbacks, **settings)
    trainer.fit(module, torch.arange(100), ckpt_path=resume)
    return module


@pytest.mark.parametrize("layout", [*LAYOUTS, "fsdp1 unsharded"])
@on_ranks(ranks_for)
def test_idle_is_identical_and_the_norm_is_true(layout, tmp_path):
    clipping = {"gradient_clip_val": 0.01} if layout in ("ddp", "zero", "fsdp2") else {}
    guarded = fit(Module(layout), tmp_path, guard := AutoGuard(), **clipping)
    assert_same(guarded.weights(), fit(Module(layout), tmp_path, **clipping).weights())
    assert guard.decisions == []
    row = read_metrics(tmp_path / "decisions.jsonl")[0]
    assert (row.loss, row.grad_norm) == pytest.approx(jobs.reference(layout), rel=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@on_ranks(ranks_for)
def test_a_fault_on_one_rank_is_repaired_on_all(layout, tmp_path):
    module = Module(layout, nan_batches=[16], spoil_at=20)
    fit(module, tmp_path, guard := AutoGuard(), steps=23)
    expected = [(16, "skip", None if layout == "tp" else 1), (20, "rollback", 1)]
    assert agreed(guard.decisions) == expected, guard.decisions
    assert_same(module.past[17], module.past[16])
    assert_same(module.past[21], module.past[guard.decisions[1].evidence["to_step"]])
    assert all(weight.isfinite().all() for weight in module.weights())
    assert [(d.step, d.action, d.rank) for d in read_log(tmp_path / "decisions.jsonl")] == expected


# A stop at step 1 goes back to before the optimizer had any state.
@pytest.mark.parametrize(
    ("layout", "step"), [("ddp", 70), ("zero", 1), ("fsdp1", 1), ("fsdp1", 70), ("fsdp2", 1)]
)
@on_ranks(ranks_for)
def test_a_stop_raises_on_every_rank_and_can_be_resumed(layout, step, tmp_path):
    stopped, guard = Module(layout, spoil_at=step), AutoGuard(GuardConfig(mode="stop"))
    with pytest.raises(TrainingDiverged) as caught:
        fit(stopped, tmp_path, guard, steps=80)
    assert agreed(guard.decisions) == [(step, "stop", 1)], guard.decisions
    checkpoint = caught.value.checkpoint_path
    assert checkpoint is not None
    resumed = fit(Module(layout), tmp_path, AutoGuard(), steps=step + 2, resume=checkpoint)
    assert_same(resumed.past[0], stopped.past[caught.value.restored_step])
    assert not all(map(torch.equal, resumed.weights(), resumed.past[0]))


def test_ranks_that_lightning_starts_itself(tmp_path, monkeypatch):
    """As under `ddp_spawn`, the callback is pickled, and only the log comes back."""
    preloaded_context()
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    strategy = DDPStrategy(start_method="forkserver", timeout=COLLECTIVE_TIMEOUT)
    module = fit(Module("ddp", nan_batches=[4]), tmp_path, AutoGuard(), strategy=strategy)
    decisions = read_log(tmp_path / "decisions.jsonl")
    assert [(d.step, d.action, d.rank) for d in decisions] == [(4, "skip", 1)]
    assert all(param.isfinite().all() for param in module.parameters())
