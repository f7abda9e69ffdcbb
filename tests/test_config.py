import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from autoguard import GuardConfig
from autoguard.config import as_config
from tests.helpers import Job

PAGE = (Path(__file__).parents[1] / "docs/configuration.md").read_text()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"sensitivty": 2}, "did you mean 'sensitivity'"),
        ({"zzz": 2}, "use one of mode"),
        ({"mode": "watch"}, "'protect', 'observe' or 'stop'"),
        ({"sensitivity": 0}, "greater than 0"),
        ({"sensitivity": math.nan}, "finite"),
        ({"max_skip_share": 20}, "less than 1"),
        ({"snapshot_interval": 0.5}, "integer"),
    ],
)
def test_a_wrong_setting_says_what_to_change(settings, advice):
    with pytest.raises(ValueError, match=advice):
        GuardConfig(**settings)


def test_it_is_frozen():
    with pytest.raises(ValueError, match="frozen"):
        GuardConfig().mode = "observe"


def test_a_mapping_or_nothing_serves_as_a_config():
    assert as_config({"mode": "stop"}) == GuardConfig(mode="stop")
    assert as_config(None) == GuardConfig()


def test_every_setting_is_documented():
    assert [
        name for name in GuardConfig.model_fields if f"{name}:" not in GuardConfig.__doc__
    ] == []
    assert [name for name in GuardConfig.model_fields if f"| `{name}` |" not in PAGE] == []


def test_the_manuals_alert_posts_a_rollback_and_no_skip(tmp_path, monkeypatch):
    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    posts, recipe = [], {}
    exec(re.search(r"## An alert.*?```python(.*?)```", PAGE, re.DOTALL)[1], recipe)
    with HTTPServer(("127.0.0.1", 0), Chat) as server:
        monkeypatch.setenv("ALERT_WEBHOOK", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        job = Job(12, nan_inputs={3}, spoil_at={10: math.nan})
        job.run("wrapper", tmp_path, on_decision=recipe["alert"])
        server.shutdown()
    (post,) = posts
    assert post["text"].startswith("step 10: ") and "rolled back" in post["text"]
