"""The model is the user's: reading it changes nothing, and what they write to it stays."""

import gc
import math
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import callbacks
from torch import nn, optim
from torch.distributed.checkpoint import state_dict as distributed

from autoguard import AutoGuard, GuardedOptimizer, TrainingDiverged, upstream
from tests.helpers import (
    Job,
    Module,
    actions,
    clone,
    finite,
    first,
    in_step,
    load,
    loss_on,
    make_model,
    make_trainer,
    same,
    saved,
    spoil,
    state,
    train,
    vouching_for_the_start,
)
from tests.interleaving import Interleaving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Loop:
    def __init__(self, model=None, lr=0.01, **settings):
        self.model = model or make_model().eval()
        self.inner = optim.Adam([p for p in self.model.parameters() if p.requires_grad], lr)
        self.guard, self.steps = GuardedOptimizer(self.inner, self.model, **settings), 0
        self.after_step = lambda: None

    def train(self, steps, factor=1.0):
        for index in range(self.steps, self.steps + steps):
            forward = partial(lambda index: loss_on(self.model, index) * factor, index)
            self.guard.zero_grad()
            (loss := forward()).backward()
            self.steps += 1
            self.guard.step(loss=loss, recompute=forward)
            with torch.no_grad():
                self.after_step()
        return self

    def damage(self, value):
        in_step(self.inner, partial(spoil, self.model, value))
        return self.train(1)

    def weights(self):
        return clone(list(self.model.parameters()))

    def save(self):
        return saved(self.model, self.guard)

    def load(self, stored, steps):
        load((self.model, self.guard), stored)
        self.steps = steps
        return self


@pytest.mark.parametrize("seed", range(12))
def test_any_interleaving_changes_only_what_is_logged_and_loses_no_edit(seed):
    Interleaving(seed).run(160)


def test_only_the_block_that_asks_gets_older_weights_and_that_is_logged():
    with vouching_for_the_start():
        loop, start = Loop().train(5), Loop().weights()
        live = state(loop.model, loop.inner)
        assert same(loop.save()[0], live["model"]) and not upstream.pre_hooks(loop.model)
        assert loop.guard.decisions == []
        with loop.guard.trusted_state():
            assert same(loop.weights(), start)
    assert [d.reason for d in loop.guard.decisions] == ["older_weights_given"]
    assert same(state(loop.model, loop.inner), live)


def test_a_write_inside_that_block_stays():
    with vouching_for_the_start():
        loop = Loop().train(5)
        live = loop.weights()
        with loop.guard.trusted_state():
            loop.model[0].weight.data.fill_(0.5)
    assert loop.model[0].weight.eq(0.5).all() and same(loop.weights()[1], live[1])


def test_lightning_saves_and_validates_the_live_state(tmp_path):
    class Validated(Module):
        def val_dataloader(self):
            return range(1)

        def validation_step(self, _):
            seen.append(clone(self.state_dict()))

    job, seen, saver = Job(6), [], callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
    options = {"val_check_interval": 3, "enable_checkpointing": True, "num_sanity_val_steps": 0}
    with vouching_for_the_start():
        make_trainer(tmp_path, AutoGuard(), saver, **options).fit(Validated(job))
    stored = torch.load(tmp_path / "epoch=0-step=3.ckpt", weights_only=True)["state_dict"]
    for own in (stored, seen[0]):
        assert same({k.removeprefix("model."): v for k, v in own.items()}, job.history[3]["model"])


@pytest.mark.parametrize("ending", ["close", "edit and close", "drop"])
def test_only_an_ending_undoes_proven_damage_and_only_on_the_guards_own_weights(ending):
    loop = Loop().train(40).damage(50.0).train(1)
    if ending == "edit and close":
        loop.model[0].weight.data.add_(0.01)
    before = loop.weights()
    if ending == "drop":
        del loop.guard
        gc.collect()
    else:
        loop.guard.close()
    assert same(loop.weights(), before) is (ending != "close")
    assert (loss_on(loop.model, 0) < 2) == (ending == "close")


