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
