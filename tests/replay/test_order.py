import pytest


@pytest.mark.parametrize(
    "order",
    [range(19, -1, -1), sorted(range(20), key=str), [*range(10), 11, 10, *range(12, 20)]],
    ids=["newest first", "sorted as text", "one late row"],
)
def test_rows_out_of_order_are_not_taken_for_restarts(read, order):
    history = read([{"step": step, "loss": step} for step in order])
    assert history.points == [(step, step, None, None) for step in range(20)]
    assert "sorted" in history.notes[0]


def test_a_resume_that_logs_other_steps_is_not_sorted_in(read):
    history = read([{"step": step, "loss": 1} for step in (10, 20, 30, 40, 50, 35, 45, 55)])
    assert [point.step for point in history.points] == [10, 20, 30, 35, 45, 55]
