import pytest

from autoguard.act import memory
from autoguard.act.memory import GIB


def write(root, path, text):
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    (root / path).write_text(text)


def test_the_tightest_limit_above_the_process_counts(tmp_path):
    write(tmp_path, "proc/meminfo", f"MemTotal: 1 kB\nMemAvailable: {64 * 2**20} kB\n")
    assert memory.free_host_memory(tmp_path) == 64 * GIB
    write(tmp_path, "proc/self/cgroup", "0::/jobs/7/task\n")
    write(tmp_path, "sys/fs/cgroup/jobs/7/task/memory.max", "max\n")
    write(tmp_path, "sys/fs/cgroup/jobs/7/memory.max", f"{4 * GIB}\n")
    assert memory.free_host_memory(tmp_path) == 4 * GIB


def test_the_ranks_of_one_host_share_the_budget(monkeypatch):
    monkeypatch.setattr(memory, "free_host_memory", lambda: 64 * GIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert memory.default_budget(ranks=64) == 2 * GIB


@pytest.mark.parametrize(("free", "peak", "spare"), [(50, 50, 35), (50, 90, -5), (10, 50, -5)])
def test_spare_gpu_memory_allows_for_the_peak_and_for_other_processes(free, peak, spare):
    assert memory.spare_bytes(total=100, free=free, reserved=50, peak=peak) == spare
