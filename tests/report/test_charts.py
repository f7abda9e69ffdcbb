import json
import math

import pytest

from autoguard.record.segments import Segments
from autoguard.record.types import Decision, Metrics
from autoguard.report.charts import MAX_POINTS, build_figure


def figure_of(metrics, decisions=()):
    (run,) = Segments.of([*metrics, *decisions]).by_run()
    return build_figure(run, metrics)


def traces(figure, name):
    return [trace for trace in figure["data"] if trace["name"] == name]


def test_a_long_series_keeps_its_spikes_and_the_steps_around_a_rollback():
    odd = {12_345: 90.0, 23_456: -90.0, 23_457: math.nan}
    metrics = [Metrics(step=step, loss=odd.get(step, step % 2)) for step in range(30_000)]
    figure = figure_of(metrics, [Decision(step=5000, action="rollback", reason="", message="")])
    (loss,) = traces(figure, "loss")
    assert len(loss["x"]) < 1.1 * MAX_POINTS
    assert {0, 12_345, 23_456, 29_999, *range(4950, 5050)} <= set(loss["x"])
    assert list(traces(figure, "not finite")[0]["x"]) == [23_457]


@pytest.mark.parametrize(
    ("losses", "scale"),
    [
        ([4.0, 3.0, 2.0], None),
        ([2.0, 2.0, 1e308], "log"),
        ([5e-324, 0.0, 5e-324, 1.0], "log"),
        ([-2.0, 1.0, 1.0, 1e9], None),
        ([0.0, 0.0], None),
        ([math.nan, math.inf], None),
    ],
)
def test_the_loss_axis_is_logarithmic_only_for_spikes_of_a_positive_loss(losses, scale):
    figure = figure_of([Metrics(step=step, loss=loss) for step, loss in enumerate(losses)])
    layout = json.loads(json.dumps(figure, allow_nan=False))["layout"]
    assert layout["yaxis"].get("type") == scale


def test_steps_that_a_resume_did_again_are_drawn_apart():
    first = [Metrics(step=step, loss=1.0) for step in range(6)]
    second = [Metrics(step=step, loss=2.0, segment=1) for step in range(3, 8)]
    drawn = [(list(t["x"]), t["opacity"] < 1) for t in traces(figure_of(first + second), "loss")]
    assert drawn == [([0, 1, 2], False), ([3, 4, 5], True), ([3, 4, 5, 6, 7], False)]


def test_a_constant_rate_gets_an_axis_of_its_own_size():
    axis = figure_of([Metrics(step=step, lr=0.003) for step in range(5)])["layout"]["yaxis2"]
    assert axis["range"] == pytest.approx([0, 0.0045])
    assert list(axis["ticktext"]) == ["0", "0.003"]
