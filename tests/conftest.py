import os
from pathlib import Path

import pytest

from tests.accelerators import reset_accelerate

os.environ["AUTOGUARD_RAISE"] = "1"  # so that no error of the guard's own hides
os.environ["HF_HUB_OFFLINE"] = "1"  # trl would report its use to the Hub


@pytest.fixture(scope="session", autouse=True)
def one_thread() -> None:
    """The models are tiny, and tests run side by side."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def end_tracing():
    """A test may drop a guard between a watched forward pass and its step."""
    yield
    from autoguard import upstream
    from autoguard.diagnose.probe import Tracer

    for mode in reversed(upstream.function_modes()):
        if isinstance(mode, Tracer):
            mode.stop()


@pytest.fixture(autouse=True)
def checked_distributions():
    """`torch.compile` turns their checks off for the whole process."""
    import torch

    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path_factory, monkeypatch):
    """A stop with no log writes into the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture
def forget_accelerators():
    yield
    reset_accelerate()


@pytest.fixture
def log(tmp_path: Path) -> Path:
    return tmp_path / "decisions.jsonl"
