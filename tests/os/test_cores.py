import psutil
import pytest

from spacecodec._os.cores import usable_cores


@pytest.mark.parametrize(
    ("membership", "files", "limited"),
    [
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, True),
        ("0::/", {"cpu.max": "max 100000"}, False),
        ("3:cpu,cpuacct:/x", {"cpu,cpuacct/cpu.cfs_quota_us": "100", "cpu,cpuacct/cpu.cfs_period_us": "100"}, True),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, False),
    ],
)
def test_auto_counts_affinity_and_cgroup_quotas(tmp_path, membership, files, limited):
    for name, text in {**files, "cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path / "cgroup", tmp_path) == (1 if limited else len(psutil.Process().cpu_affinity()))
