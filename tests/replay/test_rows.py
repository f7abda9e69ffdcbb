import math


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
