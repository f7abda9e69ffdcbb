"""Each test fails if another library changes a private name that the guard relies on.

What needs several ranks, as freeing FSDP1's gathered weights does, is in `tests/distributed`.
"""

import inspect
import signal
import warnings

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator
from accelerate.optimizer import AcceleratedOptimizer
from lightning.fabric import Fabric
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.compile import from_compiled
from torch import nn, optim

from autoguard import upstream
from tests.helpers import Job


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_foreach_norm_and_copy():
    targets = [torch.zeros(4, dtype=torch.float16)]
    upstream.foreach_copy(targets, [torch.full((4,), 2.0**15)])
    assert upstream.foreach_norm(targets, 2, dtype=torch.float32)[0] == 2**16


def test_total_version():
    tensors = [torch.ones(1), torch.ones(1)]
    before = upstream.total_version(tensors)
    tensors[1].data.add_(1)
    assert upstream.total_version(tensors) == before
    tensors[1].add_(1)
    assert upstream.total_version(tensors) > before


def test_same_version_takes_back_the_count_of_writes():
    tensor = torch.zeros(1)
    with upstream.same_version(tensor):
        tensor.add_(1)
    assert (upstream.version(tensor), tensor.item()) == (0, 1)


def test_the_foreach_operations_work_in_place():
    tensors = [torch.ones(1), torch.ones(1)]
    upstream.foreach_multiply(tensors, torch.tensor(3.0))
    upstream.foreach_zero(tensors[:1])
    assert tensors == [0, 3]


def test_function_modes():
    with torch.overrides.BaseTorchFunctionMode() as mode:
        inside = upstream.function_modes()
    assert inside[-1] is mode and mode not in upstream.function_modes()


@pytest.mark.filterwarnings("ignore")
def test_wrapper_levels(one_rank):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    model = torch.compile(checkpoint_wrapper(model), backend="eager")
    *_, (path, _) = Fabric(accelerator="cpu").setup_module(nn.Sequential(model)).named_modules()
    assert set(path.split(".")) == {"0", *upstream.WRAPPER_LEVELS}


def test_signal_handlers():
    assert upstream.signal_handler(int(signal.SIGINT)) == signal.getsignal(signal.SIGINT)


def test_own_parameters():
    module = nn.Linear(1, 1)
    assert upstream.own_parameters(module)["bias"] is module.bias


@pytest.mark.skipif(torch.__version__ < "2.6", reason="needs DTensor")
def test_local_parts(one_rank):
    from torch.distributed.tensor import DTensor, init_device_mesh

    plain = torch.ones(2)
    spread = DTensor.from_local(plain, init_device_mesh("cpu", (1,)))
    assert {part.data_ptr() for part in upstream.local_parts([plain, spread])} == {plain.data_ptr()}


def test_makes_state():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, names = nn.Linear(1, 1), []
    optimizer = optim.Adam(model.parameters())
    optimizer.step = lambda **_: names.append(next(upstream.callers()).f_code.co_name)
    get_optimizer_state_dict(model, optimizer)
    assert names == [upstream.MAKES_STATE]


def test_keep_from_communicating(one_rank):
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(2))
    assert model.will_sync_module_buffers() and model.require_backward_grad_sync
    upstream.keep_from_communicating(model)
    assert not model.will_sync_module_buffers() and not model.require_backward_grad_sync


def test_end_of_training():
    heard = []
    callback = pl.callbacks.LambdaCallback(on_train_end=lambda *_: heard.append("end"))
    trainer = pl.Trainer(
        accelerator="cpu", logger=False, callbacks=[callback], enable_progress_bar=False
    )
    trainer.strategy.connect(pl.LightningModule())
    getattr(*upstream.end_of_training(trainer))()
    assert heard == ["end"]


def test_own_buffers():
    module = nn.BatchNorm1d(2)
    table = upstream.own_buffers(module)
    module.running_mean = torch.ones(2)
    assert table["running_mean"] is module.running_mean


def test_pre_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    assert upstream.pre_hooks(module) == [print]
    module.register_forward_hook(len)
    upstream.drop_forward_hooks(module, type(print))
    assert module(3) == 3 and not upstream.pre_hooks(module)


def test_mark_stepped():
    optimizer = optim.SGD([torch.ones(1)])
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    upstream.mark_stepped(optimizer)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scheduler.step()
    assert caught == []