def test_bad_batches_at_the_end_are_no_damage():
    loop = Loop().train(40).train(2, factor=100)
    before = loop.weights()
    loop.guard.close()
    assert same(loop.weights(), before)


@pytest.mark.parametrize("size", [3.0, 50.0])
def test_a_checkpoint_from_an_incident_has_the_live_weights_and_can_go_back(size):
    loop = Loop().train(100).damage(size).train(8 if size < 10 else 1)
    stored = loop.save()
    assert same(stored[0], loop.model.state_dict())
    assert "rollback" not in dict(actions(loop.guard)).values()
    resumed = Loop(lr=0.01).load(stored, loop.steps)
    resumed.inner.param_groups[0]["lr"] = 1e-6  # too slow to heal
    resumed.train(150)
    assert first(resumed.guard, "rollback").evidence["to_step"] <= 100
    assert loss_on(resumed.model, 0) < 2


def test_a_model_that_is_saved_alone_is_repaired_first():
    loop = Loop().train(40).damage(math.nan)
    assert finite(loop.model.state_dict()) and first(loop.guard, "rollback")


def test_a_mask_of_minus_infinity_is_neither_an_edit_nor_a_fault():
    model = make_model().eval()
    model.register_buffer("mask", torch.full((4, 4), -math.inf).triu(1))
    loop = Loop(model).train(60).damage(math.nan).train(1)
    assert 0 < first(loop.guard, "rollback").evidence["to_step"] < 55


def test_a_swap_of_the_weights_and_its_return_is_no_edit():
    def swap():
        live = clone(model.state_dict())
        model.load_state_dict({name: value / 2 for name, value in live.items()})
        model.load_state_dict(live)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 96), nn.Linear(96, 96), nn.Linear(96, 1))
    loop = Loop(model, lr=1e-4).train(50)
    swap()
    assert first(loop.train(2).damage(math.nan).train(1).guard, "rollback").evidence["to_step"] < 50


def test_a_calm_checkpoint_carries_no_snapshot():
    assert Loop().train(40).save()[1]["autoguard"].keys() == {"version", "state"}


@pytest.mark.parametrize("when", ["before the save", "after the load"])
def test_a_carried_snapshot_does_not_undo_an_edit(when):
    def edit(loop):
        loop.model[0].weight.data.fill_(0.25)

    loop = Loop().train(100).damage(3.0).train(8)
    if when == "before the save":
        edit(loop)
    resumed = Loop(lr=0.0).load(loop.save(), loop.steps)
    resumed.inner.param_groups[0]["lr"] = 1e-6
    edit(resumed)
    resumed.train(80).damage(math.nan).train(1)
    assert resumed.model[0].weight.sub(0.25).abs().max() < 0.01


