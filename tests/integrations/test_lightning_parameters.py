"""The callback with parameters that are tied, sparse, copied, or that join in mid-run."""

import math

import lightning.pytorch as pl
import pytest
import torch
from torch import nn, optim

from autoguard import AutoGuard, read_metrics
from tests.helpers import actions, finite, first, make_trainer, same, spoil, state, total_norm

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAN_BATCH, JOINS, SPOILED = 3, 27, 30


class Tokens(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(6, 4), nn.Linear(4, 6, bias=False)
        self.history, self.norms = [], []

    def train_dataloader(self):
        return range(SPOILED + 2)

    def configure_optimizers(self):
        return optim.AdamW(self.parameters())

    def on_train_batch_start(self, index, _):
        moments = state(self, *self.trainer.optimizers)
        moments["moments"] = [entries for entries in moments["moments"][0] if entries]
        self.history.append(moments)
        if index == SPOILED:
            spoil(self)

    def training_step(self, index):
        ids = torch.randint(6, (2, 64))
        loss = nn.functional.cross_entropy(self.head(self.table(ids[0])).float(), ids[1])
        return loss * (math.nan if index == NAN_BATCH else 1)

    def on_after_backward(self):
        grads = [p.grad.to_dense().float() for p in self.parameters() if p.grad is not None]
        self.norms.append(total_norm(grads))


class Tied(Tokens):
    def __init__(self):
        super().__init__()
        self.head.weight = self.table.weight


class Sparse(Tokens):
    def __init__(self):
        super().__init__()
        self.table.sparse = True

    def configure_optimizers(self):
        return optim.SGD(self.parameters(), lr=0.01, momentum=0.5)


class Unfrozen(Tokens):
    def on_train_batch_start(self, index, _):
        self.table.requires_grad_(index >= JOINS)
        super().on_train_batch_start(index, _)


class Added(Unfrozen):
    def configure_optimizers(self):
        return optim.AdamW(self.head.parameters())

    def on_train_batch_start(self, index, _):
        if index == JOINS:
            self.trainer.optimizers[0].add_param_group({"params": [self.table.weight]})
        super().on_train_batch_start(index, _)


class MasterCopies(Tokens):
    def configure_optimizers(self):
        self.masters = [p.detach().clone().requires_grad_() for p in self.parameters()]
        self.bfloat16()
        return optim.AdamW(self.masters)

    def on_after_backward(self):
        super().on_after_backward()
        for master, param in zip(self.masters, self.parameters(), strict=True):
            master.grad, param.grad = param.grad.float(), None

    def on_train_batch_end(self, *_):
        for master, param in zip(self.masters, self.parameters(), strict=True):
            param.data.copy_(master)


@pytest.mark.parametrize("kind", [Tied, Sparse, Unfrozen, Added, MasterCopies])
def test_the_norm_is_true_a_skip_is_real_and_a_rollback_is_exact(kind, tmp_path):
    module, guard = kind(), AutoGuard()
    make_trainer(tmp_path, guard).fit(module)
    assert actions(guard)[:2] == [(NAN_BATCH, "skip"), (SPOILED, "rollback")]
    assert read_metrics(guard.log_path)[0].grad_norm == pytest.approx(module.norms[0])
    history, to_step = module.history, first(guard, "rollback").evidence["to_step"]
    assert same(history[NAN_BATCH + 1], history[NAN_BATCH])
    assert 0 < to_step < JOINS and not same(history[to_step], history[SPOILED])
    assert same(history[SPOILED + 1], history[to_step]) and finite(history)
