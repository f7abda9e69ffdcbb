import math

from autoguard.record.format import encode


def metrics(step, loss, segment=0, run_id="a"):
    fields = {"step": step, "loss": loss, "grad_norm": None, "lr": 0.5, "clip_norm": 1.0}
    return encode("metrics", {**fields, "run_id": run_id, "segment": segment}) + "\n"


def test_metrics_are_sorted_within_a_segment_and_a_resume_replaces(read):
    decision = encode("decision", {"step": 7, "evidence": {"loss": 50.0}, "segment": 0}) + "\n"
    first = metrics(0, 5) + metrics(2, math.inf) + metrics(4, 9) + decision + metrics(1, 4)
    history = read(first + metrics(5, 1, segment=1) + metrics(3, 2, segment=1))
    assert history.columns == {"step": "step", "loss": "loss", "lr": "lr"}
    assert [p[:2] for p in history.points] == [(0, 5), (1, 4), (2, math.inf), (3, 2), (5, 1)]


def test_of_several_runs_the_last_is_read(read):
    history = read(metrics(0, 5) + metrics(1, 4) + metrics(0, 3, run_id="b"))
    assert history.points == [(0, 3, None, 0.5)]
    assert "several runs" in history.notes[0]
