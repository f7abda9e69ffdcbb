"""The transformers callback on two ranks."""

import math
from pathlib import Path

import pytest
import torch.distributed as dist

from autoguard import GuardConfig, TrainingDiverged, read_log
from tests.distributed.jobs import agreed, assert_same
from tests.distributed.launch import gather, on_ranks
from tests.integrations.test_transformers import (
    At,
    AutoGuardCallback,
    build,
    history,
    resumes,
    spoil,
)

DDP = {"ddp_backend": "gloo", "gradient_accumulation_steps": 2}


@on_ranks(2)
def test_a_nan_loss_on_one_rank_is_skipped_by_all(tmp_path):
    guard = AutoGuardCallback()
    trainer = build(tmp_path, guard, factors={5: math.nan if dist.get_rank() else 1}, **DDP)
    trainer.train()
    assert agreed(guard.decisions) == [(5, "skip", 1)]
    assert [d.rank for d in read_log(tmp_path / "decisions.jsonl")] == [1]
    assert_same(*gather(trainer.model.state_dict()))
    norms = history(trainer, "grad_norm")[:5]
    assert history(trainer, "autoguard/grad_norm")[:5] == pytest.approx(norms, rel=1e-4)


@resumes
@on_ranks(2)
def test_a_stop_raises_on_every_rank_and_can_be_resumed(tmp_path):
    fault = At(3 if dist.get_rank() else -1, spoil)
    with pytest.raises(TrainingDiverged) as caught:
        build(tmp_path, AutoGuardCallback(GuardConfig(mode="stop")), fault, **DDP).train()
    checkpoint = caught.value.checkpoint_path
    assert (Path(checkpoint) / "rng_state_1.pth").exists()
    resumed = build(tmp_path, AutoGuardCallback(), max_steps=5, **DDP)
    resumed.train(resume_from_checkpoint=checkpoint)
    assert all(param.isfinite().all() for param in resumed.model.parameters())
