"""Whole runs on a pretended GPU, through each way of using the guard."""

import math
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import nn

from autoguard import GuardedOptimizer
from autoguard.act import memory
from autoguard.act.device import Device
from autoguard.measure import gradients
from tests.cuda.pretended import Race, pretending

pytestmark = pytest.mark.filterwarnings("ignore")
L = pytest.importorskip("lightning")
pytest.importorskip("transformers.trainer")  # now, as it reads what is replaced in `torch.cuda`
STEPS, HEALTHY, BAD_BATCH, BAD_UPDATE, BAD_WEIGHTS = 100, range(12, 70), 72, 76, 84


@pytest.fixture
def gpu(monkeypatch, forget_accelerators):
    monkeypatch.setattr(memory._Block, "pin_has_failed", False)
    with pretending(monkeypatch) as pretended:
        yield pretended


class Net(nn.Module):
    """It notes the host's waits before each step, and makes the faults."""

    def __init__(self, gpu, faults=True):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8))
        self.waits, self.count, self.faults = [], lambda: gpu.counts["waits"], faults

    def forward(self, ids, number):
        step = (
            number if isinstance(number, int) else len(self.waits) - (not torch.is_grad_enabled())
        )
        if step == len(self.waits):
            self.waits.append(self.count())
        logits = self.layers(ids) * (math.nan if self.faults and step == BAD_BATCH else 1)
        return {"loss": nn.functional.cross_entropy(logits, ids, label_smoothing=0.3)}

    def optimizer(self):
        def spoil(*_):
            value = {BAD_UPDATE: math.nan, BAD_WEIGHTS: 1e4}.get(len(self.waits) - 1)
            if value and self.faults:
                self.layers[2].weight.data[0].fill_(value)

        optimizer = torch.optim.AdamW(self.parameters(), 1e-2, foreach=False)
        optimizer.register_step_post_hook(spoil)
        return optimizer


def batches():
    return torch.randint(8, (STEPS, 32), generator=torch.Generator().manual_seed(0))


def wrapper(net, guarded, config=None):
    optimizer = net.cuda().optimizer()
    optimizer = GuardedOptimizer(optimizer, net, config) if guarded else optimizer
    for number, ids in enumerate(batches().cuda()):
        forward = partial(lambda *batch: net(*batch)["loss"], ids, number)
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step(**{"loss": loss, "recompute": forward} if guarded else {})
    return optimizer


def fabric(net, guarded):
    """The model is moved after it has been wrapped, and the first steps overflow."""
    guard = GuardedOptimizer(net.optimizer(), net) if guarded else net.optimizer()
    made = L.Fabric(accelerator="cuda", devices=1, precision="16-mixed")
    model, optimizer = made.setup(net, guard)
    for number, ids in enumerate(batches().cuda()):
        optimizer.zero_grad()
        made.backward(loss := model(ids, number)["loss"])
        if number < 3:
            net.layers[2].weight.grad.fill_(math.inf)
        if guarded:
            guard.observe(loss)
        optimizer.step()
    return guard


def lightning(net, guarded):
    from autoguard import AutoGuard
    from tests.helpers import make_trainer

    class Module(L.LightningModule):
        def training_step(self, ids, number):
            return self.net(ids, number)

        def configure_optimizers(self):
            return net.optimizer()

        def teardown(self, stage):
            self.cuda()

    module, guard = Module(), AutoGuard()
    module.net = net
    trainer = make_trainer(".", *[guard] * guarded, accelerator="cuda", gradient_clip_val=5.0)
    trainer.fit(module, torch.utils.data.DataLoader(batches(), None))
    return guard


def transformers(net, guarded):
    from transformers import Trainer, TrainingArguments

    from autoguard import AutoGuardCallback

    class InOrder(Trainer):
        def get_train_dataloader(self):
            rows = [{"ids": ids, "number": number} for number, ids in enumerate(batches())]
            return torch.utils.data.DataLoader(rows, None)

        def _prepare_inputs(self, inputs):
            return {**inputs, "ids": inputs["ids"].cuda()}

    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    args, guard = TrainingArguments("out", max_steps=STEPS, **quiet), AutoGuardCallback()
    optimizers = net.cuda().optimizer(), None
    net.to = lambda *_: net  # the Trainer may remember that this machine has no GPU
    InOrder(
        net, args, train_dataset=[0], optimizers=optimizers, callbacks=[guard] * guarded
    ).train()
    return guard


def added_waits(gpu, train):
    """Returns the guard, its model, and what it adds to the waits of each healthy step."""
    train(plain := Net(gpu, faults=False), guarded=False)
    guard = train(net := Net(gpu), guarded=True)
    waits = [[b - a for a, b in pairwise(each.waits)] for each in (plain, net)]
    return guard, net, {waits[1][step] - waits[0][step] for step in HEALTHY}


@pytest.mark.parametrize("train", [wrapper, fabric, lightning, transformers])
def test_no_devices_mix_no_streams_race_and_a_healthy_step_waits_once(gpu, train, recwarn):
    guard, net, added = added_waits(gpu, train)
    assert added == ({0} if train is fabric else {1})  # there it takes the place of the scaler's
    done = [d.action for d in guard.decisions if d.action in ("skip", "rollback")]
    assert done[0] == "skip" and done.count("rollback") == 2
    assert not {d.reason for d in guard.decisions} & {"snapshot_failed", "internal_error"}
    assert net.layers[2].weight.abs().max() < 10 and net.layers[1].num_batches_tracked > 50
    assert not [each for each in recwarn if "requires_grad" in str(each.message)]


def test_the_check_of_devices_can_fail(gpu, monkeypatch):
    monkeypatch.setattr(gradients, "stack", lambda scalars: torch.stack([*scalars, torch.ones(())]))
    with pytest.raises(RuntimeError, match="same device"):
        wrapper(Net(gpu), guarded=True)


def test_the_check_of_streams_can_fail(gpu, monkeypatch):
    monkeypatch.setattr(Device, "fence", lambda _: None)
    with pytest.raises(Race):
        wrapper(Net(gpu), guarded=True, config={"snapshot_device": "cpu"})


def test_the_count_of_waits_can_fail(gpu, monkeypatch):
    monkeypatch.setattr("autoguard.engine.edits.TrainedWeights.is_on_host", True)
    assert added_waits(gpu, wrapper)[2] == {2}


def test_empty_and_huge_tensors_stay_out_of_the_foreach_norm(gpu, monkeypatch):
    def foreach_norm(tensors, *args, **kwargs):
        assert all(0 < tensor.numel() <= 4 for tensor in tensors)
        return torch._foreach_norm(tensors, *args, **kwargs)

    monkeypatch.setattr(gradients, "DEVICE_CHUNK", 4)
    monkeypatch.setattr("autoguard.upstream.foreach_norm", foreach_norm)
    tensors = [torch.ones(size).cuda() for size in (9, 0, 4)]
    assert [float(norm) for norm in gradients.norms(tensors)] == [3, 0, 2]
    assert [float(norm) for norm in gradients.norm_of_each(tensors, math.inf)] == [1, 0, 1]


def test_the_first_line_says_if_memory_could_not_be_pinned(gpu, caplog):
    gpu.can_pin = False
    with caplog.at_level("INFO"):
        wrapper(Net(gpu, faults=False), guarded=True)
    assert "could not be pinned" in caplog.text
