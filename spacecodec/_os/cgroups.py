"""The limits that a container or a scheduler has set for this process, on Linux."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_quotas(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> list[float]:
    """In cores."""
    found = _numbers("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us"), "cpu.max", membership, root)
    return [quota / period for quota, period in found if quota > 0]


def memory_limits(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> list[int]:
    """In bytes."""
    return [limit for (limit,) in _numbers("memory", ("memory.limit_in_bytes",), "memory.max", membership, root)]


def _numbers(controller: str, v1: tuple[str, ...], v2: str, membership: Path, root: Path) -> Iterator[list[int]]:
    """Those in the controller's files, for each of our groups and of those round them that has a limit."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        names, group = controllers.split(","), Path(path.lstrip("/"))
        if controllers and controller not in names:
            continue
        # Under cgroup v1 the kernel and the mount point need not name the controllers in the same order.
        mounts = {controllers, controller, ",".join(names[::-1])} if controllers else {""}
        for mount, level in itertools.product(mounts, (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such file, or a limit of "max"
                texts = [(root / mount / level / name).read_text() for name in (v1 if controllers else (v2,))]
                if numbers := list(map(int, " ".join(texts).split())):
                    yield numbers
