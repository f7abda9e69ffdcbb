"""Guard state that a released version stored must open whole in every later one."""

import json
from pathlib import Path

import torch

from autoguard import GuardedOptimizer
from tests.helpers import first, make_model, train

STORED = json.loads((Path(__file__).parent / "fixtures/guard-state-v1.json").read_text())


def resume(**options):
    model = make_model()
    optimizer = GuardedOptimizer(torch.optim.Adam(model.parameters(), 5e3), model, **options)
    optimizer.load_state_dict({**optimizer.state_dict(), "autoguard": STORED})
    return model, optimizer


def test_version_1_loses_nothing():
    assert json.loads(resume()[1].state_dict()["autoguard"]["state"]) == json.loads(STORED["state"])


def test_version_1_keeps_its_cut_and_its_place_in_the_run():
    model, optimizer = resume()
    train(model, optimizer, range(3), nan_at=[2])
    skip = first(optimizer, "skip")
    assert (skip.step, skip.segment) == (62, 1)
    assert skip.lr_after < 0.1
