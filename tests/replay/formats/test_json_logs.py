import json
import math

import pytest

from autoguard.record.format import InputError

STATE = {
    "global_step": 900,
    "log_history": [
        {"step": 5, "epoch": 3.0, "loss": 2.0, "grad_norm": math.inf, "learning_rate": 0.1},
        {"step": 5, "epoch": 3.0, "eval_loss": 9.0},
        {"step": 10, "epoch": 1.5, "loss": 1.5, "grad_norm": 3.0, "learning_rate": 0.2},
        {"step": 10, "epoch": 1.5, "train_loss": 7.0, "train_runtime": 12.0},
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("document", [STATE, STATE["log_history"]])
def test_trainer_state_without_its_evaluation_and_summary(read, document, indent):
    history = read(json.dumps(document, indent=indent))
    assert history.points == [(5, 2.0, math.inf, 0.1), (10, 1.5, 3.0, 0.2)]
    assert history.notes == []


def test_a_cut_document_is_refused(read):
    with pytest.raises(InputError, match="not valid JSON"):
        read(json.dumps(STATE, indent=2)[:-40])


def test_nested_keys(read):
    history = read(
        [{"step": s, "train": {"loss": 1.0, "lr": [0.1]}, "val": {"loss": 5}} for s in (1, 2)]
    )
    assert history.columns == {"step": "step", "loss": "train/loss", "lr": "train/lr"}
    assert history.points == [(1, 1.0, None, 0.1), (2, 1.0, None, 0.1)]


def test_broken_lines_are_left_out_and_counted(read):
    history = read('My run\n{"step": 1, "loss": 2}\n\n{"step": 2, "lo\n{"step": 3, "loss": 1}\n')
    assert [point.step for point in history.points] == [1, 3]
    assert history.notes == ["Left out 2 lines with no valid JSON object, first at line 1."]


def test_null_is_not_logged(read):
    history = read([{"step": 1, "loss": None, "grad_norm": 2}, {"step": 2, "loss": 1}])
    assert history.points == [(1, None, 2.0, None), (2, 1.0, None, None)]
