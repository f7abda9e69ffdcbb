"""`autoguard run`, as a user would call it. A process is slow to start, so each does much."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from autoguard import read_log, read_metrics
from autoguard.cli import main
from tests.distributed.launch import LOOPBACK, free_port

ROOT = Path(__file__).parents[2]
SCRIPTS = str(Path(__file__).with_name("scripts.py"))
RUN = [sys.executable, "-m", "autoguard", "run"]


def call(*command, stdin=None, **variables):
    environment = {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        **variables,
    }
    return subprocess.run(
        command, input=stdin, env=environment, capture_output=True, text=True, timeout=240
    )


def digests(result):
    assert result.returncode == 0, result.stderr
    return dict(re.findall(r"^(\w+) ([0-9a-f]{12} \w+)$", result.stdout, re.MULTILINE))


def actions(path, action):
    return [decision for decision in read_log(path) if decision.action == action]


def test_healthy_loops_are_identical_and_each_is_told_of_once():
    compared = ["criterion", "compiled", "scaled_and_accumulated", "closure"]
    compared += ["lightning", "transformers"]
    others = ["two_optimizers", "own_guard", "lightning_with_own_guard", "refused", "inner_loops"]
    command = [sys.executable, SCRIPTS, *compared, *others]
    # With some versions of torch, the noisy targets' first batches would be clipped.
    guarded = call(*RUN, "--log", "log.jsonl", "--set", "clip_at_risk=none", "--", *command)
    assert digests(guarded) == digests(call(*command)) and len(digests(guarded)) == 11
    told = re.findall("autoguard: guarding (.*); log", guarded.stderr)
    assert [line.partition(";")[0] for line in told] == [
        "Adam on Sequential",
        "Adam on OptimizedModule",
        "AdamW on Whole",
        "SGD on Whole",
        "a Lightning Trainer",
        "a transformers Trainer",
        "Adam and Adam on Sequential",
        "Adam on Sequential",
    ]
    assert ["cannot evaluate a batch again" in line for line in told] == [False] * 6 + [True] * 2
    accepted = [d.message for d in actions("log.jsonl", "rebaseline")]
    assert sum("older weights do as badly" in message for message in accepted) == len(compared)
    assert guarded.stderr.count("goes on unguarded") == 1
    assert "steps during backward" in guarded.stderr and "nothing was guarded" not in guarded.stderr


def test_a_script_does_what_it_did_whatever_it_does_to_its_optimizers():
    names = ["scaled_by_hand", "changed_in_place", "compiled_step", "sweep"]
    command = [sys.executable, SCRIPTS, *names, "beside_a_failing_model"]
    guarded = call(*RUN, "--log", "log.jsonl", "--alert", "cat >> alerts; exit 3", "--", *command)
    assert digests(guarded) == digests(call(*command)) and len(digests(guarded)) == 5
    rows = read_metrics("log.jsonl")
    assert all(0.01 < row.loss < 2 for row in rows if row.run_id == rows[0].run_id)
    assert rows[1].loss == pytest.approx(rows[0].loss, rel=0.4)
    alerts = [json.loads(line) for line in Path("alerts").read_text().splitlines()]
    heavy = [d for d in read_log("log.jsonl") if d.action in ("rollback", "lower_lr", "stop")]
    assert heavy and sorted(each["message"] for each in alerts) == sorted(d.message for d in heavy)
    assert "the alert command ended with status 3" in guarded.stderr


def test_closures_and_signatures_are_the_scripts_own():
    command = [sys.executable, SCRIPTS, "own_signatures", "closure_that_fetches", "two_halves"]
    guarded = call(*RUN, "--log", "log.jsonl", "--", *command)
    assert digests(guarded) == digests(call(*command)) and len(digests(guarded)) == 3
    assert "could not attach to Odd" in guarded.stderr
    assert "finished: 50 steps; nothing was changed" in guarded.stderr
    assert "non_finite_loss" not in [d.reason for d in read_log("log.jsonl")]


@pytest.mark.parametrize(
    ("names", "status"), [(["does_not_learn", "two_halves"], 6), (["two_halves", "give_up"], 8)]
)
def test_the_status_is_that_of_the_whole_script(names, status):
    call(*RUN, "--log", "log.jsonl", "--", sys.executable, SCRIPTS, *names)
    assert main(["log", "log.jsonl", "--check"]) == status


def test_a_trial_needs_a_known_length_and_a_save_ends_it():
    names = ["too_fast", "too_fast_with_a_schedule", "too_fast_and_saving"]
    digests(call(*RUN, "--log", "log.jsonl", "--", sys.executable, SCRIPTS, *names))
    runs = {}
    for decision in read_log("log.jsonl"):
        runs.setdefault(decision.run_id, {}).setdefault(decision.action, decision)
    unknown, known, saving = runs.values()
    assert "rollback" not in unknown and known["rollback"].reason == "contest"
    assert saving["undo_rollback"].step == saving["rollback"].step + 1


def test_a_bad_batch_is_skipped_and_a_cut_survives_the_scripts_own_resume():
    names = ["criterion", "scaled_and_accumulated", "two_optimizers", "closure", "resumed"]
    names += ["exported", "copied", "compiled_step", "folds", "beside_a_thread"]
    result = call(*RUN, sys.executable, SCRIPTS, *names, NAN_AT="60")
    assert [digest.split()[1] for digest in digests(result).values()] == ["finite"] * len(names)
    skips = actions("_autoguard/decisions.jsonl", "skip")
    assert [skip.step // 10 for skip in skips] == [6] * (len(names) + 1)  # there are two folds
    assert "a second thread's optimizer, which goes on unguarded" in result.stderr
    assert float(re.search(r"last rate (\S+)", result.stdout)[1]) < 0.3


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 needs torch 2.6")
def test_the_ranks_of_torchrun_are_guarded_and_a_lone_one_is_left_alone():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), SCRIPTS]
    result = call(
        *RUN, "--", *torchrun, "ddp_and_then_one_rank", "fsdp2", "on_one_rank_alone", NAN_AT="60"
    )
    assert [digest.split()[1] for digest in digests(result).values()] == ["finite"] * 3
    skips = actions("_autoguard/decisions.jsonl", "skip")
    assert [(skip.step, skip.rank) for skip in skips] == [(60, 1)] * 2
    assert result.stderr.count("older weights do as badly") == 2
    assert "no DDP or FSDP shows" in result.stderr


def test_the_example_at_thirty_times_its_rate_is_rescued():
    result = call(
        *RUN,
        "--",
        sys.executable,
        str(ROOT / "examples/unedited.py"),
        "--lr",
        "0.3",
        "--steps",
        "400",
    )
    assert float(result.stdout.split()[-1]) < 2.55  # it ends near 3 with no guard


def test_arguments_streams_and_the_status_pass_through_and_nothing_is_imported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    script = """
import sys, sitecustomize
print(sys.argv[1:], sys.stdin.read(), sitecustomize.OWN, {"torch", "autoguard"} & set(sys.modules))
sys.exit(7)
"""
    command = [sys.executable, "-c", script, "--mode", "a b", "--"]
    result = call(*RUN, "--", *command, stdin="in", PYTHONPATH=str(tmp_path))
    assert (result.returncode, result.stdout) == (7, "['--mode', 'a b', '--'] in True set()\n")
    assert result.stderr.startswith("autoguard: nothing was guarded")


def test_a_signal_reaches_the_command_itself():
    command = [*RUN, "--", "sh", "-c", "echo $$; exec sleep 60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert int(process.stdout.readline()) == process.pid
        process.terminate()
        assert process.wait(20) == -signal.SIGTERM


def test_a_child_in_the_background_does_not_hold_the_output_open():
    line = f"{' '.join(RUN)} -- sh -c 'sleep 600 >/dev/null 2>&1 & echo $!' 2>&1 | cat"
    child, said = call("sh", "-c", line).stdout.split("\n", 1)
    os.kill(int(child), signal.SIGTERM)
    assert "nothing was guarded" in said


def test_settings_come_from_a_file_and_the_command_line_wins():
    Path("guard.json").write_text('{"mode": "stop", "max_rollbacks": 2}', encoding="utf-8-sig")
    options = ["--config", "guard.json", "--set", "recompute=false", "--mode", "observe"]
    result = call(*RUN, *options, "--", "sh", "-c", "echo $PYTHON_AUTOGUARD_RUN")
    assert '{"mode": "observe", "max_rollbacks": 2, "recompute": false}' in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--set", "max_rolbacks=1", "--", "true"], "did you mean 'max_rollbacks'"),
        (["--set", "sensitivity=0", "--", "true"], "sensitivity: Input should be greater"),
        (["--", "train.py"], "try: python train.py"),
        ([], "give a command"),
    ],
)
def test_a_wrong_call_says_why_and_runs_nothing(arguments, words):
    result = call(*RUN, *arguments)
    assert result.returncode in (1, 2) and words in result.stderr
