import csv
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from autoguard.cli import main
from autoguard.diagnose import guide
from autoguard.record.writer import LogWriter

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "log-v1.jsonl"
MANUAL = ROOT / "docs" / "reading-the-log.md"
LINES = FIXTURE.read_text().splitlines(keepends=True)


@pytest.fixture
def log(capsys):
    def run(*arguments):
        assert main(["log", *map(str, arguments)]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def start():
    processes = []

    def run(*arguments):
        command = [sys.executable, "-m", "autoguard", "log", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, cwd=ROOT, text=True, **pipes))
        return processes[-1]

    yield run
    for process in processes:
        with process:
            process.kill()


def read_until(process, text):
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"the command ended without printing {text!r}"
        seen += line
    return seen


def write_decision(folder, **fields):
    defaults = {"step": 1, "action": "skip", "reason": "r", "message": "m"}
    LogWriter(folder).write("decision", {**defaults, **fields})


def test_the_manual_shows_what_the_command_prints_for_the_log_of_a_real_run(log):
    text = log(Path(__file__).with_name("example-log.jsonl"), "--step", "270:")
    assert f"$ autoguard log lightning_logs --step 270:\n{text}```" in MANUAL.read_text(
        encoding="utf-8"
    )


def test_a_filter_hides_decisions_but_not_the_account_of_their_incident(log):
    text = log(FIXTURE, "--action", "lower_lr")
    assert "Incident 2" in text and "Cost:      63 steps" in text
    assert "Incident 1" not in text and "rolled back" not in text
    assert "No decision matches" in log(FIXTURE, "--action", "rolback")


@pytest.mark.parametrize(
    ("filters", "steps"),
    [
        (["--action", "skip,hold", "--action", "lower_lr"], [100, 360, 363]),
        (["--step", "100"], [100]),
        (["--step", "100:340"], [100, 340]),
        (["--step", ":100"], [0, 100]),
        (["--step", "1:", "--action", "warn"], [340]),
    ],
)
def test_filters(log, filters, steps):
    lines = log(FIXTURE, "--json", *filters).splitlines()
    assert [json.loads(line)["step"] for line in lines] == steps


@pytest.mark.parametrize("steps", ["x", ":", "9:3", "-5", "1:2:3"])
def test_a_bad_step_range_is_refused(capsys, steps):
    with pytest.raises(SystemExit, match="2"):
        main(["log", str(FIXTURE), f"--step={steps}"])
    assert repr(steps) in capsys.readouterr().err


def test_the_advice_and_the_schedule_of_an_old_log_agree_with_its_summary(log):
    summary = json.loads(LINES[-1])
    updates = summary["applied"] - summary["discarded"]
    assert len(log(FIXTURE, "--schedule").splitlines()[1:]) == updates
    assert json.loads(log(FIXTURE, "--advice"))["lost_steps"] == summary["steps"] - updates


def test_json_is_the_decision_lines_of_the_log(log):
    assert log(FIXTURE, "--json") == "".join(line for line in LINES if '"decision"' in line)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", " =1", "\t=1", "\r=1"])
def test_csv_text_is_no_formula_and_numbers_stay_numbers(log, tmp_path, text):
    write_decision(tmp_path, message=text, run_id=text, evidence={"loss": -2.5})
    (row,) = csv.DictReader(io.StringIO(log(tmp_path, "--csv")))
    assert row["message"][0] in "'\\" and row["run_id"] == row["message"]
    assert float(row["loss"]) == json.loads(row["evidence"])["loss"] == -2.5


@pytest.mark.parametrize("style", [[], ["--json"], ["--csv"]])
def test_control_characters_never_reach_the_terminal(log, tmp_path, style):
    nasty = "\x1b[2J\x9b\u202e\r\nforged\ud800"
    evidence = {"modules": {nasty: 2.0}, "diagnosis": {"module": nasty}}
    write_decision(tmp_path, action=nasty, message=nasty, run_id=nasty, evidence=evidence)
    lines = log(tmp_path, *style).split("\n")
    assert any("forged" in line for line in lines)
    assert all(line.isprintable() and not line.startswith("forged") for line in lines)


def test_a_stop_shows_its_diagnosis(log, tmp_path):
    diagnosis = {"cause": "bad_input", "docs": "page", "tried": ["a", "b"], "module": None}
    diagnosis["details"] = {"batches": [], "rank": 0, "steps": [4, 5], "name": None}
    write_decision(tmp_path, action="stop", evidence={"diagnosis": diagnosis})
    text = log(tmp_path)
    assert "`autoguard explain bad_input`" in text
    assert "a; b" in text and "None" not in text
    assert "Details:   rank = 0; steps = 4, 5\n" in text


