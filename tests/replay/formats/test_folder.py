import pytest

from autoguard.record.format import InputError
from autoguard.replay.read import read_history


def test_a_checkpoint_folder(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{"log_history": [{"step": 1, "loss": 2}]}')
    assert read_history(tmp_path).points == [(1, 2, None, None)]


@pytest.mark.parametrize(("name", "message"), [("", "name the log"), ("gone", "No such file")])
def test_nothing_to_read(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_history(tmp_path / name)