WRITES = {
    "data": lambda weight: weight.data.fill_(0.25),
    "new data": lambda weight: setattr(weight, "data", torch.full_like(weight, 0.25)),
    "no_grad": lambda weight: nn.init.constant_(weight, 0.25),
}
TROUBLES = {
    "the next update": lambda loop: loop.damage(math.nan).train(1),
    "a later update": lambda loop: loop.train(3).damage(1e4).train(4),
    "bad batches": lambda loop: loop.train(100, factor=math.nan),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("trouble", TROUBLES)
def test_no_rollback_or_stop_goes_back_across_an_edit(write, trouble):
    loop = Loop(lr=1e-3).train(40)
    WRITES[write](loop.model[0].weight)
    try:
        TROUBLES[trouble](loop)
    except TrainingDiverged as error:
        assert torch.load(error.checkpoint_path)["model"]["0.weight"].eq(0.25).all()
    assert {"rollback", "stop"} & {action for _, action in actions(loop.guard)}
    assert finite(loop.weights()) and loop.model[0].weight.sub(0.25).abs().max() < 0.02


@pytest.mark.parametrize("value", [math.nan, 1e4])
def test_an_edit_outlives_the_rollback_of_the_update_before_it(value):
    loop = Loop(lr=1e-3).train(40).damage(value)
    loop.model[0].weight.data.fill_(0.25)
    loop.train(6)
    assert loss_on(loop.model, 0) < 3 and loop.model[0].weight.sub(0.25).abs().max() < 0.02


@pytest.mark.parametrize("value", [math.nan, 1e4])
def test_a_write_that_is_not_finite_or_absurd_is_a_fault(value):
    loop = Loop().train(40)
    spoil(loop.model, value)
    assert loss_on(loop.train(6).model, 0) < 2


def test_a_stop_does_not_go_back_across_an_announced_change():
    loop = Loop().train(50)
    loop.guard.expect_change("new data")
    before = loop.weights()
    with pytest.raises(TrainingDiverged):
        loop.train(100, factor=math.nan)
    assert same(loop.weights(), before)


def test_a_write_to_a_few_rows_of_a_large_table_is_noticed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300), nn.Linear(300, 1))
    loop = Loop(model, lr=1e-4).train(20)
    with torch.no_grad():
        model[1].weight[120:130] = 1.5
    loop.damage(math.nan)
    assert first(loop.guard, "rollback") and model[1].weight[123].eq(1.5).all()


ROUTINES = {
    "clamp": lambda weight: weight.clamp_(-0.2, 0.2),
    "decay": lambda weight: weight.mul_(0.999),
    "projection": lambda weight: weight.data.div_(weight.norm(dim=1, keepdim=True)),
}


@pytest.mark.parametrize("routine", ROUTINES)
def test_writes_at_every_step_are_training_but_an_edit_among_them_is_not(routine):
    loop = Loop(lr=1e-3)
    loop.after_step = partial(ROUTINES[routine], loop.model[0].weight)
    loop.train(60).damage(math.nan).train(1)
    assert first(loop.guard, "rollback").evidence["to_step"] < 45
    loop.train(30).model[3].weight.data.fill_(1.0)
    assert loop.damage(math.nan).model[3].weight.eq(1.0).all()
    assert first(loop.guard, "rebaseline").reason == "weights_edited"


def test_a_buffer_that_is_set_by_hand_outlives_a_skip_and_a_rollback():
    model = make_model()
    model.register_buffer("temperature", torch.ones(()))
    loop = Loop(model).train(40)
    model.temperature.fill_(2.0)
    loop.train(1, factor=math.nan).train(1).damage(math.nan).train(1)
    assert [action for _, action in actions(loop.guard)] == ["skip", "rollback"]
    assert model.temperature == 2


@pytest.mark.parametrize(("every", "at"), [(1, 2), (1, 70), (30, 90)])
def test_frozen_weights_that_follow_the_trained_ones_roll_back(every, at):
    model, history = make_model().eval(), {}
    model[1].teacher = teacher = nn.Parameter(model[3].weight.detach().clone(), False)

    def follow():
        if loop.steps % every == 0:
            teacher.lerp_(model[3].weight, 0.5)
        history[loop.steps] = teacher.clone()

    loop, history[0] = Loop(model), teacher.clone()
    loop.after_step = follow
    loop.train(at).after_step = lambda: None
    loop.damage(math.nan)
    assert same(teacher.data, history[first(loop.guard, "rollback").evidence["to_step"]])


def test_a_frozen_backbone_that_is_loaded_once_stays():
    model = make_model().eval()
    model[0].requires_grad_(False)
    loop = Loop(model)
    loop.train(40).model[0].weight.fill_(0.25)
    loop.train(3).damage(math.nan).train(1)
    assert first(loop.guard, "rollback") and model[0].weight.eq(0.25).all()


