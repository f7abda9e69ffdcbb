"""An exception that bad numbers caused is a bad step. Every other one passes through."""

import copy
import math
import re
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from autoguard import AutoGuard, GuardedOptimizer, TrainingDiverged
from tests.helpers import Job, Module, actions, finite, first, make_trainer, same, state

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
every_entry = pytest.mark.parametrize("entry", ["closure", "compute_loss", "callback"])


def run(job, entry, folder, **settings):
    if entry == "callback":
        return job.run(entry, folder, **settings)
    job.inner = optim.AdamW(job.model.parameters(), lr=3e-3)
    job.guard = optimizer = GuardedOptimizer(job.inner, job.model, log_path=folder, **settings)

    def closure():
        optimizer.zero_grad()
        (loss := forward()).backward()
        return loss

    for index in range(job.steps):
        job.before(index)
        forward = partial(job.loss, index, job.model)
        if entry == "closure":
            optimizer.step(closure)
        else:
            loss = optimizer.compute_loss(forward)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step(loss=loss)
    return job


def validated(loss, index):
    return loss + 0 * torch.distributions.Normal(loss, 1.0, validate_args=True).rsample()


@every_entry
def test_a_bad_batch_is_skipped_and_bad_weights_are_rolled_back(entry, tmp_path):
    job = Job(36, nan_inputs={0, 9}, spoil_at={30: math.nan}, shape_loss=validated)
    run(job, entry, tmp_path)
    assert actions(job.guard) == [(0, "skip"), (9, "skip"), (30, "rollback")]
    assert "ValueError" in job.guard.decisions[1].message
    assert same(job.history[10], job.history[9]) and finite(state(job.model, job.inner))


@pytest.mark.parametrize("options", [{"precision": "fp16"}, {"accumulate": 3}], ids=str)
def test_lightning_goes_on_under_a_scaler_or_in_mid_window(options, tmp_path):
    job = Job(18, nan_inputs={10}, shape_loss=validated, **options).run("callback", tmp_path)
    assert actions(job.guard) == [(10 // job.accumulate, "skip")] and finite(job.end)


@every_entry
def test_trusted_weights_that_pass_the_batch_are_evidence(entry, tmp_path):
    def bounded(loss, index):
        assert loss < 5
        return loss

    class Damaged(Job):
        def before(self, index):
            if index == 30:
                self.model[3].weight.data.fill_(2.0)

    job = run(Damaged(40, shape_loss=bounded), entry, tmp_path)
    assert first(job.guard, "rollback").step < 34 and job.model[3].weight.max() < 1.5


@every_entry
def test_a_fault_that_stays_ends_in_a_diagnosis(entry, tmp_path):
    def degenerate(loss, index):
        return (
            loss
            + 0 * torch.distributions.Normal(loss, float(index < 10), validate_args=True).rsample()
        )

    job = Job(60, shape_loss=degenerate)
    with pytest.raises(TrainingDiverged) as caught:
        run(job, entry, tmp_path, config={"max_skip_share": 0.03})
    assert "scale of Normal" in str(caught.value) and type(caught.value.__cause__) is ValueError


@every_entry
@pytest.mark.parametrize("bug", ["key", "shape", "once", "memory", "by weights"])
def test_a_bug_passes_through_untouched(entry, bug, tmp_path):
    errors = [KeyError("labels"), RuntimeError("a lost file"), torch.cuda.OutOfMemoryError()]

    def buggy(loss, index):
        if index == 20 and bug == "shape":
            return loss + torch.ones(2) @ torch.ones(3)
        if index == 20 and bug == "once" and not raised:
            raised.append(errors[1])
            raise errors[1]
        if index == 20 and bug in ("key", "memory"):
            raise errors[0 if bug == "key" else 2]
        if bug == "by weights" and job.model[3].weight[0, 0] == 1.5:
            raise errors[0]
        return loss

    job, raised = Job(shape_loss=buggy, spoil_at={20: 1.5}), []
    with pytest.raises((KeyError, RuntimeError)) as caught:
        run(job, entry, tmp_path)
    assert bug == "shape" or caught.value in errors
    assert (
        not hasattr(caught.value, "__notes__") and "skip" not in dict(actions(job.guard)).values()
    )


def test_an_observer_explains_the_error_and_lets_it_rise(tmp_path):
    job = Job(nan_inputs={9}, shape_loss=validated)
    with pytest.raises(ValueError, match="Expected parameter") as caught:
        run(job, "closure", tmp_path, config={"mode": "observe"})
    assert "Likely cause" in caught.value.__notes__[0]


class LostDevice(TorchDispatchMode):
    """Any operation on the live values fails, as it does on a GPU after an assert."""

    def __init__(self, model):
        super().__init__()
        self.lost = {value.data_ptr() for value in model.state_dict().values()}
        self.lost |= {param.grad.data_ptr() for param in model.parameters()}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        read = [] if op.is_view else tree_leaves(args)
        if any(isinstance(a, torch.Tensor) and a.data_ptr() in self.lost for a in read):
            raise RuntimeError("CUDA error: device-side assert triggered")
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("seen_in", ["forward", "step"])
def test_after_a_device_side_assert_a_snapshots_weights_are_saved(seen_in, log):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters(), 0.01), model, log_path=log)
    states = []

    def forward():
        return model(torch.randn(32, 4)).square().mean()

    for _ in range(150):
        optimizer.zero_grad()
        (loss := forward()).backward()
        optimizer.step(loss=loss)
        states.append(copy.deepcopy(model.state_dict()))
    with pytest.raises(RuntimeError, match="device-side") as caught, LostDevice(model):
        optimizer.compute_loss(forward) if seen_in == "forward" else optimizer.step(loss=loss)
    (note,), (path,) = caught.value.__notes__, log.parent.glob("*.ckpt")
    assert "CUDA_LAUNCH_BLOCKING" in note and str(path) in note
    step = int(re.search(r"from step (\d+)", note)[1])
    saved = torch.load(path, weights_only=True)["model"]
    torch.testing.assert_close(saved, dict(states[step - 1]), rtol=0, atol=0)
    assert step > 0


def test_under_manual_optimization_the_error_rises_with_a_diagnosis_and_a_checkpoint(tmp_path):
    class Manual(Module):
        def training_step(self, index):
            self.optimizers().zero_grad()
            self.manual_backward(super().training_step(index))
            self.optimizers().step()

    module = Manual(Job(nan_inputs={9}, shape_loss=validated))
    module.automatic_optimization = False
    with pytest.raises(ValueError, match="Expected parameter") as caught:
        make_trainer(tmp_path, AutoGuard()).fit(module)
    (saved,) = tmp_path.glob("*.ckpt")
    assert str(saved) in caught.value.__notes__[0]
    assert finite(torch.load(saved, weights_only=True)["model"])
