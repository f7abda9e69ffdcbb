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
    with pytest.raises(InputError, match=r"'0\.5' is not a whole number.*--step none"):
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
