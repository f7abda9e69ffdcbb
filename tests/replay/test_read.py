import math

import pytest

from autoguard.record.format import InputError


def steps(history):
    return [point.step for point in history.points]


@pytest.mark.parametrize("cell", ["1e+03", "1000.0", "1000/5000", '"1,000"'])
def test_spellings_of_a_step(read, cell):
    assert steps(read(f"step,loss\n{cell},2.5\n")) == [1000]


def test_with_no_step_column_sparse_rows_are_counted_together(read):
    history = read("loss,grad_norm\n3,\n,30\n2,\n,20\n")
    assert history.points == [(0, 3, 30, None), (1, 2, 20, None)]
    assert "numbered from 0" in history.notes[0]


@pytest.mark.parametrize("epochs", [(1, 1, 2), (0.1, 0.2, 0.3)])
def test_an_epoch_is_a_step_only_with_one_row_each(read, epochs):
    assert steps(read([{"epoch": epoch, "loss": 1} for epoch in epochs])) == [0, 1, 2]


def test_a_row_of_totals_is_left_out(read):
    history = read("step,loss\n1,3\n2,2\nTotal,5\n")
    assert steps(history) == [1, 2]
    assert "line 4" in history.notes[0]


def test_a_named_step_column_must_be_whole(read):
    with pytest.raises(InputError, match=r"line 2, column 't': not a whole number.*--step none"):
        read("t,loss\n0.5,3\n1.5,2\n", step="t")


@pytest.mark.parametrize(
    ("within", "expected"), [((0, 1), [0, 1, 2, 3, 4, 5]), ((10, 20), [10, 20, 30, 40, 50, 60])]
)
def test_a_step_within_the_epoch_is_counted_on(read, within, expected):
    history = read([{"epoch": e, "iter": i, "loss": 1} for e in range(3) for i in within])
    assert steps(history) == expected
    assert "across epochs" in history.notes[0]


def test_a_resume_from_an_earlier_epoch(read):
    rows = [(e, i, 9) for e in range(3) for i in (1, 2)] + [(1, 1, 5), (1, 2, 4)]
    history = read([{"epoch": e, "iter": i, "loss": loss} for e, i, loss in rows])
    assert [point[:2] for point in history.points] == [(1, 9), (2, 9), (3, 5), (4, 4)]


def test_evaluation_rows_with_a_counter_of_their_own(read):
    history = read("loss,step,val_loss\n3,9,\n2,19,\n,0,5\n,1,5\n1,29,\n")
    assert [point.step for point in history.points] == [9, 19, 29]
    assert history.notes == []


def test_evaluation_rows_that_share_the_loss_column(read):
    history = read("step,mode,loss\n1,train,3\n1,val,9\n2,train,2\n")
    assert [point.loss for point in history.points] == [3, 2]
    assert history.notes == ["Left out 1 row marked as evaluation."]


def test_nan_is_an_observation(read):
    points = read("step,loss,lr\n1,3,0.1\n2,NaN,0.1\n").points
    assert math.isnan(points[1].loss)


def test_nan_that_pads_an_evaluation_row_is_not(read):
    history = read("step,loss,lr,val_loss\n1,3,0.1,NaN\n1,NaN,NaN,5\n2,2,0.1,NaN\n")
    assert history.points == [(1, 3, None, 0.1), (2, 2, None, 0.1)]
    assert "1 NaN" in history.notes[0]


def test_a_rarely_logged_rate_does_not_hide_a_nan_loss(read):
    points = read("step,loss,lr\n1,3,0.1\n2,2,NaN\n3,NaN,NaN\n").points
    assert math.isnan(points[2].loss)
    assert points[2].lr is None


@pytest.mark.parametrize(
    ("losses", "norms", "hidden"),
    [
        ([2, 2, 0, 0], [1, 2, math.nan, math.nan], [2, 3]),
        ([0, 0, 0], [math.nan] * 3, [0, 1, 2]),
        ([2, 0, 2], [1, math.inf, 2], [1]),
        ([2, 2, 0, 0], [None] * 4, [2, 3]),
        ([2, 2, 0, 0], [1, 2, 1.414, 1.414], [2, 3]),
        ([0.002, 0.001, 0, 0], [None] * 4, []),
        ([1, 0, 1, 1, 0, 0], [None] * 6, []),
        ([0, 0, 0, 0], [1, math.inf, 2, 3], []),
    ],
)
def test_a_zero_that_stands_for_nan(read, losses, norms, hidden):
    rows = enumerate(zip(losses, norms, strict=True))
    history = read([{"step": step, "loss": loss, "grad_norm": norm} for step, (loss, norm) in rows])
    assert [point.step for point in history.points if math.isnan(point.loss)] == hidden
    assert any("NaN loss as 0" in note for note in history.notes) == bool(hidden)
