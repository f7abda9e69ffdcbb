import copy
import errno
import os
import pickle
import warnings

import pytest

from autoguard.record.reader import read_log, read_records
from autoguard.record.writer import LogWriter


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
