"""ZeRO-3, with a NaN on one rank: `torchrun --nproc-per-node 2 examples/deepspeed_zero3.py`.

Without the line that guards it, `autoguard run -- torchrun ...` does the same: try `--unguarded`.
"""

import sys

import deepspeed
import torch
from char_transformer import BATCH, CharTransformer, load_text

from autoguard import GuardedOptimizer

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # so that a CPU needs no compiler
torch.manual_seed(0)
model = CharTransformer()
engine, optimizer, _, _ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.AdamW(model.parameters(), 0.01),
    config={"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": 3}},
)
if "--unguarded" not in sys.argv:
    optimizer = GuardedOptimizer(optimizer, engine, log_path="decisions.jsonl")

training, validation = load_text()
batches = training.split(BATCH)[engine.global_rank :: engine.world_size]
for step, batch in enumerate(batches[:60]):
    if step == 45 and engine.global_rank == 1:  # as a fault of the hardware would leave it
        engine.optimizer.fp32_partitioned_groups_flat[0].data[0] = torch.nan
    engine.backward(engine(batch.to(engine.device)))
    engine.step()
with torch.no_grad():
    print(f"validation loss: {engine(validation.to(engine.device)):.2f}")
