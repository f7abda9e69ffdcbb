"""The tightened clip on real models, beside the user's own."""

from functools import partial

import pytest
import torch

from autoguard import GuardedOptimizer, read_metrics
from tests.helpers import ENTRIES, Job, actions, load, loss_on, make_model, same, saved

RATE = 0.01
SGD = partial(torch.optim.SGD, lr=RATE)


def steepen(loss, index):
    return loss + (loss - loss.detach()) * (300.0 if index in (40, 45) else 0.0)


def moved(before, after):
    return torch.cat([(after[k] - before[k]).flatten() for k in after if "weight" in k]).norm()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("precision", ["32-true", "fp16"])
def test_it_tightens_a_loose_clip_of_the_users_and_stays(entry, precision, tmp_path):
    job = Job(47, SGD, shape_loss=steepen, clip=20.0, precision=precision, first_scale=16.0)
    (decision,) = job.run(entry, tmp_path).guard.decisions
    assert (decision.step, decision.action) == (40, "tighten_clip")
    for step in (40, 45):
        update = moved(job.history[step]["model"], job.history[step + 1]["model"])
        assert update == pytest.approx(RATE * decision.clip_after, rel=1e-3)
    limits = {row.step: row.clip_norm for row in read_metrics(tmp_path)}
    assert (limits[39], limits[43]) == (None, decision.clip_after)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_tighter_clip_of_the_users_wins_and_nothing_is_logged(entry, tmp_path):
    plain, guarded = (
        Job(47, SGD, shape_loss=steepen, clip=0.05).run(entry, tmp_path, on) for on in (False, True)
    )
    assert guarded.guard.decisions == [] and same(guarded.end, plain.end)
    assert max(row.risk for row in read_metrics(tmp_path)) > 0.5


def train(model, optimizer, steps, max_norm=None):
    for index in steps:
        torch.manual_seed(index)
        optimizer.zero_grad()
        (loss := steepen(loss_on(model, index), index)).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step(loss=loss)


def guarded():
    model = make_model()
    return model, GuardedOptimizer(SGD(model.parameters()), model)


@pytest.mark.parametrize(("max_norm", "done"), [(0.05, []), (100.0, ["tighten_clip"])])
def test_the_same_holds_for_torchs_own_clip(max_norm, done):
    model, optimizer = guarded()
    train(model, optimizer, range(47), max_norm)
    assert [action for _, action in actions(optimizer)] == done


def test_a_resumed_run_is_clipped_as_an_unbroken_one():
    whole, broken, resumed = guarded(), guarded(), guarded()
    train(*whole, range(47))
    train(*broken, range(43))
    train(*load(resumed, saved(*broken)), range(43, 47))
    assert same(resumed[0].state_dict(), whole[0].state_dict())
    assert resumed[1].decisions == []


def test_lightnings_progress_bar_shows_the_risk_and_the_limit(tmp_path):
    job = Job(42, SGD, shape_loss=steepen).run("callback", tmp_path)
    bar = job.trainer.progress_bar_metrics
    assert bar["autoguard/risk"] == job.guard.risk
    assert bar["autoguard/clip_norm"] == job.guard.decisions[0].clip_after
