import re
import sys

import pytest

from tests.deepspeed.jobs import needs_deepspeed
from tests.distributed.launch import free_port
from tests.launch.test_run import ROOT, RUN, call

pytestmark = [needs_deepspeed, pytest.mark.slow]


@pytest.mark.parametrize("how", ["one line", "autoguard run", "both", "neither"])
def test_a_nan_on_one_rank_of_zero_3_is_rolled_back(how):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    command += [str(ROOT / "examples/deepspeed_zero3.py")]
    command += ["--unguarded"] * (how in ("autoguard run", "neither"))
    result = call(*RUN * (how in ("autoguard run", "both")), *command, DS_ACCELERATOR="cpu")
    assert result.returncode == 0, result.stderr
    loss = float(re.search(r"validation loss: (nan|[\d.]{4})", result.stdout)[1])
    assert (loss < 3, result.stderr.count("rolled back to step")) == (
        (False, 0) if how == "neither" else (True, 1)
    )
