import psutil
import pytest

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
