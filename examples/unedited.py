"""A script that knows nothing of the guard. Its best rate is about 0.01.

python examples/unedited.py --lr 0.3
autoguard run -- python examples/unedited.py --lr 0.3
"""

import argparse

import torch
from char_transformer import BATCH, CharTransformer, load_text

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--steps", type=int, default=600)
args = parser.parse_args()

torch.manual_seed(0)
torch.set_num_threads(1)
training, validation = load_text()
model = CharTransformer()
optimizer = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
for batch in training.split(BATCH)[: args.steps]:
    optimizer.zero_grad()
    model(batch).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    scheduler.step()
with torch.no_grad():
    print(f"validation loss: {model(validation):.2f}")
