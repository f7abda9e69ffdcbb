"""One small job, laid out over the ranks in each supported way."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from autoguard import GuardedOptimizer
from tests.distributed.launch import gather
from tests.helpers import assert_same

# These are public from torch 2.6 on.
fully_shard = getattr(fsdp, "fully_shard", None)
DTensor = getattr(dtensor, "DTensor", ())

LAYOUTS = ["ddp", "zero", "fsdp2", "fsdp1", "fsdp1 original", "tp", "hsdp"]
REPLICATED = ("ddp", "zero")
TOKENS = 16


def ranks_for(layout, **_):
    return 4 if layout in ("hsdp", "fsdp1 hybrid", "fsdp2 and tp") else 2


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(TOKENS, 8)
        self.norm = nn.LayerNorm(8)
        self.up = nn.Linear(8, 32)
        self.down = nn.Linear(32, 2)

    def forward(self, ids, x):
        return self.down(self.up(self.norm(self.table(ids) + x)).tanh())


def batch(step, part):
    generator = torch.Generator().manual_seed(1000 * step + part)
    x = torch.randn(16, 8, generator=generator)
    ids = torch.randint(TOKENS, (16,), generator=generator)
    return ids, x, x[:, :2] + torch.randn(16, 2, generator=generator) / 2


def spread(model, layout, group=None):
    if layout in REPLICATED:
        return DistributedDataParallel(model, process_group=group)
    if layout.startswith("fsdp1"):
        options = {"use_orig_params": layout == "fsdp1 original"}
        if layout == "fsdp1 unsharded":
            options["sharding_strategy"] = ShardingStrategy.NO_SHARD
        if layout == "fsdp1 hybrid":
            options["sharding_strategy"] = ShardingStrategy.HYBRID_SHARD
            options["device_mesh"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)
    shape = (2, 2) if ranks_for(layout) == 4 else (2,)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    if "tp" in layout:  # the table stays a plain tensor
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        if layout == "tp and sequence":
            plan["norm"] = SequenceParallel(sequence_dim=0)
            model.norm.register_forward_pre_hook(lambda _, args: _replicated(args[0], mesh))
        parallelize_module(model, mesh["inner"], plan)
        return fully_shard(model, mesh=mesh["outer"]) if "fsdp2" in layout else model
    fully_shard(model.up, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _replicated(x, mesh):
    return DTensor.from_local(x, mesh, [dtensor.Replicate()])


def data_part(layout, rank):
    """Ranks that split a layer see the same batch."""
    return rank // 2 if "tp" in layout else rank


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def agreed(decisions):
    """The decisions as (step, action, rank), once they are seen to be the same on every rank."""
    own = [repr((d.step, d.action, d.reason, d.message, d.rank, d.run_id)) for d in decisions]
    assert all(other == own for other in gather(own)), own
    return [(d.step, d.action, d.rank) for d in decisions]


class Job:
    def __init__(self, layout, guarded=True, scaler=None, group=None, **guard):
        self.layout, self.scaler, self.steps = layout, scaler, 0
        self.model = spread(Net(), layout, group)
        self.params = list(self.model.parameters())
        if layout == "zero":
            self.inner = ZeroRedundancyOptimizer(self.params, torch.optim.AdamW, lr=3e-3)
        else:
            self.inner = torch.optim.AdamW(self.params, lr=3e-3)
        self.optimizer, self.guarded = self.inner, guarded
        if guarded:
            guard = {"model": self.model} | guard
            self.optimizer = GuardedOptimizer(self.inner, scaler=scaler, **guard)

    def backward(self, fault=None):
        """`fault` changes the last rank's batch, and that of the ranks that share it."""
        part = data_part(self.layout, dist.get_rank())
        ids, x, y = batch(self.steps, part)
        if fault and part == data_part(self.layout, dist.get_world_size() - 1):
            ids, x, y = fault(ids, x, y)
        self.steps += 1
        self.optimizer.zero_grad()
        loss = nn.functional.mse_loss(self.model(ids, x), y)
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        return loss

    def step(self, loss):
        given = {"loss": loss} if self.guarded else {}
        if self.scaler:
            self.scaler.step(self.optimizer, **given)
            self.scaler.update()
        else:
            self.optimizer.step(**given)

    def train(self, steps, fault=None):
        for _ in range(steps):
            self.step(self.backward(fault))
        return self

    def state(self):
        """A copy of this rank's weights and optimizer state."""
        moments = getattr(self.inner, "optim", self.inner).state
        tensors = [*self.params, *(t for p in self.params for t in moments.get(p, {}).values())]
        return [local(tensor).clone() for tensor in tensors]

    def spoil_a_weight(self, value):
        if dist.get_rank() == dist.get_world_size() - 1:
            local(self.params[-2:][0]).view(-1)[-1] = value

    def assert_sound(self):
        assert all(tensor.isfinite().all() for tensor in self.state())
        copies = gather([local(param) for param in self.params])
        if self.layout in REPLICATED:
            assert_same(copies[0], copies[1])
        elif self.layout == "hsdp":
            assert_same(copies[:2], copies[2:])
        elif self.layout == "tp":
            assert_same(copies[0][0], copies[1][0])


def reference(layout):
    """The first step's loss and gradient norm, from one unsharded model on all the data."""
    model = Net()
    parts = {data_part(layout, rank) for rank in range(dist.get_world_size())}
    ids, x, y = map(torch.cat, zip(*(batch(0, part) for part in parts), strict=True))
    loss = nn.functional.mse_loss(model(ids, x), y)
    loss.backward()
    return loss.item(), math.hypot(*(p.grad.norm().item() for p in model.parameters()))


def nan_input(ids, x, y):
    return ids, x * torch.nan, y


def wild_target(ids, x, y):
    return ids, x, y * 1e5


def large_ids(ids, x, y):
    return ids + TOKENS, x, y