def test_a_snapshot_that_fails_is_tried_again_and_the_cause_is_named():
    class Slow:
        def state_dict(self):
            assert loop.steps > 1, "not ready"
            return {}

        def load_state_dict(self, _):
            pass

    loop = Loop()
    loop.guard.register_state("slow", Slow())
    loop.train(4).damage(math.nan).train(1)
    notice, rollback = loop.guard.decisions
    assert "slow raised AssertionError: not ready" in notice.message
    assert rollback.action == "rollback" and finite(loop.weights())


@pytest.mark.parametrize("log", [None, "a file/decisions.jsonl"])
def test_a_stop_leaves_good_weights_with_no_log_or_no_usable_folder(log, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "a file").touch()
    loop = Loop(log_path=log and tmp_path / log).train(20)
    with pytest.raises(TrainingDiverged) as caught:
        loop.train(100, factor=math.nan)
    error = caught.value
    assert error.checkpoint_path in str(error) and error.batch_path is None
    assert same(torch.load(error.checkpoint_path)["model"], loop.model.state_dict())


def test_a_stop_with_nothing_finite_left_writes_nothing_and_says_so():
    with pytest.raises(TrainingDiverged, match="No checkpoint") as caught:
        Loop(config={"snapshot_memory_gb": 0}).train(5).damage(math.nan).train(1)
    assert caught.value.checkpoint_path is None


def test_without_snapshots_a_suspect_state_lets_no_nan_gradient_through():
    loop = Loop(config={"snapshot_memory_gb": 0}).train(1, factor=1e6).train(4)
    assert finite(loop.train(1, factor=math.nan).weights())


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("guarded", ["both", "saver", "loader"])
def test_a_cut_survives_a_distributed_checkpoint_which_opens_either_way(flat, guarded, tmp_path):
    def make(guard):
        model = make_model().eval()
        inner = optim.SGD(model.parameters(), lr=0.01, momentum=0.1)
        return model, GuardedOptimizer(inner, model) if guard else inner

    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flat)
    get = partial(distributed.get_optimizer_state_dict, options=options)
    old, new = make(guarded != "loader"), make(guarded != "saver")
    train(*old, range(30))
    if guarded != "loader":
        old[1].param_groups[0]["lr"] = 100.0
        train(*old, range(30, 50))
    dcp.save({"optimizer": get(*old)}, checkpoint_id=tmp_path)
    dcp.load(loaded := {"optimizer": get(*new)}, checkpoint_id=tmp_path)
    distributed.set_optimizer_state_dict(*new, loaded["optimizer"], options=options)
    in_use = first(old[1], "lower_lr").lr_after if guarded != "loader" else 0.01
    assert new[1].param_groups[0]["lr"] == pytest.approx(in_use, rel=1e-6)
    assert not any(b"autoguard" in file.read_bytes() for file in tmp_path.iterdir())
    if guarded == "both":
        new[0].load_state_dict(old[0].state_dict())
        new[1].param_groups[0]["lr"] = 100.0  # as a scheduler would
        for each in (old, new):
            train(*each, range(50, 53))
        torch.testing.assert_close(state(*new), state(*old))


def run_too_high(loop):
    """The learning rate leaps at step 200, and the run ends before a second rollback."""
    loop.train(200).inner.param_groups[0]["lr"] = 30.0
    return first(loop.train(12).guard, "rollback").evidence["to_step"]


OCCASIONAL = {
    "counter": lambda model: model.seen.add_(1),
    "queue": lambda model: model.queue[torch.randint(99, ())].normal_(),
    "new buffer": lambda model: setattr(model, "seen", model.seen + 1),
    "clamp": lambda model: model[0].weight.clamp_(-0.45, 0.45),
}