@pytest.mark.parametrize("fused", [False, True])
def test_unscales_itself(fused):
    assert upstream.unscales_itself(optim.AdamW([torch.ones(1)], fused=fused)) == fused


def test_the_scalers_scale_and_stage():
    param, scaler = nn.Parameter(torch.ones(())), torch.amp.GradScaler("cpu", 8.0)
    optimizer = optim.SGD([param])
    assert upstream.loss_scale(scaler) is None
    scaler.scale(param).backward()
    assert upstream.loss_scale(scaler) == 8 and upstream.gradients_are_scaled(scaler, id(optimizer))
    scaler.unscale_(optimizer)
    assert not upstream.gradients_are_scaled(scaler, id(optimizer))


def test_gradient_hooks_and_the_backward_pass():
    def hook(_):
        upstream.after_backward(lambda: heard.append("end"))
        heard.append(upstream.backward_pass())

    param, heard = nn.Parameter(torch.ones(())), [upstream.backward_pass()]
    assert not upstream.gradient_hooks(param)
    param.register_post_accumulate_grad_hook(hook)
    param.square().backward()
    assert upstream.gradient_hooks(param) == [hook]
    assert heard[0] == -1 < heard[1] and heard[2] == "end"


@pytest.mark.filterwarnings("ignore")
def test_has_optimizer_in_backward():
    from torch.distributed.optim import _apply_optimizer_in_backward

    params = [nn.Parameter(torch.ones(1))]
    assert not upstream.has_optimizer_in_backward(params)
    _apply_optimizer_in_backward(optim.SGD, params, {"lr": 0.1})
    assert upstream.has_optimizer_in_backward(params)


@pytest.mark.filterwarnings("ignore")
def test_is_flat_shard(one_rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = nn.Linear(2, 2)
    assert not upstream.is_flat_shard(model.weight)
    sharded = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    assert all(map(upstream.is_flat_shard, sharded.parameters()))


def test_joins_uneven_inputs(one_rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    assert not upstream.joins_uneven_inputs(model)
    model.join()
    assert upstream.joins_uneven_inputs(model)


def test_unwrap():
    optimizer = optim.SGD([torch.ones(1)])
    stand_ins = LightningOptimizer(optimizer), Fabric(accelerator="cpu").setup_optimizers(optimizer)
    assert all(upstream.unwrap(given) is optimizer for given in (optimizer, *stand_ins))


@pytest.mark.parametrize("name", ["EMAWeightAveraging", "StochasticWeightAveraging"])
def test_averaged_model(name):
    if not hasattr(pl.callbacks, name):
        pytest.skip("needs a newer Lightning")
    callback = getattr(pl.callbacks, name)(**{"swa_lrs": 0.1} if "Stochastic" in name else {})
    module = pl.LightningModule()
    callback.setup(pl.Trainer(accelerator="cpu", logger=False), module, "fit")
    assert isinstance(upstream.averaged_model(callback), nn.Module)


def test_is_compiled():
    wrapped, in_place = torch.compile(nn.Identity(), backend="eager"), nn.Identity()
    in_place.compile(backend="eager")
    whole = from_compiled(torch.compile(pl.LightningModule(), backend="eager"))
    assert all(upstream.is_compiled(nn.Sequential(part)) for part in (wrapped, in_place, whole))
    assert not upstream.is_compiled(pl.LightningModule())


def test_logger_step(tmp_path):
    job = Job(6, accumulate=2)
    job.fit(tmp_path)
    assert upstream.logger_step(job.trainer) == 3


def test_save_checkpoint():
    save = getattr(transformers.Trainer, upstream.SAVE_CHECKPOINT)
    assert list(inspect.signature(save).parameters) == ["self", "model", "trial"]
    assert callable(getattr(transformers.Trainer, upstream.BETWEEN_STEPS))


def test_look_up_step_again_and_report_skip_to_accelerate(forget_accelerators):
    weight, calls = nn.Parameter(torch.ones(1)), []
    inner, scaler = optim.SGD([weight]), torch.amp.GradScaler("cpu")
    Accelerator(cpu=True)
    accelerated = AcceleratedOptimizer(inner, scaler=scaler)
    inner.step = lambda _: (calls.append("new step"), upstream.report_skip_to_accelerate())
    upstream.look_up_step_again(accelerated)
    scaler.scale(weight.sum()).backward()
    accelerated.step()
    assert calls == ["new step"] and accelerated.step_was_skipped
