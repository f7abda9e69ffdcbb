import pytest
import torch
import torch.distributed as dist

from autoguard import GuardConfig, GuardedOptimizer, TrainingDiverged
from tests.deepspeed.jobs import Job, Net, assert_same, batch, load_deepspeed, needs_deepspeed
from tests.distributed.launch import gather, on_ranks
from tests.helpers import in_step

pytestmark = needs_deepspeed
KINDS = [(stage, precision) for stage in (1, 2, 3) for precision in ("fp32", "bf16", "fp16")]
KINDS.append((1, "bf16 with fp32 sums"))


def every_kind(test):
    """One of them is quick enough for every run of the tests."""
    marks = {(3, "bf16"): ()}
    kinds = [pytest.param(*kind, marks=marks.get(kind, pytest.mark.slow)) for kind in KINDS]
    return pytest.mark.parametrize(("stage", "precision"), kinds)(test)


@every_kind
@on_ranks(2)
def test_a_run_from_health_through_each_remedy_to_a_resume(stage, precision, tmp_path):
    more = {"gradient_accumulation_steps": 2, "gradient_clipping": 1.0}
    job, twin = (Job(stage, precision, guarded, **more) for guarded in (True, False))
    for each in (job, twin):
        each.train(70).train(35, noise=0.8)  # the data changes, which sets off comparisons
    assert job.compared and set(job.actions) == {"rebaseline"}
    assert_same(job.state, twin.state)
    norm = job.guard._engine.metrics()["autoguard/grad_norm"]
    assert norm == pytest.approx(float(twin.engine.get_global_grad_norm()), rel=0.02)

    before = job.state
    assert job.train(1, nan=True).actions[-1] == "skip"
    assert job.guard.decisions[-1].rank == 1
    assert_same(job.state, before)

    job = Job(stage, precision).train(32)
    old = job.state
    assert job.train(12).at_rate(torch.inf).actions == ["skip"]
    in_step(job.engine.basic_optimizer, lambda: job.spoil(torch.nan))
    job.train(1).guard.ensure_finite()
    assert job.actions[1] == "rollback" and job.guard.decisions[1].evidence["to_step"] <= 44
    if precision != "fp16":  # whose overflows are no updates, so that its snapshot comes later
        assert_same(job.state, old)

    job = Job(stage, precision, rate=0.5).train(200)
    assert "lower_lr" in job.actions and job.state[1] < 0.1
    assert job.engine.optimizer.param_groups[0]["lr"] == 0.5
    assert len({*map(str, gather([(d.step, d.action) for d in job.guard.decisions]))}) == 1
    job.engine.save_checkpoint(tmp_path)
    resumed = Job(stage, precision, rate=0.5)
    resumed.engine.load_checkpoint(tmp_path)
    resumed.batches = job.batches
    assert_same(resumed.train(5).state, job.train(5).state)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_a_spike_is_clipped_and_finite_damage_is_shown_and_undone(stage):
    job = Job(stage).train(100).train(1, factor=1e4)
    assert job.actions == ["tighten_clip"]
    assert max(entry["exp_avg"].abs().max() for entry in job.state[0]) < 1
    for share in job.guard._zero.originals:
        job.engine.basic_optimizer.register_step_post_hook(
            lambda *_, share=share: share.data.mul_(4 if job.batches == 110 else 1)
        )
    job.train(70)
    assert job.compared and "rollback" in job.actions and job.state[1] < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_a_stop_leaves_a_checkpoint_that_deepspeed_loads(stage):
    job = Job(stage, guard=GuardConfig(mode="stop")).train(32)
    old = job.state
    with pytest.raises(TrainingDiverged) as stopped:
        job.train(12).train(1, nan=True)
    resumed = Job(stage, guarded=False)
    resumed.engine.load_checkpoint(stopped.value.checkpoint_path)
    assert_same(resumed.state, old)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
@on_ranks(2)
def test_the_very_first_step_can_be_skipped(stage):
    job, twin = Job(stage).train(1, nan=True), Job(stage, guarded=False)
    twin.batches = 1
    assert_same(job.train(3).state, twin.train(3).state)


@pytest.mark.slow
@on_ranks(2)
def test_what_has_not_been_tested_is_refused_by_name():
    deepspeed = load_deepspeed()
    with pytest.raises(RuntimeError, match="DeepSpeed with training without ZeRO"):
        Job(0)
    with pytest.raises(RuntimeError, match="DeepSpeed with offload"):
        offload = {"stage": 2, "offload_optimizer": {"device": "cpu"}}
        Job(2, zero_optimization=offload, zero_force_ds_cpu_optimizer=False)
    deepspeed.__version__ = "0.21.0"
    with pytest.raises(RuntimeError, match=r"DeepSpeed 0\.21\.0"):
        Job(1)


@pytest.mark.slow
@on_ranks(2)
def test_a_wrapper_from_before_the_engine_says_where_it_belongs():
    model, config = Net(), {"zero_optimization": {"stage": 1}, "train_batch_size": 2}
    optimizer = GuardedOptimizer(torch.optim.AdamW(model.parameters()), model)
    config["zero_allow_untested_optimizer"] = True
    with pytest.raises(RuntimeError, match=r"after deepspeed\.initialize"):
        engine = load_deepspeed().initialize(model=model, optimizer=optimizer, config=config)[0]
        engine.backward(engine(*batch(dist.get_rank())))
        engine.step()
