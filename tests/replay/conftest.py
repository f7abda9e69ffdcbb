import json

import pytest

from autoguard.replay.read import read_history


@pytest.fixture
def read(tmp_path):
    """Read text, bytes or a list of records. The name says nothing: content gives the format."""

    def read(content, **columns):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / "log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_history(path, **columns)

    return read
