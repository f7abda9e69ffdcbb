"""The transformers callback on two ranks."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import DistributedType, PartialState

from autoguard import GuardConfig, TrainingDiverged, read_log
from autoguard.measure.shards import is_sharded, local
from tests.accelerators import reset_accelerate
from tests.distributed.jobs import agreed
from tests.distributed.launch import gather, on_ranks
from tests.helpers import assert_same
from tests.integrations.test_transformers import (
    At,
    AutoGuardCallback,
    Faulty,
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
    assert [d.rank for d in read_log(tmp_path)] == [1]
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


class Sharding(Faulty):
    """accelerate shards only where it finds GPUs, though FSDP itself runs on a CPU."""

    def create_accelerator_and_postprocess(self):
        PartialState().distributed_type = DistributedType.MULTI_GPU
        PartialState().device = torch.device("cpu")  # FSDP1 takes "cpu:0" for another device
        super().create_accelerator_and_postprocess()


def build_sharded(layout, folder, *callbacks, **settings):
    reset_accelerate()
    options = {
        "version": int(layout[-1]),
        "transformer_layer_cls_to_wrap": ["BertLayer"],
        "state_dict_type": "SHARDED_STATE_DICT",
        "sync_module_states": False,
        "cpu_ram_efficient_loading": False,
    }
    fsdp = {"fsdp": "full_shard auto_wrap", "fsdp_config": options}
    return build(folder, *callbacks, kind=Sharding, **DDP, **fsdp, **settings)


def own_weights(trainer):
    params = trainer.optimizer.param_groups[0]["params"]
    assert is_sharded(params)
    return [local(param).clone() for param in params]


def spoil_first_shard(trainer):
    def spoil(_):
        shards = map(local, trainer.optimizer.param_groups[0]["params"])
        next(filter(torch.numel, shards)).fill_(math.nan)

    return At(3 if dist.get_rank() else -1, spoil)


@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
@on_ranks(2)
def test_under_fsdp_idle_is_identical_and_a_spoilt_shard_is_rolled_back(layout, tmp_path):
    plain = build_sharded(layout, tmp_path / "plain", max_steps=4)
    plain.train()
    guarded = build_sharded(layout, tmp_path, guard := AutoGuardCallback(), max_steps=4)
    guarded.train()
    assert guard.decisions == []
    assert_same(own_weights(guarded), own_weights(plain))
    norms = history(plain, "grad_norm")
    assert history(guarded, "autoguard/grad_norm") == pytest.approx(norms, rel=1e-4)

    guarded = build_sharded(layout, tmp_path, guard := AutoGuardCallback(), max_steps=8)
    guarded.add_callback(spoil_first_shard(guarded))
    guarded.train()
    assert (3, "rollback") in [found[:2] for found in agreed(guard.decisions)]
    assert all(weight.isfinite().all() for weight in own_weights(guarded))


@resumes
@pytest.mark.parametrize("layout", ["fsdp1", "fsdp2"])
@on_ranks(2)
def test_a_stop_under_fsdp_can_be_resumed(layout, tmp_path):
    trainer = build_sharded(layout, tmp_path, AutoGuardCallback(GuardConfig(mode="stop")))
    trainer.add_callback(spoil_first_shard(trainer))
    with pytest.raises(TrainingDiverged) as caught:
        trainer.train()
    resumed = build_sharded(layout, tmp_path, guard := AutoGuardCallback(), max_steps=5)
    resumed.train(resume_from_checkpoint=caught.value.checkpoint_path)
    assert guard.decisions == [] and resumed.state.global_step == 5
    assert all(weight.isfinite().all() for weight in own_weights(resumed))
