import pytest

from autoguard.record.format import InputError
from autoguard.replay.formats import limits
from autoguard.replay.read import read_history


def test_a_huge_file_is_refused_by_its_size(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(limits.MAX_BYTES + 1)  # Sparse, so it takes no space.
    with pytest.raises(InputError, match="limit of 1,024 MiB"):
        read_history(path)


@pytest.mark.parametrize(
    "log",
    [
        lambda rows: "loss\n" + "1\n" * rows,
        lambda rows: '{"loss": 1}\n' * rows,
        lambda rows: "[" + ",".join(['{"loss": 1}'] * rows) + "]",
    ],
)
def test_the_row_limit(read, monkeypatch, log):
    monkeypatch.setattr(limits, "MAX_ROWS", 3)
    assert len(read(log(3)).points) == 3
    with pytest.raises(InputError, match="limit of 3 rows"):
        read(log(4))
