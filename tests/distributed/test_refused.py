"""Set-ups of several ranks that are refused at the first step, on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from autoguard import GuardedOptimizer
from tests.distributed.jobs import Job
from tests.distributed.launch import on_ranks


@on_ranks(2)
def test_pipeline_stages():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, layer = dist.get_rank(), nn.Linear(4, 4)  # the same shapes, so only the stage tells
    optimizer = GuardedOptimizer(torch.optim.SGD(layer.parameters()), layer)
    example = {"input_args": torch.ones(2, 4)} if torch.__version__ < "2.6" else {}
    stage = PipelineStage(layer, rank, 2, torch.device("cpu"), **example)
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    schedule.step(target=torch.ones(4, 4)) if rank else schedule.step(torch.ones(4, 4))
    with pytest.raises(RuntimeError, match="cannot protect pipeline stages"):
        optimizer.step()


@on_ranks(2)
def test_ranks_with_different_parameters():
    layer = nn.Linear(4, 1 + dist.get_rank())
    optimizer = GuardedOptimizer(torch.optim.SGD(layer.parameters()), layer)
    layer(torch.ones(4)).sum().backward()
    with pytest.raises(RuntimeError, match="different parameters"):
        optimizer.step()


@pytest.mark.parametrize("given", ["the DDP wrapper", "the inner model", "no model"])
@on_ranks(2)
def test_ddp_join(given):
    job = Job("ddp", guarded=False)
    model = {"the DDP wrapper": job.model, "the inner model": job.model.module}.get(given)
    job.optimizer = GuardedOptimizer(job.inner, model)
    with pytest.raises(RuntimeError, match=r"cannot protect DDP's join"), job.model.join():
        job.train(2)
