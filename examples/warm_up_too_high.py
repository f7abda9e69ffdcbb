"""The run that the manual follows. Its warm-up goes too high, and two of its batches are bad.

python examples/warm_up_too_high.py
autoguard log lightning_logs
"""

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from autoguard import AutoGuard

PEAK_RATE, WARM_UP = 0.5, 600


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)]
        self.net = nn.Sequential(*layers)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        features, labels = batch
        return nn.functional.cross_entropy(self.net(features), labels)

    def configure_optimizers(self) -> tuple[list, list]:
        optimizer = torch.optim.AdamW(self.parameters(), PEAK_RATE)
        warm_up = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / WARM_UP, 1.0) ** 2
        )
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


torch.manual_seed(5)
torch.set_num_threads(1)
features = torch.randn(128 * 900, 16)
labels = (features @ torch.randn(16, 8)).argmax(1)
features[[128 * 60 + 3, 128 * 60 + 17], 2] = torch.nan
features[128 * 120 : 128 * 121] *= 20  # a batch that was not normalised
trainer = L.Trainer(
    callbacks=[AutoGuard()], max_epochs=1, accelerator="cpu", enable_checkpointing=False
)
trainer.fit(Classifier(), DataLoader(TensorDataset(features, labels), batch_size=128))
