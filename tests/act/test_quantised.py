"""Quantised and low-rank state, with the packages that make it."""

import pytest
import torch
from torch import nn

from autoguard import GuardConfig, GuardedOptimizer
from autoguard.act.snapshots import Snapshots
from autoguard.diagnose.audit import Audit
from tests.helpers import training_state

WIDTH = 64  # these packages leave matrices of under 4,096 values as they are


def torchao_adamw(bits):
    return lambda model: getattr(pytest.importorskip("torchao.optim"), f"AdamW{bits}bit")(
        model.parameters()
    )


def int8_weights(model):
    training = pytest.importorskip("torchao.prototype.quantized_training")
    from torchao.optim import _AdamW
    from torchao.quantization import quantize_

    quantize_(model, training.int8_weight_only_quantized_training())
    return _AdamW(model.parameters())


def bitsandbytes(name):
    return lambda model: getattr(pytest.importorskip("bitsandbytes").optim, name)(
        model.parameters()
    )


def galore(model):
    group = {"rank": 4, "update_proj_gap": 3, "scale": 0.25, "proj_type": "std"}
    return pytest.importorskip("galore_torch").GaLoreAdamW(
        [{"params": list(model.parameters()), **group}], no_deprecation_warning=True
    )


def frozen_nf4(model):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit
    model[0] = layer(WIDTH, WIDTH, False, torch.float32, quant_storage=torch.bfloat16).to("cpu")
    assert model[0].weight.data.isnan().any()
    return torch.optim.AdamW(model[1].parameters())


def frozen_int8(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model[:1], quantization.Int8WeightOnlyConfig())
    return torch.optim.AdamW(model[1].parameters())


SETUPS = {
    "torchao 8-bit": torchao_adamw(8),
    "torchao 4-bit": torchao_adamw(4),
    "torchao int8 weights": int8_weights,
    "frozen int8": frozen_int8,
    "frozen nf4 as bf16": frozen_nf4,
    "bitsandbytes 8-bit": bitsandbytes("AdamW8bit"),
    "bitsandbytes AdEMAMix": bitsandbytes("AdEMAMix"),
    "GaLore": galore,
}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """torchao compiles its update, which takes a minute."""
    monkeypatch.setattr(torch, "compile", lambda function=None, **_: function or (lambda f: f))


def make(setup):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
    return model, SETUPS[setup](model)


def train(model, optimizer, steps):
    """Returns the losses."""
    losses = []
    for step in steps:
        torch.manual_seed(step)
        x = torch.randn(64, WIDTH)
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step(**{"loss": loss} if isinstance(optimizer, GuardedOptimizer) else {})
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize(("mode", "resumed_at"), [("protect", 0), ("protect", 2), ("observe", 2)])
def test_a_guarded_run_is_the_unguarded_one(setup, mode, resumed_at):
    expected = train(*make(setup), range(10))
    model, optimizer = make(setup)
    train(model, optimizer, range(resumed_at))
    optimizer = GuardedOptimizer(optimizer, model, GuardConfig(mode=mode))
    assert train(model, optimizer, range(resumed_at, 10)) == expected[resumed_at:]
    assert [d for d in optimizer.decisions if not d.evidence.get("notice")] == []


@pytest.mark.parametrize("setup", SETUPS)
def test_a_rollback_replays_exactly_even_from_before_the_state_was_made(setup):
    model, optimizer = make(setup)
    store, losses = Snapshots(training_state(model, optimizer), "auto", 2**30, pytest.fail), {}
    for step in (0, 4):
        store.take(step)
        losses[step] = train(model, optimizer, range(step, step + 4))
    for step in (4, 0):
        store.restore(step)
        assert train(model, optimizer, range(step, step + 4)) == losses[step]
    store.restore(0)
    store.restore(4)
    assert train(model, optimizer, range(4, 8)) == losses[4]


def test_nan_in_the_scales_of_quantised_state_is_found():
    model, optimizer = make("torchao 8-bit")
    train(model, optimizer, range(1))
    optimizer.state[model[1].weight]["exp_avg_sq"].scale[0] = torch.nan
    audit = Audit(training_state(model, optimizer))
    assert audit.screen().isnan() and audit.find("stored_state").module == "1.weight"


def test_packed_weights_are_left_unchecked_with_a_notice():
    audit = Audit(training_state(*make("frozen nf4 as bf16")))
    assert audit.find_at_start() is None
    assert "Params4bit" in audit.unchecked()
