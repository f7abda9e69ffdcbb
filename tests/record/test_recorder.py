import math
from types import SimpleNamespace

import autoguard
from autoguard.cli import main
from autoguard.record import recorder as module
from autoguard.record.reader import read_records
from tests.record.runs import at

ONE_RANK = SimpleNamespace(size=1, gather=lambda value: [value])
GROUP = {"optimizer": 0, "group": 0, "peak_lr": 0.1, "factor": 0.1, "final_lr": 0.01}


def record_a_cut(log_path):
    recorder = module.Recorder(log_path, None)
    recorder.start(0, ONE_RANK, autoguard.GuardConfig())
    for step in range(400):
        if step == 200:
            recorder.decide(at(step, "lower_lr", lr_before=0.1, lr_after=0.01))
        recorder.measure((step, 1 + 0.9**step, None, 0.0, 0.1 if step < 200 else 0.01, None))
    recorder.finish(400, "finished", {"rates": [GROUP]})


def test_the_summary_ends_with_advice_even_with_no_log_and_few_rows_kept(caplog, monkeypatch):
    monkeypatch.setattr(module, "KEPT_ROWS", 200)
    record_a_cut(None)
    assert (
        "stable at 0.01. Try a peak learning rate of 0.01 in place of 0.1." in caplog.messages[-2]
    )


def test_the_log_holds_the_same_advice(caplog, log):
    record_a_cut(log)
    *_, summary = read_records(log)
    assert [f"autoguard: {note}" for note in summary["advice"]] == caplog.messages[-2:]
    assert summary["rates"] == [{**GROUP, "advised_lr": 0.01}]


def test_the_schedule_of_a_thinned_run_has_no_overflow_and_says_what_it_lacks(log, capsys):
    recorder = module.Recorder(log, None)
    recorder.start(500, ONE_RANK, autoguard.GuardConfig())
    for step in range(500, 5500):
        recorder.measure((step, 1.0, 1.0 if step % 101 else math.inf, 0.0, 0.1, None))
    recorder.finish(5500, "finished", {})
    assert main(["log", str(log), "--schedule"]) == 0
    output = capsys.readouterr()
    assert output.out.splitlines()[1:] == [f"{update},0.1" for update in range(4950)]
    assert "lacks the steps before 500" in output.err
