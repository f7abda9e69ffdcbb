"""Set-ups that behave otherwise on a GPU. Where it can, the logic runs on a CPU too."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

from autoguard import GuardedOptimizer
from autoguard.engine import support

on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def train(make_model, device, guarded, steps=130):
    """At step 100 the targets turn noisy, which sets off a comparison that finds no damage."""
    torch.manual_seed(0)
    model, compared = make_model(), []
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    optimizer = GuardedOptimizer(optimizer, model, {"clip_at_risk": None}) if guarded else optimizer
    for step in range(steps):
        x = torch.randn(128, 4, device=device)
        y = x[:, :1] + (step >= 100) * torch.randn(128, 1, device=device)

        def loss_of(x=x, y=y):
            return (model(x) - y).square().mean()

        optimizer.zero_grad()
        (loss := loss_of()).backward()
        given = {"loss": loss, "recompute": lambda: compared.append(1) or loss_of()}
        optimizer.step(**given if guarded else {})
    local = [getattr(p, "to_local", p.detach)() for p in model.parameters()]
    return [weight.detach().cpu().clone() for weight in local], bool(compared)


def assert_unchanged(make_model, device, compares=True):
    (plain, _), (guarded, compared) = (train(make_model, device, guard) for guard in (False, True))
    assert compared == compares
    torch.testing.assert_close(guarded, plain, rtol=0, atol=0)


def dense():
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(0.05), nn.Linear(32, 1))


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 16, **options), nn.Linear(16, 1)

    def forward(self, x):
        self.lstm.flatten_parameters()
        if x.is_cpu:  # as cuDNN does it: to new memory, and out of any mode's sight
            with torch.no_grad(), torch._C.DisableTorchFunction():
                for param in self.lstm.parameters():
                    param.set_(param.clone())
        return self.head(self.lstm(x[None])[0][0])


@on_both
def test_an_lstm_that_moves_its_weights_in_a_comparison_gets_the_live_ones_back(device):
    assert_unchanged(lambda: Recurrent().to(device), device)


@on_both
def test_an_lstm_with_dropout_of_its_own_is_never_evaluated_again(device, monkeypatch, caplog):
    if device == "cpu":
        monkeypatch.setattr(support, "_runs_on_cudnn", lambda _: True)
    assert_unchanged(lambda: Recurrent(num_layers=2, dropout=0.1).to(device), device, False)
    assert "the dropout inside an RNN cannot be repeated" in caplog.text


@pytest.mark.cuda
def test_compiled_cuda_graphs():
    def make():
        torch.compiler.reset()
        return torch.compile(dense().cuda(), mode="reduce-overhead")

    assert_unchanged(make, "cuda")


@pytest.mark.cuda
@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")
def test_fsdp2_with_its_weights_on_the_host(monkeypatch):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_unchanged(lambda: fully_shard(dense(), offload_policy=CPUOffloadPolicy()), "cuda")
    finally:
        dist.destroy_process_group()


def test_the_random_stream_of_every_gpu_is_kept_though_no_weight_lies_there(monkeypatch):
    optimizer, states = GuardedOptimizer(torch.optim.SGD(dense().parameters())), []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: f"state of {device}")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, _: states.append(state))
    optimizer._engine.mark_streams()()
    assert sorted(states) == ["state of cuda:0", "state of cuda:1"]


@pytest.mark.cuda
def test_captured_passes_are_guarded_by_a_step_after_each_replay():
    model = nn.Sequential(nn.Embedding(8, 4), dense()).cuda()
    optimizer = GuardedOptimizer(torch.optim.Adam(model.parameters()), model)
    ids, y = torch.randint(8, (32,), device="cuda"), torch.ones(32, 1, device="cuda")
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            (loss := (model(ids) - y).square().mean()).backward()
            optimizer.step(loss=loss)
            optimizer.zero_grad()
    torch.cuda.current_stream().wait_stream(side)
    del loss
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        (loss := (model(ids) - y).square().mean()).backward()
    for step in range(40):
        y.fill_(torch.nan if step == 20 else 1.0)
        before = copy.deepcopy(model[0].weight)
        graph.replay()
        optimizer.step(loss=loss)
        assert torch.equal(before, model[0].weight) == (step == 20)
    assert [decision.action for decision in optimizer.decisions] == ["skip"]


def test_while_a_graph_is_captured_no_id_is_read_and_a_step_is_refused(monkeypatch):
    model = nn.Embedding(8, 4)
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(IndexError):  # torch's own, as the guard has not looked
        model(torch.tensor([8]))
    with pytest.raises(RuntimeError, match="autoguard cannot protect a step inside a CUDA graph"):
        optimizer.step(loss=1.0)


ASSERTS = """
import torch
from autoguard import GuardedOptimizer

model = torch.nn.Embedding(50, 16).cuda()
optimizer = GuardedOptimizer(torch.optim.Adam(model.parameters()), model, log_path="log.jsonl")
try:
    for step in range(60):
        ids = torch.randint(50, (64,), device="cuda")
        (loss := model(ids).square().mean()).backward()
        if step == 50:
            torch.cuda._sleep(10**8)  # so that the assert first shows inside the step
            model(ids + 50)
        optimizer.step(loss=loss)
        optimizer.zero_grad()
finally:
    optimizer.close()
    print("closed", flush=True)
"""


@pytest.mark.cuda
def test_a_device_side_assert_is_explained_and_leaves_weights(tmp_path, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=":")
    ended = subprocess.run(
        [sys.executable, "-c", ASSERTS], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 1 and "closed" in ended.stdout and "out of range" in ended.stderr
    assert list(tmp_path.glob("*.pt"))


def test_after_a_device_side_assert_close_does_not_bury_the_first_error(monkeypatch, caplog):
    def lost(*_, **__):
        raise RuntimeError("CUDA error: device-side assert triggered")

    model = dense()
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)
    (loss := model(torch.ones(4)).sum()).backward()
    optimizer.step(loss=loss)
    monkeypatch.setattr(torch, "stack", lost)
    optimizer.close()
    assert "the device is lost" in caplog.text
