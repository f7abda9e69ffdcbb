"""A small model under a real DeepSpeed engine, on CPU ranks."""

import copy
import os
from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist
from torch import nn

from autoguard import GuardedOptimizer

needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # torch emulates it on any CPU
    return deepspeed


def settings(stage, precision="fp32", **more):
    zero = {"stage": stage, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096}
    zero["stage3_param_persistence_threshold"] = 40  # so the matrices are gathered for each pass
    zero["stage3_gather_16bit_weights_on_model_save"] = True
    config = {"train_micro_batch_size_per_gpu": 64, "zero_optimization": zero, **more}
    if "16" in precision:
        config[precision[:4]] = {"enabled": True}
    if precision == "fp16":  # so high that the first steps overflow
        config["fp16"] |= {"initial_scale_power": 19, "hysteresis": 1}
    if precision.endswith("sums"):
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(8, 33), nn.Tanh(), nn.Linear(33, 33), nn.Linear(33, 1)
        )

    def forward(self, x, y):
        return (self.layers(x.to(self.layers[0].bias.dtype)).float() - y).square().mean()


def batch(index, noise=0.1, nan=False):
    random = torch.Generator().manual_seed(2 * index + dist.get_rank())
    x = torch.randn(64, 8, generator=random)
    y = x[:, :1] + noise * torch.randn(64, 1, generator=random)
    return x * (torch.nan if nan and dist.get_rank() == 1 else 1), y


class Job:
    def __init__(self, stage, precision="fp32", guarded=True, rate=3e-3, guard=None, **more):
        model = Net()
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)]
        self.engine, optimizer, *_ = load_deepspeed().initialize(
            model=model,
            optimizer=torch.optim.AdamW(groups, rate),
            config=settings(stage, precision, **more),
        )
        self.guard = GuardedOptimizer(optimizer, self.engine, guard) if guarded else None
        self.batches = self.compared = 0

    def train(self, steps, factor=1.0, **kind):
        for _ in range(steps * self.engine.gradient_accumulation_steps()):
            inputs, self.batches = batch(self.batches, **kind), self.batches + 1

            def again(inputs=inputs):
                self.compared += 1
                return self.engine(*inputs)

            self.loss = self.engine(*inputs)
            if self.guard:
                self.guard.observe(self.loss, recompute=again)
            self.engine.backward(self.loss * factor)
            self.engine.step()
        return self

    def spoil(self, value):
        for share in self.guard._zero.originals:
            share.data.fill_(value)

    def at_rate(self, rate, steps=1):
        groups = self.engine.optimizer.param_groups
        usual = groups[0]["lr"]
        for value, count in ((rate, steps), (usual, 0)):
            for group in groups:
                group["lr"] = value
            self.train(count)
        return self

    @property
    def state(self):
        """The moments, and what the model makes of a batch."""
        with torch.no_grad():
            output = self.engine.module(*batch(10**6))
        return copy.deepcopy([list(self.engine.basic_optimizer.state.values()), output])

    @property
    def actions(self):
        return [d.action for d in self.guard.decisions if d.action != "warn"]


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
