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
