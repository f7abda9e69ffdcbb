"""Guard state that a released version stored must open whole in every later one.

The two `in-hold` files were written by release 0.1.0 at step 73 of one run: its rate had jumped
to 100 and been cut to 0.05, a weight had been damaged, and a rollback was being tested.
"""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

from autoguard import AutoGuard, GuardedOptimizer
from autoguard.engine.checkpoint import VERSION
from tests.helpers import Job, finite, first, make_model, records, train

FIXTURES = Path(__file__).parent / "fixtures"


def resume(name):
    model = make_model()
    optimizer = GuardedOptimizer(torch.optim.Adam(model.parameters(), 5e3), model)
    stored = json.loads((FIXTURES / name).read_text())
    optimizer.load_state_dict({**optimizer.state_dict(), "autoguard": stored})
    return model, optimizer, json.loads(stored["state"])


def state_of(entry):
    assert entry["version"] == VERSION
    return json.loads(entry["state"])


@pytest.mark.parametrize("name", [f"guard-state-v{version}.json" for version in (1, 2, 3, 4)])
def test_a_run_keeps_its_cut_and_its_place(name):
    model, optimizer, stored = resume(name)
    now = state_of(optimizer.state_dict()["autoguard"])
    assert now["tally"].items() >= stored["tally"].items() and now["thinner"] == stored["thinner"]
    train(model, optimizer, range(3), nan_at=[2])
    skip = first(optimizer, "skip")
    assert (skip.step, skip.segment) == (62, 1) and skip.lr_after < 0.1
    assert "cut_in_force" in [decision.reason for decision in optimizer.decisions]


def test_version_3_keeps_all_that_it_knew():
    _, optimizer, stored = resume("guard-state-v3.json")
    now = state_of(optimizer.state_dict()["autoguard"])["policy"]
    del stored["policy"]["ceiling"]["jumped"]  # nothing asks for that any more
    assert contains(now, stored["policy"])


def contains(new, old):
    if isinstance(old, dict):
        return all(key in new and contains(new[key], old[key]) for key in old)
    return new == old


def test_version_2_keeps_its_budgets():
    _, optimizer, stored = resume("guard-state-v2.json")
    now = state_of(optimizer.state_dict()["autoguard"])
    assert now["policy"]["budgets"].items() >= stored["policy"]["budgets"].items()


def test_a_wrappers_checkpoint_from_the_middle_of_an_incident():
    saved = torch.load(FIXTURES / "wrapper-v1-in-hold.pt", weights_only=True)
    model = make_model()
    optimizer = GuardedOptimizer(torch.optim.SGD(model.parameters()), model)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    budgets = state_of(optimizer.state_dict()["autoguard"])["policy"]["budgets"]
    assert budgets["skips"] == [10, 31, 70, 71]
    assert (budgets["rollbacks"], budgets["cuts"]) == pytest.approx((2.625, 1.925))
    train(model, optimizer, range(73, 83), nan_at=[82])
    skip = first(optimizer, "skip")
    assert optimizer.param_groups[0]["lr"] == 100 and finite(model.state_dict())
    assert (skip.step, skip.run_id) == (82, "c165547af3fb") and 0 < skip.lr_after <= 0.05


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_lightning_checkpoint_from_the_middle_of_an_incident(tmp_path, log):
    schedule = partial(LambdaLR, lr_lambda=lambda _: 1e4)
    job, guard = Job(90, partial(torch.optim.SGD, lr=0.01), schedule), AutoGuard()
    job.fit(tmp_path, guard, ckpt_path=FIXTURES / "lightning-v1-in-hold.ckpt", max_steps=83)
    (summary,) = records(log, "summary")
    assert (summary["steps"], summary["skipped"], summary["run_id"]) == (83, 4, "ecb653148932")
    (said,) = [decision for decision in guard.decisions if decision.reason == "cut_in_force"]
    assert 0 < said.lr_after <= 0.05
    assert finite(job.model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_trainers_cut_can_be_lifted_before_it_is_loaded(tmp_path):
    job, guard = (
        Job(90, partial(torch.optim.SGD, lr=0.01), partial(LambdaLR, lr_lambda=abs)),
        AutoGuard(),
    )
    guard.lift_cut()
    job.fit(tmp_path, guard, ckpt_path=FIXTURES / "lightning-v1-in-hold.ckpt", max_steps=74)
    assert first(guard, "relax").lr_after == 100
