import gzip
import json
import math

import pytest

from autoguard.record.format import InputError, encode
from autoguard.replay import sources, table
from autoguard.replay.read import read_history

CLEAN = "step,loss,grad_norm,lr\n990,2.5,1.25,0.001\n1000,2.125,1500.5,1e-05\n"
POINTS = [(990, 2.5, 1.25, 0.001), (1000, 2.125, 1500.5, 1e-05)]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")

SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs and decimal commas": GERMAN.replace(";", "\t"),
    "quoted decimal commas": "".join('"' + r.replace(";", '","') + '"\n' for r in GERMAN.split()),
    "thousands points": GERMAN.replace("1000", "1.000").replace("1500", "1.500"),
    "thousands commas": CLEAN.replace("1000", '"1,000"').replace("1500.5", '"1,500.5"'),
    "spaces": CLEAN.replace(",", " , "),
    "title": "Training loss, run 3\n\n" + CLEAN,
    "padded title": "Loss;;;\n;;;\n" + GERMAN,
    "settings above": "lr,0.001\nloss,cross entropy\n" + CLEAN,
    "header as a comment": "# " + CLEAN + "# done\n",
    "no last newline": CLEAN.rstrip(),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252": ("Läufe\n" + GERMAN).encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "notes above": "# final loss 0.3\n" + CLEAN,
    "zeros after a crash": CLEAN + "\0" * 50,
    "header again": CLEAN.replace("1000,2.125", "loss,step,grad_norm,lr\n2.125,1000"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_messy_file_reads_like_the_clean_one(read, content):
    history = read(content)
    assert history.points == POINTS
    assert history.notes == []


@pytest.mark.parametrize("tail", ["1010,2.", '"1010","2.'])
def test_a_last_line_cut_by_a_crash_is_left_out(read, tail):
    history = read(CLEAN + tail)
    assert history.points == POINTS
    assert history.notes == ["Left out line 4, which is cut short."]


def test_a_single_column_under_a_title(read):
    assert [p.loss for p in read("Training loss\nloss\n2.5\n2.0\n").points] == [2.5, 2.0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        ("step,loss\n", "no values"),
        ("1,2.5\n2,2.4\n", "no header"),
        ("step,loss\n1,2,5\n", "line 2 has 3 cells"),
        ('step,loss\n1,"2.5\n2,2.4\n3,2.3\n', "line 2 is not valid CSV"),
        ("loss,step\n2.5,1\n#DIV/0!,2\n", "line 3, column 'loss': '#DIV/0!' is not a number"),
        (b"PK\x03\x04rest", "workbook"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cannot be unpacked"),
        ('{"loss": [2.5, 2.', "not valid JSON"),
        ('{"ce": [2.5, 2.4], "acc": [0.1, 0.2]}', "--loss .*'ce', 'acc'"),
    ],
)
def test_a_refusal_names_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


STATE = {
    "global_step": 900,
    "log_history": [
        {"step": 5, "epoch": 3.0, "loss": 2.0, "grad_norm": math.inf, "learning_rate": 0.1},
        {"step": 5, "epoch": 3.0, "eval_loss": 9.0},
        {"step": 10, "epoch": 1.5, "loss": 1.5, "grad_norm": 3.0, "learning_rate": 0.2},
        {"step": 10, "epoch": 1.5, "train_loss": 7.0, "train_runtime": 12.0},
    ],
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("document", [STATE, STATE["log_history"]])
def test_trainer_state_without_its_evaluation_and_summary(read, document, indent):
    history = read(json.dumps(document, indent=indent))
    assert history.points == [(5, 2.0, math.inf, 0.1), (10, 1.5, 3.0, 0.2)]
    assert history.notes == []


def test_a_cut_document_is_refused(read):
    with pytest.raises(InputError, match="not valid JSON"):
        read(json.dumps(STATE, indent=2)[:-40])


COLUMNS = {"step": [10, 20, 30], "losses": [3, 2, 1], "lrs": [0.1, 0.2, 0.3]}
DOCUMENTS = {
    "lists": {**COLUMNS, "val_losses": [9], "name": "adam", "betas": [0.9, 0.99]},
    "Keras": {"history": {**COLUMNS, "aux_loss": [7, 8, 9]}, "params": {"steps": 50}},
    "pandas": {name: dict(enumerate(cells)) for name, cells in COLUMNS.items()},
    "Sacred": {
        "train.loss": {"steps": [10, 20, 30], "values": [3, 2, 1], "timestamps": ["a", "b", "c"]},
        "val.loss": {"steps": [15, 30], "values": [9, 9]},
        "lr": {"steps": [5, 15, 20, 30], "values": [0.1, 0.7, 0.2, 0.3]},
    },
    "entries under any key": {
        "loss_weights": [1, 2],
        "train": [{"step": 10 * n, "loss": 4 - n, "lr": n / 10} for n in (1, 2, 3)],
        "val": [{"step": n, "loss": 9} for n in range(5)],
    },
}


@pytest.mark.parametrize("document", DOCUMENTS.values(), ids=DOCUMENTS)
def test_json_documents(read, document):
    history = read(json.dumps(document))
    assert history.points == [(10, 3, None, 0.1), (20, 2, None, 0.2), (30, 1, None, 0.3)]
    assert history.notes == []


def test_a_list_of_another_length_is_not_lined_up_with_the_loss(read):
    history = read(json.dumps({"loss": [4, 3, 2, 1], "lr": [1, 2, 3], "grad_norm": [5, 6]}))
    assert history.points == [(0, 4, None, 1), (1, 3, None, 2), (2, 2, None, 3), (3, 1, None, None)]
    assert "Left out 'grad_norm'" in history.notes[0]


def test_nested_keys(read):
    history = read(
        [{"step": s, "train": {"loss": 1.0, "lr": [0.1]}, "val": {"loss": 5}} for s in (1, 2)]
    )
    assert history.columns == {"step": "step", "loss": "train/loss", "lr": "train/lr"}
    assert history.points == [(1, 1.0, None, 0.1), (2, 1.0, None, 0.1)]


def test_broken_lines_are_left_out_and_counted(read):
    history = read('My run\n{"step": 1, "loss": 2}\n\n{"step": 2, "lo\n{"step": 3, "loss": 1}\n')
    assert [point.step for point in history.points] == [1, 3]
    assert history.notes == ["Left out 2 lines with no JSON object, first at line 1."]


def test_null_is_not_logged(read):
    history = read([{"step": 1, "loss": None, "grad_norm": 2}, {"step": 2, "loss": 1}])
    assert history.points == [(1, None, 2.0, None), (2, 1.0, None, None)]


def test_a_checkpoint_folder(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": 2}]}')
    assert read_history(tmp_path).points == [(1, 2, None, None)]


@pytest.mark.parametrize(("name", "message"), [("", "name the log"), ("gone", "No such file")])
def test_nothing_to_read(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_history(tmp_path / name)


def test_the_size_limit_counts_unpacked_bytes(read, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="larger than the limit"):
        read(gzip.compress(CLEAN.encode() * 100))


def test_the_row_limit(read, monkeypatch):
    monkeypatch.setattr(table, "MAX_ROWS", 3)
    with pytest.raises(InputError, match="limit of 3 rows"):
        read("loss\n" + "1\n" * 4)


def metrics(step, loss, segment=0, run_id="a"):
    fields = {"step": step, "loss": loss, "grad_norm": None, "lr": 0.5, "clip_norm": 1.0}
    return encode("metrics", {**fields, "run_id": run_id, "segment": segment}) + "\n"


def test_metrics_are_sorted_within_a_segment_and_a_resume_replaces(read):
    decision = (
        encode(
            "decision",
            {"step": 7, "action": "skip", "reason": "", "message": "", "evidence": {"loss": 50.0}},
        )
        + "\n"
    )
    first = metrics(0, 5) + metrics(2, math.inf) + metrics(4, 9) + decision + metrics(1, 4)
    history = read(first + metrics(5, 1, segment=1) + metrics(3, 2, segment=1))
    assert history.columns == {"step": "step", "loss": "loss", "lr": "lr"}
    assert [p[:2] for p in history.points] == [(0, 5), (1, 4), (2, math.inf), (3, 2), (5, 1)]


def test_of_several_runs_the_last_is_read(read):
    history = read(metrics(0, 5) + metrics(1, 4) + metrics(0, 3, run_id="b"))
    assert history.points == [(0, 3, None, 0.5)]
    assert "several runs" in history.notes[0]


def test_a_transformers_folder_stands_for_its_last_checkpoint(tmp_path):
    for step in (900, 1000):
        (tmp_path / f"checkpoint-{step}").mkdir()
        state = {"log_history": [{"step": step, "loss": 2}]}
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(json.dumps(state))
    (tmp_path / "checkpoint-1100").mkdir()  # killed while it was written
    history = read_history(tmp_path)
    assert history.points == [(1000, 2, None, None)] and "checkpoint-1000" in history.notes[0]


def test_sacreds_info_has_its_steps_beside_each_list_and_numpys_scalars_as_objects(read):
    scalars = [{"dtype": "float64", "py/object": "numpy.float64", "value": v} for v in (3, 2, 1)]
    info = {"loss": scalars, "loss_T": [100, 200, 300], "return": scalars, "return_T": [1, 2, 3]}
    assert [point[:2] for point in read(json.dumps(info)).points] == [(100, 3), (200, 2), (300, 1)]


def test_a_long_file_reads_as_a_short_one_does(read):
    points = read("step,loss\n" + "".join(f"{i},{1 + i % 9}.250\n" for i in range(1500))).points
    assert [point.loss for point in points] == [1.25 + i % 9 for i in range(1500)]