def test_a_killed_healthy_run_says_both(log, tmp_path):
    (tmp_path / "decisions.jsonl").write_text(LINES[0] + LINES[2])
    text = log(tmp_path)
    assert "No decisions" in text and "still going, or it was killed" in text


def test_decisions_in_memory_that_were_not_applied_say_so(tmp_path, capsys):
    write_decision(tmp_path, applied=False)
    main(["log", str(tmp_path)])
    text = capsys.readouterr().out
    assert "[not applied]" in text and "nothing was changed" in text


@pytest.mark.parametrize("command", [["log"], ["log", "--csv"], ["report"]])
def test_a_damaged_log_is_one_line_of_error_and_no_output(tmp_path, capsys, command):
    (tmp_path / "decisions.jsonl").write_text(LINES[0] + LINES[1] + "garbage\n")
    assert main([*command, str(tmp_path)]) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.count("\n") == 1 and "line 3" in output.err


def test_following_prints_as_the_run_goes_and_ends_with_it(log, start, tmp_path):
    path = tmp_path / "decisions.jsonl"
    path.write_text("".join(LINES[:5]))
    process = start(path, "--follow")
    seen = read_until(process, "skipped the update")
    with path.open("a") as file:
        file.writelines(LINES[5:])
    assert seen + process.stdout.read() == log(FIXTURE)
    assert process.wait() == 0


def test_ctrl_c_ends_following_quietly(start, tmp_path):
    write_decision(tmp_path)
    # A background job inherits "ignore" for this signal; a handler is reset to the default.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start(tmp_path, "--follow", "--json")
    signal.signal(signal.SIGINT, previous)
    read_until(process, "skip")
    process.send_signal(signal.SIGINT)
    assert (process.stderr.read(), process.wait()) == ("", 130)


def test_a_closed_pipe_ends_the_command_quietly(start, tmp_path):
    write_decision(tmp_path, message="more than a pipe holds " * 50_000)
    process = start(tmp_path)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)


def test_reading_a_log_imports_nothing_slow():
    code = (
        "import sys; from autoguard.cli import main; main(['log', sys.argv[1]]);"
        "slow = {'torch', 'lightning', 'scipy', 'pydantic', 'numpy', 'plotly', 'jinja2'};"
        "print(sorted(slow & set(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, FIXTURE], cwd=ROOT, text=True)
    assert output.splitlines()[-1] == "[]"


@pytest.mark.parametrize(
    ("decision", "outcome", "status", "word"),
    [
        ({"action": "warn"}, "finished", 0, "clean"),
        ({"action": "skip"}, "finished", 3, "rescued"),
        ({"action": "stop"}, "stopped", 4, "stopped"),
        ({"action": "skip"}, "interrupted", 5, "unfinished"),
        ({"action": "skip"}, None, 5, "unfinished"),
        ({"action": "warn", "reason": "lost_updates"}, "finished", 6, "troubled"),
        ({"action": "warn", "reason": "loss_cannot_judge"}, "finished", 7, "unjudged"),
    ],
)
def test_check_gives_the_status_of_the_run(tmp_path, capsys, decision, outcome, status, word):
    write_decision(tmp_path, **decision)
    LogWriter(tmp_path).write("metrics", {"step": 2, "loss": 1.0})
    if outcome:
        LogWriter(tmp_path).write("summary", {"outcome": outcome})
    assert main(["log", str(tmp_path)]) == 0
    capsys.readouterr()
    assert main(["log", str(tmp_path), "--check", "--json"]) == status
    output = capsys.readouterr()
    assert json.loads(output.out)["step"] == 1 and f"{word}: " in output.err


def test_a_skip_leads_to_its_batch(log, tmp_path):
    evidence = {"origin": "bad_input", "module": None, "input": "x", "rows": [3, 5]}
    write_decision(tmp_path, epoch=2, batch=0, evidence=evidence)
    assert "m [epoch 2, batch 0; origin bad_input, in x, rows 3, 5]" in log(tmp_path)


def test_explain_prints_a_section_of_the_guide(capsys):
    assert main(["explain"]) == 0
    assert "bad_input" in capsys.readouterr().out.split()
    assert main(["explain", "bad_input"]) == 0
    assert capsys.readouterr().out == guide.section_text("bad_input") + "\n"
    assert main(["explain", "bad_imput"]) == 1
    assert "bad_input" in capsys.readouterr().err