@pytest.mark.parametrize("every", [25, 40])
@pytest.mark.parametrize("write", OCCASIONAL)
def test_an_occasional_write_costs_no_snapshot_and_a_buffer_keeps_its_value(write, every):
    def occasionally():
        if loop.steps % every == 0 and loop.steps <= 200:
            OCCASIONAL[write](model)
            kept[:] = clone([model.seen, model.queue])

    model, kept = make_model().eval(), []
    model.register_buffer("seen", torch.zeros(()))
    model.register_buffer("queue", torch.zeros(99, 200))
    loop = Loop(model, lr=3e-3)
    loop.after_step = occasionally
    assert run_too_high(loop) == run_too_high(Loop(lr=3e-3))
    assert same([model.seen, model.queue], kept)


@pytest.mark.parametrize("every", [1, 10])
def test_a_buffer_that_changes_with_the_training_rolls_back(every):
    def follow():
        if loop.steps % every == 0:
            model.average.lerp_(model[3].weight, 0.5)

    model = make_model().eval()
    model.register_buffer("average", model[3].weight.detach().clone())
    loop = Loop(model, lr=3e-3)
    loop.after_step = follow
    loop.train(100)
    in_step(loop.inner, lambda: model.average.fill_(50.0))
    assert loop.train(1).damage(math.nan).model.average.abs().max() < 5


def test_a_write_whose_effect_shows_only_over_a_few_batches_stays():
    loop = Loop(lr=1e-5).train(100)
    loop.model[3].weight.data.add_(0.01)
    loop.train(1).train(100, factor=2.5)
    assert [d.reason for d in loop.guard.decisions][:1] == ["weights_edited"]


@pytest.mark.parametrize("limit", [{"max_rollbacks": 0}, {"max_rollback_steps": 2}])
def test_the_end_of_a_run_keeps_to_the_limits(limit):
    loop = Loop(config=limit).train(43).damage(50.0).train(1)
    before = loop.weights()
    loop.guard.close()
    assert same(loop.weights(), before) and loop.guard.decisions[-1].action == "warn"


@pytest.mark.parametrize("cause", ["the rate", "the update"])
def test_a_checkpoint_from_straight_after_the_damage_can_go_back(cause):
    loop = Loop().train(100)
    if cause == "the rate":
        loop.inner.param_groups[0]["lr"] = 2.0
        loop.train(1)
    else:
        loop.damage(3.0)
    resumed = Loop().load(loop.save(), loop.steps)
    resumed.inner.param_groups[0]["lr"] = 1e-6  # too slow to heal
    assert first(resumed.train(100).guard, "rollback").evidence["to_step"] <= 100


def test_what_an_observer_saved_protects_after_a_resume():
    observer = Loop(config={"mode": "observe"}).train(30)
    weights = observer.save()[0]
    stored = weights, observer.train(1, factor=math.nan).train(4).save()[1]
    stored[1]["state"].clear()
    assert finite(Loop().load(stored, 30).train(1, factor=math.nan).weights())


def test_a_write_through_data_to_the_far_end_of_a_large_matrix_stays():
    torch.manual_seed(0)
    loop = Loop(nn.Sequential(nn.Linear(4, 600), nn.Linear(600, 1)), 1e-3)
    loop.train(100).model[1].weight.data[:, 300:] *= -4
    written = loop.model[1].weight.detach().clone()
    loop.train(4).damage(math.nan)
    assert first(loop.guard, "rollback").evidence["to_step"] >= 100
    torch.testing.assert_close(loop.model[1].weight, written, atol=0.005, rtol=0)


def test_a_save_after_lightnings_fit_holds_the_learning_rate_in_use(tmp_path):
    job = Job(steps=60, optimizer=partial(optim.SGD, lr=100.0))
    trainer = make_trainer(tmp_path, guard := AutoGuard())
    trainer.fit(Module(job))
    trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    in_use = [d.lr_after for d in guard.decisions if d.action in ("lower_lr", "relax")][-1]
    (group,) = torch.load(path, weights_only=True)["optimizer_states"][0]["param_groups"]
    assert group["lr"] == pytest.approx(in_use, rel=1e-5) and in_use < 100
    assert job.inner.param_groups[0]["lr"] == 100
