"""Which cores this process may use, and how much of them."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def affinity() -> set[int] | None:
    """The cores that this thread may run on, where the system has such a mask."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def set_affinity(cores: set[int] | None) -> None:
    if hasattr(os, "sched_setaffinity") and cores is not None and cores != affinity():
        os.sched_setaffinity(0, cores)


def usable_cores(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> int:
    """The cores in our affinity mask, or the tightest CPU quota of our cgroups, rounded up, if that is fewer."""
    return math.ceil(min([_count(), *_quotas(membership, root)]))


def has_quota_for(processes: int, membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> bool:
    """Whether so many processes can be busy all the time without being throttled."""
    return all(quota >= min(processes, _count()) for quota in _quotas(membership, root))


def _count() -> int:
    return len(affinity() or ()) or os.cpu_count() or 1


def _quotas(membership: Path, root: Path) -> Iterator[float]:
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # Under cgroup v1 the kernel and the mount point need not name the controllers in the same order.
        mounts = {controllers, "cpu", "cpu,cpuacct", "cpuacct,cpu"} if controllers else {""}
        group = Path(path.lstrip("/"))
        for mount, level in itertools.product(mounts, (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join((root / mount / level / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota / period
