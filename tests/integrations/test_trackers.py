"""Decisions reach each tracker as text. W&B and MLflow are used where they are installed."""

import json
from pathlib import Path

import pytest
import torch
from lightning.pytorch import loggers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from autoguard import AutoGuard
from tests.helpers import Job


def in_tensorboard(folder):
    (events,) = Path(folder).rglob("events.out.*")
    last = EventAccumulator(str(events)).Reload().Tensors("autoguard/decisions/text_summary")[-1]
    return last.tensor_proto.string_val[0].decode()


def in_wandb(folder):
    pytest.importorskip("wandb").finish()
    tables = Path(folder).rglob("media/table/autoguard/decisions*.json")
    return " ".join(row for table in tables for (row,) in json.loads(table.read_text())["data"])


def in_mlflow(folder):
    (file,) = Path(folder).rglob("autoguard/decisions-from-step-0.txt")
    return file.read_text()


READERS = {"tensorboard": in_tensorboard, "wandb": in_wandb, "mlflow": in_mlflow}


@pytest.fixture(params=READERS)
def tracker(request, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for name in ("WANDB_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    module = pytest.importorskip(request.param)
    if request.param == "mlflow":
        module.set_tracking_uri((tmp_path / "mlruns").as_uri())
    elif request.param == "wandb":
        module.init(dir=tmp_path, settings={"console": "off"})
    return request.param


def assert_told(text):
    assert "step 3: skip: the loss was NaN" in text and "finished: 8 steps" in text


def test_under_lightning(tracker, tmp_path):
    logger = {
        "tensorboard": lambda: loggers.TensorBoardLogger(tmp_path),
        "wandb": lambda: loggers.WandbLogger(save_dir=tmp_path, offline=True),
        "mlflow": lambda: loggers.MLFlowLogger(tracking_uri=(tmp_path / "mlruns").as_uri()),
    }[tracker]()
    Job(8, nan_inputs={3}).fit(tmp_path, AutoGuard(), logger=logger)
    assert_told(READERS[tracker](tmp_path))


def test_under_transformers(tracker, tmp_path):
    transformers = pytest.importorskip("transformers")
    from autoguard import AutoGuardCallback

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            data = [{"x": torch.full((2, 4), torch.nan if i == 3 else 1.0)} for i in range(8)]
            return torch.utils.data.DataLoader(data, None)

    options = {"report_to": [tracker], "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(tmp_path), max_steps=8, use_cpu=True, **options)
    InOrder(Model(4, 1), args, train_dataset=[0], callbacks=[AutoGuardCallback()]).train()
    assert_told(READERS[tracker](tmp_path))


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, caplog):
    logger = loggers.TensorBoardLogger(tmp_path)
    logger.experiment.add_text = None
    Job(8, nan_inputs={3, 5}).fit(tmp_path, guard := AutoGuard(), logger=logger)
    assert len(guard.decisions) == 2 and caplog.text.count("took no text") == 1
