"""The same one line under each trainer."""

import os

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

from autoguard import AutoGuard, GuardedOptimizer, read_metrics
from tests.deepspeed.jobs import Net, assert_same, batch, load_deepspeed, needs_deepspeed, settings
from tests.distributed.launch import on_ranks

pytestmark = [needs_deepspeed, pytest.mark.slow]
STEPS, BAD = 120, 230  # the latter is a micro-batch, of which a step has two


def micro_batch(index, nan):
    return batch(index, 0.1 if index < 140 else 0.8, nan and index == BAD)


def output_of(model):
    with torch.no_grad():
        return model(*batch(10**6))


def under_accelerate(stage, guarded, nan, folder):
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(True)
    config = settings(stage, gradient_accumulation_steps=2)
    accelerator, model = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config)), Net()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
    if guarded:
        optimizer = GuardedOptimizer(optimizer, model, log_path=folder / "log.jsonl")
    for index in range(2 * STEPS):
        with accelerator.accumulate(model):
            loss_of = lambda index=index: model(*micro_batch(index, nan))  # noqa: E731
            accelerator.backward(optimizer.compute_loss(loss_of) if guarded else loss_of())
            optimizer.step()
            optimizer.zero_grad()
    if guarded:
        optimizer.close()
    return output_of(model.module), optimizer


def under_transformers(stage, guarded, nan, folder):
    import transformers

    from autoguard import AutoGuardCallback

    class Trainer(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(*micro_batch(inputs["index"], nan))

        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([{"index": i} for i in range(2 * STEPS)], None)

    config = settings(stage, gradient_accumulation_steps="auto", gradient_clipping="auto")
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "save_steps": 100}
    sizes = {
        "per_device_train_batch_size": 64,
        "gradient_accumulation_steps": 2,
        "max_steps": STEPS,
    }
    args = transformers.TrainingArguments(
        folder, learning_rate=3e-3, optim="adamw_torch", deepspeed=config, **sizes, **quiet
    )
    guard = AutoGuardCallback(log_path=folder / "log.jsonl")
    trainer = Trainer(Net(), args, train_dataset=[0], callbacks=[guard] * guarded)
    trainer.train()
    return output_of(trainer.model), guard


class OnCpu(DeepSpeedStrategy):
    """The stock one refuses a CPU."""

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    @property
    def root_device(self):
        return torch.device("cpu", 0)  # DeepSpeed is given its index

    def setup_distributed(self):
        self.set_world_ranks()


class Module(L.LightningModule):
    def __init__(self, nan):
        super().__init__()
        self.net, self.nan = Net(), nan

    def training_step(self, _, index):
        return self.net(*micro_batch(index, self.nan))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 3e-3)


def under_lightning(stage, guarded, nan, folder):
    guard, module = AutoGuard(log_path=folder / "log.jsonl"), Module(nan)
    strategy = OnCpu(config=settings(stage), cluster_environment=TorchElasticEnvironment())
    L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        callbacks=[guard] * guarded,
        max_epochs=1,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        use_distributed_sampler=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, torch.utils.data.DataLoader(range(2 * STEPS)))
    return output_of(module.net), guard


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("train", ["under_accelerate", "under_transformers", "under_lightning"])
@on_ranks(2)
def test_a_healthy_run_is_identical_and_a_nan_on_one_rank_is_skipped(train, stage, tmp_path):
    os.environ["ACCELERATE_USE_DEEPSPEED"] = str(train != "under_lightning").lower()
    load_deepspeed()
    train = globals()[train]
    (plain, _), (guarded, guard) = (train(stage, each, False, tmp_path) for each in (False, True))
    assert_same(guarded, plain)
    assert (
        "older weights do as badly"
        in next(d for d in guard.decisions if d.action != "warn").message
    )
    if dist.get_rank() == 0:  # the loss of one micro-batch, and neither half nor twice that
        assert read_metrics(tmp_path / "log.jsonl")[-1].loss == pytest.approx(0.64, rel=0.3)
    loss, guard = train(stage, True, True, tmp_path)
    skips = [(d.step, d.rank) for d in guard.decisions if d.action == "skip"]
    assert skips == [(BAD // 2, 1)] and loss < 0.1
