import gzip
import struct
import sys

import pytest

from autoguard.record.format import InputError
from autoguard.replay.read import read_history

event_pb2 = pytest.importorskip("tensorboard.compat.proto.event_pb2")
record_writer = pytest.importorskip("tensorboard.summary.writer.record_writer")


def write(folder, scalars, time=1, spell=lambda number: {"simple_value": number}):
    folder.mkdir(exist_ok=True)
    path = folder / f"events.out.tfevents.{time}.host"
    with path.open("wb") as file:
        writer = record_writer.RecordWriter(file)
        writer.write(event_pb2.Event(file_version="brain.Event:2").SerializeToString())
        for step, tag, number in scalars:
            summary = {"value": [{"tag": tag, **spell(number)}]}
            writer.write(event_pb2.Event(step=step, summary=summary).SerializeToString())
    return path


@pytest.mark.parametrize(
    "spell",
    [
        lambda number: {"simple_value": number},
        lambda number: {"tensor": {"dtype": 1, "float_val": [number]}},
        lambda number: {"tensor": {"dtype": 1, "tensor_content": struct.pack("<f", number)}},
    ],
)
def test_scalars_of_one_step_make_one_point(tmp_path, spell):
    scalars = [(0, "train/loss", 2), (0, "train/grad_norm", 0), (0, "eval/loss", 9)]
    path = write(tmp_path, [*scalars, (1, "train/loss", 1.5)], spell=spell)
    assert read_history(path).points == [(0, 2, 0, None), (1, 1.5, None, None)]


def test_the_files_of_a_resumed_run(tmp_path):
    write(tmp_path / "train", [(2, "loss", 5), (3, "loss", 4)], time=2)
    write(tmp_path / "train", [(1, "loss", 6), (2, "loss", 99), (3, "loss", 99)], time=1)
    write(tmp_path / "validation", [(1, "loss", 0)])
    assert [point.loss for point in read_history(tmp_path).points] == [6, 5, 4]


def test_a_folder_of_several_runs_names_them(tmp_path):
    write(tmp_path / "a", [(1, "loss", 1)])
    write(tmp_path / "b", [(1, "loss", 1)])
    with pytest.raises(InputError, match="several runs: 'a', 'b'"):
        read_history(tmp_path)


def test_a_cut_file_is_read_up_to_the_cut(tmp_path):
    path = write(tmp_path, [(1, "loss", 2), (2, "loss", 1)])
    path.write_bytes(path.read_bytes()[:-9])
    history = read_history(path)
    assert history.points == [(1, 2, None, None)]
    assert "cut short" in history.notes[0]


def test_a_packed_file(tmp_path, read):
    packed = gzip.compress(write(tmp_path, [(1, "loss", 2)]).read_bytes())
    assert read(packed).points == [(1, 2, None, None)]


def test_without_the_extra_the_message_names_it(tmp_path, monkeypatch):
    path = write(tmp_path, [(1, "loss", 2)])
    monkeypatch.setitem(sys.modules, event_pb2.__name__, None)
    with pytest.raises(InputError, match="'tensorboard' extra"):
        read_history(path)
