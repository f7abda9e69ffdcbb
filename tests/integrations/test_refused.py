"""Set-ups that cannot be protected. Those of several ranks are in `tests/distributed`.

torch_xla is no test dependency, so its objects are stood in for.
"""

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import nn
from torch.torch_version import TorchVersion

from autoguard import AutoGuard, GuardedOptimizer


def refused(words):
    return pytest.raises(RuntimeError, match=f"autoguard cannot protect .*{words}")


def test_a_dtensor_before_torch_2_6(monkeypatch):
    class Sharded(nn.Parameter):
        device_mesh = None

    monkeypatch.setattr(torch, "__version__", TorchVersion("2.5.1"))
    with pytest.raises(RuntimeError, match=r"FSDP2 .* needs torch 2.6 or later, and this is 2.5.1"):
        GuardedOptimizer(torch.optim.SGD([Sharded(torch.ones(1))]))


@pytest.mark.parametrize(("version", "warned"), [("2.5.1", True), ("2.10.0", False)])
def test_a_compiled_model_before_torch_2_6_gets_a_warning(version, warned, monkeypatch, caplog):
    model = nn.Linear(1, 1)
    optimizer = GuardedOptimizer(
        torch.optim.SGD(model.parameters()), torch.compile(model, backend="eager")
    )
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    (loss := model(torch.ones(1)).sum()).backward()
    optimizer.step(loss=loss)
    assert ("compiles the model once more" in caplog.text) == warned


def test_parameters_on_xla():
    class OnXla(nn.Parameter):
        device = torch.device("xla")

    with refused("XLA"):
        GuardedOptimizer(torch.optim.SGD([OnXla(torch.ones(1))]))


def test_lightnings_xla_strategy(tmp_path):
    class Module(pl.LightningModule):
        training_step = configure_optimizers = lambda *_: None

    strategy = type("XLAStrategy", (SingleDeviceStrategy,), {})()
    trainer = pl.Trainer(
        strategy=strategy, callbacks=[AutoGuard()], logger=False, default_root_dir=tmp_path
    )
    with refused("XLA"):
        trainer.fit(Module(), range(2))


def test_torchs_own_optimizer_in_backward():
    from torch.distributed.optim import _apply_optimizer_in_backward

    model = nn.Linear(1, 1)
    _apply_optimizer_in_backward(torch.optim.SGD, model.parameters(), {})
    with refused("during backward"):
        GuardedOptimizer(torch.optim.SGD(model.parameters()), model)


def test_a_wrapper_that_steps_in_a_gradient_hook():
    model = nn.Linear(1, 1, bias=False)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)
    model.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    with refused("during backward"):
        model(torch.ones(1)).backward()


def test_another_optimizer_that_steps_in_a_gradient_hook():
    model = nn.Linear(1, 1, bias=False)
    hidden = torch.optim.SGD(model.parameters())
    model.weight.register_post_accumulate_grad_hook(lambda _: hidden.step() or hidden.zero_grad())
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)
    (loss := model(torch.ones(1))).backward()
    with refused("during backward"):
        optimizer.step(loss=loss)
