import copy
import errno
import json
import os
import pickle
import warnings
from collections import Counter

import pytest

from autoguard.record.format import encode
from autoguard.record.reader import read_log, read_records
from autoguard.record.writer import CONTEXT, LogWriter, MetricsThinner


def skip(step, run_id="a", segment=0):
    fields = {"step": step, "action": "skip", "reason": "r", "message": "m"}
    return {"run_id": run_id, "segment": segment, **fields}


def steps(path):
    return [decision.step for decision in read_log(path)]


def test_opens_late_makes_folders_and_flushes_each_record(tmp_path):
    path = tmp_path / "new" / "log.jsonl"
    writer = LogWriter(path)
    assert not path.parent.exists()
    writer.write("decision", skip(1))
    assert steps(path) == [1]


def test_appends_after_a_close_and_from_copies(tmp_path):
    writer = LogWriter(tmp_path)
    writer.write("decision", skip(0))
    others = [copy.deepcopy(writer), pickle.loads(pickle.dumps(writer)), LogWriter(tmp_path)]
    writer.close()
    for step, each in enumerate([*others, writer], start=1):
        each.write("decision", skip(step))
    assert steps(tmp_path / "decisions.jsonl") == [0, 1, 2, 3, 4]


def test_a_change_of_directory_does_not_move_the_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = LogWriter("log.jsonl")
    monkeypatch.chdir(tmp_path.parent)
    writer.write("decision", skip(1))
    assert steps(tmp_path / "log.jsonl") == [1]


@pytest.mark.parametrize("kind", ["start", "metrics"])
def test_a_log_cut_at_any_byte_can_be_appended_to(tmp_path, kind):
    path = tmp_path / "log.jsonl"

    def resume(step):
        writer = LogWriter(path)
        writer.write(kind, {"run_id": "a", "segment": 1, "step": step})
        writer.write("decision", skip(step))

    LogWriter(path).write("decision", skip(0))
    intact = path.stat().st_size
    path.write_bytes(path.read_bytes() + b'{"version":1,"kind":"deci')
    resume(1)
    whole = path.read_bytes()
    for size in range(intact, len(whole) - 1):  # a second kill, in the middle of the mending too
        path.write_bytes(whole[:size])
        assert steps(path) == [0]
        resume(2)
        assert steps(path) == [0, 2]


def test_an_unwritable_path_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    writer = LogWriter(tmp_path / "file" / "log.jsonl")
    with pytest.warns(RuntimeWarning, match="cannot write its log") as caught:
        writer.write("decision", skip(0))
        writer.write("decision", skip(1))
    assert len(caught) == 1
    assert [record.name for record in caplog.records] == ["autoguard"]
    assert writer.next_segment("a") == 0


def test_a_disk_that_fills_and_clears_loses_only_those_records(tmp_path, monkeypatch, caplog):
    writer = LogWriter(tmp_path)
    writer.write("decision", skip(0))
    room, real_write = [20], os.write

    def write_to_full_disk(descriptor, data):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_write(descriptor, data[: room.pop()])

    with monkeypatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error")
        patch.setattr(os, "write", write_to_full_disk)
        writer.write("decision", skip(1))
        writer.write("decision", skip(2))
    writer.write("decision", skip(3))
    assert steps(tmp_path) == [0, 3]
    assert [record["kind"] for record in read_records(tmp_path)] == ["decision", "gap", "decision"]
    assert len(caplog.records) == 1


def test_next_segment_counts_only_this_run_and_survives_damage(tmp_path):
    writer = LogWriter(tmp_path)
    assert writer.next_segment("a") == 0
    for run_id, segment in [("a", 2), ("a", 1), ("b", 7)]:
        writer.write("decision", skip(0, run_id, segment))
    with writer.path.open("ab") as file:
        file.write(b'\xff\n[]\n{}\n{"run_id":"a","segment":"9"}\n{"run_id":"a","segm')
    assert [writer.next_segment(run_id) for run_id in "abc"] == [3, 8, 0]


def run(thinner, steps, incidents=()):
    for step in steps:
        if step in incidents:
            thinner.incident()
        thinner.add((step, 1.0, 1.0, 0.0, 0.1, None))


def logged_steps(length, incidents=()):
    rows = []
    thinner = MetricsThinner(rows.append)
    run(thinner, range(length), incidents)
    thinner.flush()
    thinner.flush()
    return sorted(row[0] for row in rows)


def test_a_short_run_is_logged_in_full():
    assert logged_steps(1000) == list(range(1000))


def test_a_long_run_is_thinned_but_full_around_incidents_and_keeps_its_end():
    steps = logged_steps(50_001, incidents={30_000, 30_050})
    assert len(set(steps)) == len(steps) < 7000
    assert set(range(30_000 - CONTEXT, 30_051 + CONTEXT)) <= set(steps)
    assert steps[-1] == 50_000


@pytest.mark.parametrize("epoch", [2, 3, 8, 16])
def test_thinning_favours_no_batch_of_an_epoch(epoch):
    batches = Counter(step % epoch for step in logged_steps(30_000) if step > 16_000)
    assert len(batches) == epoch and max(batches.values()) < 2 * min(batches.values())


def test_a_million_troubled_steps_stay_under_20_mb():
    incidents = range(0, 1_000_000, 70)
    steps = logged_steps(1_000_000, incidents)
    numbers = dict.fromkeys(["loss", "grad_norm", "risk", "lr", "clip_norm"], -1 / 3 * 1e-100)
    longest = encode("metrics", {"run_id": "x" * 36, "segment": 999, "step": 999_999, **numbers})
    assert len(steps) * (len(longest) + 1) < 20e6
    assert set(incidents[-100:]) <= set(steps)


def test_the_budget_carries_across_a_resume():
    whole, resumed = [], []
    first, second = MetricsThinner(whole.append), MetricsThinner(resumed.append)
    incidents = range(0, 60_000, 50)
    run(first, range(50_000), incidents)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    whole.clear()
    run(first, range(50_000, 60_000), incidents)
    run(second, range(50_000, 60_000), incidents)
    assert abs(len(resumed) - len(whole)) <= 2
    assert len(resumed) < 1000
