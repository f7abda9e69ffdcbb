import pytest

HEADER = "step,loss,grad_norm,lr\n"
CLEAN = [(1, 3, 30, 0.1), (2, 2, 20, 0.2)]


def test_values_of_a_step_on_several_rows(read):
    history = read(HEADER + "1,,,0.1\n1,3,,\n2,,,0.2\n2,2,,\n1,,30,\n2,,20,\n")
    assert history.points == CLEAN
    assert history.notes == []


def test_doubled_rows_even_when_two_writers_take_turns(read):
    one, two, nan = "1,3,30,0.1\n", "2,2,20,0.2\n", "3,nan,nan,0.3\n"
    history = read(HEADER + one + two + one + two + nan + nan)
    assert history.points[:-1] == CLEAN
    assert history.notes == []


def test_a_resume_replaces_the_abandoned_steps_in_every_column(read):
    history = read(HEADER + "1,3,30,0.1\n2,9,90,0.9\n3,9,90,0.9\n2,,,0.2\n2,2,20,\n")
    assert history.points == CLEAN
    assert "from 3 to 2. Took that for a resume" in history.notes[0]


def test_a_resume_of_one_step(read):
    history = read(HEADER + "1,3,30,0.1\n2,9,90,0.2\n2,2,20,0.2\n")
    assert history.points == CLEAN
    assert "took the last" in history.notes[0]


def test_micro_batches_are_averaged(read):
    history = read(HEADER + "1,2,,\n1,4,30,0.1\n2,1,,\n2,3,20,0.2\n")
    assert history.points == CLEAN
    assert "took their mean" in history.notes[0]


def test_a_rate_between_points_goes_with_the_next(read):
    assert read(HEADER + "0,,,0.1\n1,3,30,\n2,2,20,0.2\n").points == CLEAN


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


def log(*passes):
    return [{"step": s, "loss": loss} for losses in passes for s, loss in enumerate(losses)]


def test_equal_passes_with_a_loss_that_carries_on_are_epochs(read):
    history = read(log(range(90, 70, -1), range(70, 50, -1), range(50, 45, -1)))
    assert [point[:2] for point in history.points] == [(s, 90 - s) for s in range(45)]
    assert "3 passes for epochs" in history.notes[0]


def test_a_loss_that_starts_over_is_a_new_run(read):
    history = read(log(range(90, 70, -1), range(91, 71, -1)))
    assert [point.loss for point in history.points] == list(range(91, 71, -1))
    assert "a new run, and left out the earlier attempt's 20 logged steps" in history.notes[0]


def test_a_longer_second_pass_is_a_new_run(read):
    assert len(read(log([5, 4, 5], [4, 5, 4, 5, 4])).points) == 5


def test_a_file_written_twice(read):
    history = read(log([5, 4, 5, 4], [5, 4, 5, 4]))
    assert len(history.points) == 4
    assert history.notes == []
