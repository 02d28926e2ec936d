"""Which cores this process may use, and how much of them."""

from __future__ import annotations

import math
import os
from pathlib import Path

from spacecodec._os.cgroups import CGROUPS, MEMBERSHIP, cpu_quotas


def affinity() -> set[int] | None:
    """The cores that this thread may run on, where the system has such a mask."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def set_affinity(cores: set[int] | None) -> None:
    if hasattr(os, "sched_setaffinity") and cores is not None and cores != affinity():
        os.sched_setaffinity(0, cores)


def usable_cores(membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> int:
    """The cores in our affinity mask, or the tightest CPU quota of our cgroups, rounded up, if that is fewer."""
    return math.ceil(min([allowed_cores(), *cpu_quotas(membership, root)]))


def has_quota_for(processes: int, membership: Path = MEMBERSHIP, root: Path = CGROUPS) -> bool:
    """Whether so many processes can be busy all the time without being throttled."""
    return all(quota >= min(processes, allowed_cores()) for quota in cpu_quotas(membership, root))


def allowed_cores() -> int:
    """How many are in our affinity mask, whatever the quota."""
    return len(affinity() or ()) or os.cpu_count() or 1
