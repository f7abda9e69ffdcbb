import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from autoguard.act import memory
from autoguard.act.memory import GIB

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
MIB = 2**20


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    for name in memory.NEIGHBOURS:
        monkeypatch.delenv(name, raising=False)


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text)


def test_the_tightest_limit_above_the_process_counts(tmp_path):
    assert memory.free_host_memory(tmp_path) == 64 * GIB
    write(tmp_path, "proc/self/cgroup", "0::/jobs/7/task\n")
    write(tmp_path, "sys/fs/cgroup/jobs/7/task/memory.max", "max\n")
    write(tmp_path, "sys/fs/cgroup/jobs/7/memory.max", f"{4 * GIB}\n")
    assert memory.free_host_memory(tmp_path) == 4 * GIB


@pytest.mark.parametrize(
    ("limit", "usage", "cache"),
    [
        ("memory.max", "memory.current", "inactive_file"),
        ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_what_a_cgroup_uses_is_not_free_unless_it_is_cached_files(tmp_path, limit, usage, cache):
    folder = tmp_path / "sys/fs/cgroup"
    write(folder, limit, f"{32 * GIB}\n")
    write(folder, usage, f"{29 * GIB}\n")
    assert memory.free_host_memory(tmp_path) == 3 * GIB
    write((folder / limit).parent, "memory.stat", f"anon 1\n{cache} {5 * GIB}\n")
    assert memory.free_host_memory(tmp_path) == 8 * GIB


@pytest.mark.parametrize(
    ("variables", "ranks", "seen"),
    [
        ({"LOCAL_WORLD_SIZE": "8"}, 64, 0),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x14),8"}, 64, 0),
        ({"SLURM_NTASKS_PER_NODE": "1"}, 64, 8),  # one task that starts the ranks itself
        ({"SLURM_NTASKS_PER_NODE": "8"}, 1, 1),  # eight runs side by side
        ({}, 8, 0),
    ],
)
def test_the_processes_of_one_host_share_the_budget(monkeypatch, variables, ranks, seen):
    monkeypatch.setattr(memory, "free_host_memory", lambda: 64 * GIB)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert memory.default_budget(ranks, seen) == 2 * GIB


@linux
def test_a_limit_on_address_space_counts():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + GIB, before[1]))
    try:
        assert memory.default_budget(1) == pytest.approx(GIB / 4, rel=0.05)
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_block_takes_its_own_size_is_not_forked_and_is_given_back():
    def resident():
        return psutil.Process().memory_info().rss

    memory.on_host(1).fill_(1)
    before = resident()
    tensor = memory.on_host(33 * MIB)
    view = tensor.fill_(1).numpy()
    assert resident() - before == pytest.approx(33 * MIB, rel=0.1)
    if (child := os.fork()) == 0:
        os._exit(int(view[-1]))
    assert os.waitpid(child, 0)[1] == 0
    del tensor, view
    assert resident() - before < 3 * MIB
