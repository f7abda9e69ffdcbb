import gzip
import json
import math
from itertools import islice
from pathlib import Path

import pandas as pd
import pytest

from autoguard.record.format import LogError, encode
from autoguard.record.reader import follow_records, read_log, read_metrics, read_records
from autoguard.record.writer import LogWriter

FIXTURE = Path(__file__).parents[1] / "fixtures" / "log-v1.jsonl"
LINES = FIXTURE.read_bytes().splitlines(keepends=True)
ACTIONS = ["warn", "skip", "warn", "rollback", "hold", "lower_lr"]


def actions(path):
    return [decision.action for decision in read_log(path)]


def test_a_version_1_log_stays_readable():
    decisions = read_log(FIXTURE)
    assert [decision.action for decision in decisions] == ACTIONS
    assert math.isnan(decisions[1].evidence["loss"])
    assert (decisions[-1].lr_before, decisions[-1].lr_after) == (0.004, 0.0015)


def test_records_go_into_data_frames_and_metrics_are_sorted():
    assert list(pd.DataFrame(read_log(FIXTURE))["action"]) == ACTIONS
    metrics = pd.DataFrame(read_metrics(FIXTURE))
    assert metrics["step"].is_monotonic_increasing
    assert metrics["grad_norm"].max() == math.inf


def test_metrics_of_runs_and_segments_are_kept_apart(log):
    keys = [("z", 1, 0), ("a", 0, 1), ("z", 0, 5), ("z", 0, 2)]
    rows = [encode("metrics", {"run_id": r, "segment": g, "step": s}) for r, g, s in keys]
    log.write_text("\n".join(rows))
    assert [row.step for row in read_metrics(log)] == [2, 5, 0, 1]


def test_a_healthy_run_has_no_decisions(log):
    log.write_bytes(b"".join(line for line in LINES if b'"decision"' not in line))
    assert read_log(log) == []


def test_what_later_releases_may_add_is_tolerated(log):
    decision = {"step": 1, "action": "dance", "reason": "new", "message": "m", "extra": [1]}
    log.write_text(encode("novelty", {"step": "?"}) + "\n" + encode("decision", decision) + "\n")
    assert actions(log) == ["dance"]


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data[:-30],
        lambda data: data[:-30] + b"\n",
        lambda data: data[:-30] + b"\0" * 100,
        lambda data: data + b"\0" * 100,
        lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n"),
        lambda data: data.replace(b'"NaN"', b"NaN"),
    ],
    ids=["cut", "cut and saved", "cut and zeroed", "zeroed", "saved on Windows", "bare NaN"],
)
def test_harmless_changes_lose_no_decision(log, change):
    log.write_bytes(change(FIXTURE.read_bytes()))
    assert actions(log) == ACTIONS


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"garbage", "damaged"),
        (b"\xff\xfe", "damaged"),
        (LINES[3][:40] + b"}", "damaged"),
        (b"{" + b'"a":{' * 100_000, "damaged"),
        (b"[1, 2]", "not an autoguard record"),
        (b'{"version": "1", "kind": "start"}', "not an autoguard record"),
        (b'{"version": 2, "kind": "start"}', "version 2.*upgrade"),
        (b'{"version": 1, "kind": "decision", "step": 1}', 'no "action"'),
        (b'{"version": 1, "kind": "metrics", "step": 1, "loss": "x"}', '"loss" should be a number'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("rest", [LINES[2:], [], [LINES[2][:40]]], ids=["middle", "end", "cut end"])
def test_a_bad_line_is_named(log, line, problem, rest):
    log.write_bytes(b"".join([*LINES[:2], line + b"\n", *rest]))
    with pytest.raises(LogError, match=f"line 3: .*{problem}"):
        read_log(log)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "empty"),
        (b"\n \n", "empty"),
        (LINES[0][:20], "no complete record"),
        (b"step,loss\n0,1.5\n", "line 1: .*not an autoguard log"),
        (json.dumps({"log_history": []}, indent=2).encode(), "line 1: .*not an autoguard log"),
        (gzip.compress(LINES[0], mtime=0), "unpack it"),
        (LINES[0].decode().encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_log_says_so(log, content, problem):
    log.write_bytes(content)
    with pytest.raises(LogError, match=problem):
        read_metrics(log)


def test_a_cut_line_that_no_resume_follows_is_damage(log):
    log.write_bytes(b"".join([LINES[0], LINES[1][:40] + b"\n", *LINES[2:]]))
    with pytest.raises(LogError, match=r"line 2: .*damaged"):
        read_log(log)


def test_a_folder_must_hold_exactly_one_run(tmp_path):
    def add_run(name):
        (tmp_path / "lightning_logs" / name).mkdir(parents=True)
        (tmp_path / "lightning_logs" / name / "decisions.jsonl").write_bytes(FIXTURE.read_bytes())

    with pytest.raises(LogError, match="no such file"):
        read_log(tmp_path / "absent")
    with pytest.raises(LogError, match=r"holds no decisions\.jsonl"):
        read_log(tmp_path)
    add_run("version_0")
    assert actions(tmp_path) == ACTIONS
    add_run("version_1")
    with pytest.raises(LogError, match=r"holds 2 logs.*version_1"):
        read_log(tmp_path)


def test_following_waits_for_the_rest_of_a_line_and_notices_a_new_file(log):
    log.write_bytes(LINES[0] + LINES[1][:30])
    records = follow_records(log)
    assert next(records)["kind"] == "start"
    assert next(records) is None
    with log.open("ab") as file:
        file.write(LINES[1][30:])
    assert next(records)["kind"] == "decision"
    log.write_bytes(b"")
    assert next(records) is None
    with pytest.raises(LogError, match="replaced"):
        next(records)


def write_job(folder, time, segment, steps, run_id="a"):
    writer, owner = LogWriter(folder / "decisions.jsonl"), {"run_id": run_id, "segment": segment}
    writer.write("start", {**owner, "time": time})
    for step in steps:
        writer.write("metrics", {**owner, "step": step})
    writer.close()


def test_a_run_that_resumed_in_other_folders_reads_as_one(tmp_path):
    write_job(tmp_path / "version_8", 1, 0, [0, 1])
    write_job(tmp_path / "version_9", 2, 1, [1, 2])
    write_job(tmp_path / "version_10", 3, 1, [1, 2, 3])  # from the same checkpoint
    (tmp_path / "latest").symlink_to("version_10")
    (tmp_path / "version_11").mkdir()
    (tmp_path / "version_11" / "decisions.jsonl").touch()
    places = [(row.segment, row.step) for row in read_metrics(tmp_path)]
    assert places == [(0, 0), (0, 1), (1, 1), (1, 2), (2, 1), (2, 2), (2, 3)]

    write_job(tmp_path / "version_0", 0, 0, [0], run_id="other")
    with pytest.raises(LogError, match=r"2 runs.*--run a.*version_0"):
        read_metrics(tmp_path)
    assert len(list(read_records(tmp_path, "a"))) == 10
    with pytest.raises(LogError, match="no run 'b'"):
        list(read_records(tmp_path / "version_0", "b"))


def test_following_a_folder_goes_on_where_the_run_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("autoguard.record.reader.POLL_SECONDS", 0)
    write_job(tmp_path / "version_0", 1, 0, [0])
    records = filter(None, islice(follow_records(tmp_path), 100))
    assert [record["segment"] for record in islice(records, 2)] == [0, 0]
    write_job(tmp_path / "version_1", 2, 1, [1])
    assert [record["segment"] for record in records] == [1, 1]
