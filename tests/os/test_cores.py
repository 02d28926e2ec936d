import psutil
import pytest

from spacecodec._os.cgroups import memory_limits
from spacecodec._os.cores import has_quota_for, usable_cores


@pytest.mark.parametrize(
    ("membership", "files", "limited"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, True),
        ("0::/", {"cpu.max": "max 100000"}, False),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "100", "cpu,cpuacct/cpu.cfs_period_us": "100"}, True),
        ("3:cpuacct,cpu:/", {"cpu,cpuacct/cpu.cfs_quota_us": "100", "cpu,cpuacct/cpu.cfs_period_us": "100"}, True),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, False),
    ],
)
def test_auto_counts_affinity_and_cgroup_quotas(tmp_path, membership, files, limited):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path / "cgroup", tmp_path) == (1 if limited else len(psutil.Process().cpu_affinity()))


@pytest.mark.parametrize(
    ("quota", "verdicts"), [("50", [False, False]), ("max", [True, True]), ("99999", [True, True])]
)
def test_processes_may_spin_only_within_the_quota(tmp_path, quota, verdicts):
    (tmp_path / "cgroup").write_text("0::/\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100\n")
    assert [has_quota_for(count, tmp_path / "cgroup", tmp_path) for count in (1, 10_000)] == verdicts


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "max"}),
        ("3:cpu:/a\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "4096", "cpu/a/memory.limit_in_bytes": "1"}),
    ],
)
def test_a_containers_limit_of_memory_is_found(tmp_path, membership, files):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert memory_limits(tmp_path / "cgroup", tmp_path) == [4096]
